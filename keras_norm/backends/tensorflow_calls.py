"""How a kernel enters TensorFlow: as an operation of our own, or as a custom call under XLA.

A graph that holds either could be neither loaded elsewhere nor converted, and while tracing nothing
says whether that awaits it. So only the steps of Keras's trainer, which are never saved, hold them.
Any other graph holds the portable function, marked as one implementation of an interface. The
kernel is another, known only to this process, and TensorFlow's implementation selector swaps it in
when it runs the graph on a CPU. That costs a function call and the reuse of the input's memory.
"""

import ctypes
import functools
import uuid
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import tensorflow as tf
from keras import ops
from tensorflow.compiler.tf2xla.python import xla
from tensorflow.python import _pywrap_tfe
from tensorflow.python.eager.context import context
from tensorflow.python.eager.execute import execute
from tensorflow.python.framework.op_def_library import apply_op

from keras_norm.backends import stablehlo
from keras_norm.backends.operations import Operation, Step, kernels, once
from keras_norm.maths import Tensor

_LIBRARY = ctypes.CDLL(_pywrap_tfe.__file__)  # A lookup reaches the libraries that it links to.
_TAKES_PLUG_INS = hasattr(_LIBRARY, "TF_NewKernelBuilder")
_KERAS_STEPS = ("one_step_on_data", "one_step_on_data_distributed", "multi_step_on_data")


@once
def _operation() -> str:
    return str(kernels("tensorflow_bridge").register(_LIBRARY))


@once
def _xla_target() -> str | None:
    return kernels("xla_bridge").register(_LIBRARY)  # type: ignore[no-any-return]


def _under_xla() -> bool:
    return tf.__internal__.get_enclosing_xla_context() is not None


def _stays_on_this_cpu() -> bool:
    graph = tf.compat.v1.get_default_graph()
    return getattr(graph, "name", "") in _KERAS_STEPS and len(tf.config.list_logical_devices()) == 1


def _settings(step: Step, args: Sequence[Tensor]) -> np.ndarray:
    threads = tf.config.threading.get_intra_op_parallelism_threads()
    will_run = args[0].shape.is_fully_defined()
    return step.kernel_settings([t.dtype.name for t in args], threads, load=will_run)


def _as_operation(step: Step, *args: Tensor) -> tuple[Tensor, ...]:
    eager = tf.executing_eagerly()
    sized = args if eager else [SimpleNamespace(shape=ops.shape(t), dtype=t.dtype) for t in args]
    shapes, dtypes = zip(*step.outputs(sized, tf.float32), strict=True)
    words = [int(step.operation.works_in_place)]
    for shape in shapes:
        words += len(shape), *(n if isinstance(n, int) else tf.cast(n, tf.int64) for n in shape)
    settings, description = tf.constant(_settings(step, args)), tf.convert_to_tensor(words, "int64")
    if eager:
        given, made = ([d.as_datatype_enum for d in ds] for ds in ([t.dtype for t in args], dtypes))
        inputs, types = [settings, description, *args], ("Tin", given, "Tout", made)
        return tuple(execute(_operation(), len(dtypes), inputs, types, context()))
    outputs = apply_op(
        _operation(), settings=settings, description=description, tensors=args, Tout=dtypes
    )
    for output, (shape, _) in zip(outputs, step.outputs(args, tf.float32), strict=True):
        output.set_shape(shape)
    return tuple(outputs)


def _padded(tensor: Tensor) -> Tensor:
    """Under XLA a length that depends on data has a fixed bound, and a custom call needs that."""
    shape = tensor.shape
    for axis in (axis for axis, n in enumerate(shape) if n is None):
        tensor = xla.remove_dynamic_dimension_size(tensor, axis)
    tensor.set_shape(shape)
    return tensor


def _as_custom_call(step: Step, *args: Tensor) -> tuple[Tensor, ...]:
    args = tuple(map(_padded, args))
    types = [(t.shape, t.dtype.name) for t in args]
    module = stablehlo.custom_call(str(_xla_target()), _settings(step, args), step, types)
    shapes, dtypes = zip(*step.outputs(args, tf.float32), strict=True)
    return tuple(
        xla.call_module(args, version=9, module=module, Tout=dtypes, Sout=shapes, platforms=["CPU"])
    )


def _if_large(kernel: Callable[..., Any], step: Step, *args: Tensor) -> tuple[Tensor, ...]:
    if args[0].shape.is_fully_defined():
        return tuple(kernel(step, *args))
    size = tf.size(args[0], tf.int64)
    suits = size >= step.operation.threshold()
    if kernel is _as_custom_call:
        suits &= size == tf.size(_padded(args[0]), tf.int64)
    return tuple(tf.cond(suits, lambda: kernel(step, *args), lambda: step.portable(*args)))


@functools.cache
def _swappable(step: Step, specs: tuple[tf.TensorSpec, ...]) -> tuple[Any, Any]:
    """The portable function and its kernel twin, which lives as long as this cache holds it."""
    interface = {"api_implements": f"keras_norm_{uuid.uuid4().hex}"}  # Unique across saved models.

    def trace(function: Callable[..., Any], attributes: dict[str, str]) -> Any:
        wrapped = tf.function(function, autograph=False, experimental_attributes=attributes)
        return wrapped.get_concrete_function(*specs)

    with tf.init_scope():
        on_cpu = {**interface, "api_preferred_device": "CPU"}
        twin = trace(lambda *args: _if_large(_as_operation, step, *args), on_cpu)
        twin.add_to_graph()
        return trace(lambda *args: step.portable(*args), interface), twin


def has_kernel(operation: Operation, inputs: Sequence[Tensor]) -> bool:
    shapes, dtypes = [tuple(t.shape) for t in inputs], [t.dtype.name for t in inputs]
    if not (_TAKES_PLUG_INS and operation.has_kernel(shapes, dtypes)):
        return False
    if tf.executing_eagerly():
        return "CPU" in inputs[0].device
    if _under_xla():  # It fuses what is elementwise with the neighbours.
        return not operation.elementwise and _stays_on_this_cpu() and _xla_target() is not None
    return True


def call_kernel(step: Step, args: Sequence[Tensor]) -> tuple[Tensor, ...]:
    if tf.executing_eagerly():
        return _as_operation(step, *args)
    if _stays_on_this_cpu():
        return _if_large(_as_custom_call if _under_xla() else _as_operation, step, *args)
    return tuple(_swappable(step, tuple(tf.TensorSpec(t.shape, t.dtype) for t in args))[0](*args))
