"""Copies layers and models attribute by attribute, so that they need no configuration.

`copy.deepcopy` would save and load them instead, which loses whatever a configuration leaves out.
"""

import collections
import copy
import functools
import gc
import logging
import operator
import types
import weakref
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_norm.models.layers import STEP_FUNCTIONS, layer_paths
from keras_norm.tools import copying

_ATOMS = (type(None), str, bytes, int, float, type, types.ModuleType, logging.Logger)
_STATE = (keras.Operation, keras.Variable, keras.KerasTensor, keras.Metric, keras.Optimizer)
_CONTAINERS = (collections.OrderedDict, collections.deque, dict, list, set)
_NODE_LISTS = ("_inbound_nodes", "_outbound_nodes")
_LAST_CALL = ("_losses", "_loss_ids", "_losses_override")
_LAST_RUN = (*STEP_FUNCTIONS, "_jax_state", "_eval_epoch_iterator", "ddp_model")


def _package(value: object) -> str:
    return str(type(value).__module__).partition(".")[0]


def _is_mutable_tensor(value: Any) -> bool:
    """A TensorFlow variable, or a PyTorch parameter or buffer."""
    if isinstance(value, keras.Variable) or not ops.is_tensor(value):
        return False
    return hasattr(type(value), "assign") or getattr(value, "is_leaf", False) is True


def _is_state(value: object) -> bool:
    is_torch_module = hasattr(type(value), "named_parameters")
    return isinstance(value, _STATE) or is_torch_module or _is_mutable_tensor(value)


def _referents(value: Any) -> list[Any]:
    if isinstance(value, types.FunctionType):  # Not its module's globals.
        return [value.__closure__, value.__defaults__, value.__kwdefaults__, vars(value)]
    if type(value) is weakref.ref and isinstance(value(), keras.Layer):  # As to a layer's parent.
        return [value()]
    if _package(value) == "tensorflow" and not isinstance(value, (list, tuple, dict)):
        # Tables and strategies lead to the whole runtime. Checkpoints refer to layers by `ref`.
        return [value.ref] if type(value).__name__ == "TrackableReference" else []
    return [] if ops.is_tensor(value) else gc.get_referents(value)


class Cloner:
    """Copies values that may hold layers. What they share, their copies share.

    Layers, variables, Keras's other objects and containers are copied, and so is anything that
    leads to a layer or variable, such as a closure. The rest is shared with the original. A layer
    is copied with only those of its calls that lead to a copied tensor.
    """

    def __init__(self) -> None:
        self._copies: dict[int, tuple[Any, Any]] = {}  # With the original, which keeps its id.
        self._stateless: dict[int, Any] = {}
        self._keys: dict[int | str, int | str] = {}  # Keras finds layers and variables by these.
        self._pending: list[tuple[Any, Any]] = []
        self._keyed: list[Any] = []
        self._owner: keras.Operation | None = None

    def substitute[T](self, original: T, twin: T) -> T:
        """Use `twin` wherever `original` is met from now on."""
        self._copies[id(original)] = original, twin
        if _is_state(original):
            self._keys[id(original)] = id(twin)
            if _package(original) == "tensorflow":
                self._keys[original._unique_id] = twin._unique_id  # type: ignore[attr-defined]
        return twin

    def __call__[T](self, value: T) -> T:
        if isinstance(value, keras.Layer) and id(value) not in self._copies:
            self._recreate_compiled_layers(value)
        twin = self._copy(value)
        for original, shell in self._pending:  # It grows. Recursion would overflow on deep graphs.
            self._fill(original, shell)
        self._link_nodes()
        self._translate_keys()
        self._pending, self._keyed = [], []
        return twin

    def _is_compiled(self, value: object) -> bool:
        """Whether `value` is a framework's function that may have captured weights."""
        if not callable(value) or isinstance(value, _ATOMS):
            return False
        package = _package(value)
        return package == "tensorflow" or (package in ("jax", "jaxlib") and self._has_state(value))

    def _recreate_compiled_layers(self, model: keras.Layer) -> None:
        """A compiled function cannot be pointed at other weights, but a constructor makes one."""
        for layer in layer_paths(model):
            own = (value for name, value in vars(layer).items() if name not in _LAST_RUN)
            if id(layer) in self._copies or not any(map(self._is_compiled, own)):
                continue
            if layer.variables:
                twin = copying.from_config(layer)
                copying.fill(layer, twin)
                for parts in zip(layer_paths(layer), layer_paths(twin), strict=True):
                    self.substitute(*parts)
                for old, new in zip(layer.variables, twin.variables, strict=True):
                    self.substitute(old, new)
                    self.substitute(old._value, new._value)

    def _has_state(self, value: object) -> bool:
        seen, stack = {}, [value]
        while stack:
            item = stack.pop()
            if isinstance(item, _ATOMS) or id(item) in seen or id(item) in self._stateless:
                continue
            if _is_state(item):
                return True
            seen[id(item)] = item
            stack += _referents(item)
        self._stateless |= seen
        return False

    def _copy(self, value: Any) -> Any:
        if isinstance(value, _ATOMS):
            return value
        if id(value) not in self._copies:
            self.substitute(value, self._create(value))
        return self._copies[id(value)][1]

    def _create(self, value: Any) -> Any:
        """The copy of `value`, or a shell of it that `_fill` completes later."""
        cls: Any = type(value)
        if isinstance(value, np.ndarray) or _is_mutable_tensor(value):
            return copy.deepcopy(value)
        if _package(value) == "tensorflow" and isinstance(value, (list, tuple, dict)):
            plain = getattr(value, "_storage" if isinstance(value, list) else "__wrapped__")
            items = self._copy(plain)
            if not isinstance(items, tuple):  # The wrapper tracks what it is created with.
                self._fill_items(plain, items)
            return cls(items)
        if isinstance(value, tuple):
            items = tuple(map(self._copy, value))
            return value if all(map(operator.is_, items, value)) else tuple.__new__(cls, items)
        base = next((base for base in _CONTAINERS if isinstance(value, base)), None)
        if base is not None:
            shell = copy.copy(value) if _package(value) == "collections" else base.__new__(cls)
        elif not (_package(value) == "keras" or self._has_state(value)):
            return value
        elif isinstance(value, weakref.ref):
            return cls(self._copy(value()))
        elif isinstance(value, types.MethodType):
            return cls(self._copy(value.__func__), self._copy(value.__self__))
        elif isinstance(value, functools.partial):
            keywords = {name: self._copy(item) for name, item in value.keywords.items()}
            shell = cls(self._copy(value.func), *self._copy(value.args), **keywords)
        elif isinstance(value, types.FunctionType):
            cells = tuple(map(self._copy, value.__closure__ or ()))
            shell = functools.update_wrapper(
                cls(value.__code__, value.__globals__, None, None, cells), value
            )
        elif isinstance(value, types.CellType):
            shell = cls()
        else:
            try:
                shell = object.__new__(cls)
            except TypeError as error:
                problem = f"it holds a {cls.__name__} that refers to layers or weights"
                raise copying.CopyError(self._owner, problem) from error
        if hasattr(value, "__dict__"):
            vars(shell).update(vars(value))  # So that it hashes and compares already.
        self._pending.append((value, shell))
        return shell

    def _fill_items(self, original: Any, shell: Any) -> None:
        """Through the built-in methods: Keras's containers would track each item again."""
        base: Any = next(base for base in _CONTAINERS if isinstance(original, base))
        base.clear(shell)
        if isinstance(original, dict):
            for key, item in original.items():
                base.__setitem__(shell, self._copy(key), self._copy(item))
        else:
            (base.update if base is set else base.extend)(shell, map(self._copy, original))
        if isinstance(original, (dict, set)):
            self._keyed.append((base, shell))

    def _fill(self, original: Any, shell: Any) -> None:
        if isinstance(original, types.CellType):
            if original != types.CellType():  # A name that was never assigned leaves it empty.
                shell.cell_contents = self._copy(original.cell_contents)
            return
        if isinstance(original, _CONTAINERS):
            self._fill_items(original, shell)
        elif isinstance(original, types.FunctionType):
            shell.__defaults__ = self._copy(original.__defaults__)
            shell.__kwdefaults__ = self._copy(original.__kwdefaults__)
        elif isinstance(state := object.__getstate__(original), tuple):
            for name, value in state[1].items():  # Its `__slots__`.
                object.__setattr__(shell, name, self._copy(value))
        is_operation = isinstance(original, keras.Operation)
        self._owner = original if is_operation else self._owner
        for name, value in getattr(original, "__dict__", {}).items():
            if is_operation and name in (*_NODE_LISTS, *_LAST_CALL):
                value = self.substitute(value, set() if isinstance(value, set) else [])
            elif isinstance(original, keras.Model) and name in _LAST_RUN:
                value = None
            elif isinstance(original, keras.Variable) and _package(value) == "jaxlib":
                value = copy.deepcopy(value)  # Training donates the buffer.
            else:
                value = self._copy(value)
            vars(shell)[name] = value
        if node := _node_of(original):
            self._copy(node)

    def _link_nodes(self) -> None:
        """Give each operation its copied calls, and number them anew."""
        numbers: dict[Any, int] = {}
        nodes = [(old, new) for old, new in self._pending if _is_node(old)]
        for index, old, new in sorted(
            ((old.operation._inbound_nodes.index(old), old, new) for old, new in nodes),
            key=lambda entry: entry[0],
        ):
            numbers[old] = len(new.operation._inbound_nodes)
            key = f"{id(old.operation)}_ib-{index}"
            self._keys[key] = f"{id(new.operation)}_ib-{numbers[old]}"
            new.operation._inbound_nodes.append(new)
            for tensor in new.input_tensors:
                if (source := tensor._keras_history.operation) is not None:
                    source._outbound_nodes.append(new)
        for old, new in self._pending:
            if (node := _node_of(old)) in numbers:
                new._keras_history = new._keras_history._replace(node_index=numbers[node])

    def _translate_keys(self) -> None:
        for base, shell in self._keyed:
            for key in [key for key in shell if isinstance(key, int | str) and key in self._keys]:
                if base is set:
                    set.remove(shell, key)
                    set.add(shell, self._keys[key])
                else:
                    base.__setitem__(shell, self._keys[key], base.pop(shell, key))


def _is_node(value: object) -> bool:
    return _package(value) == "keras" and type(value).__name__ == "Node"


def _node_of(value: object) -> Any:
    """The call that made `value`, if it is a symbolic tensor."""
    if isinstance(value, keras.KerasTensor):
        operation, index, _ = getattr(value, "_keras_history", (None, 0, 0))
        return None if operation is None else operation._inbound_nodes[index]
    return None
