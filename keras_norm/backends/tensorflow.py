"""TensorFlow: kernels in eager calls, and in graphs without ever being part of them.

A graph that holds our operation could be neither loaded elsewhere, converted nor compiled by XLA,
and nothing says while tracing which of these awaits it. So the graph holds the portable function,
marked as one implementation of an interface. The kernel is another, known only to this process, and
TensorFlow's implementation selector swaps it in when it runs the graph on a CPU.
"""

import ctypes
import functools
import inspect
import uuid
from collections.abc import Callable, Hashable, Sequence
from types import SimpleNamespace
from typing import Any

import tensorflow as tf
from keras import ops
from tensorflow.python import _pywrap_tfe
from tensorflow.python.eager.context import context
from tensorflow.python.eager.execute import execute
from tensorflow.python.eager.forwardprop_util import pack_tangents
from tensorflow.python.eager.record import stop_recording
from tensorflow.python.framework.op_def_library import apply_op

from keras_norm.backends.base import Backend, Replicas
from keras_norm.backends.operations import SMALL, Operation, Step, kernels
from keras_norm.maths import Tensor

_LIBRARY = ctypes.CDLL(_pywrap_tfe.__file__)  # A lookup reaches the libraries that it links to.
_TAKES_PLUG_INS = hasattr(_LIBRARY, "TF_NewKernelBuilder")


@functools.cache
def _kernel_operation() -> str:
    bridge = kernels("tensorflow_bridge")
    bridge.register(_LIBRARY)
    return str(bridge.OPERATION)


def _kernel(step: Step, *args: Tensor) -> tuple[Tensor, ...]:
    threads = tf.config.threading.get_intra_op_parallelism_threads()
    will_run = args[0].shape.is_fully_defined()
    settings = step.kernel_settings([t.dtype.name for t in args], threads, load=will_run)
    sized = [SimpleNamespace(shape=ops.shape(t), dtype=t.dtype) for t in args]
    shapes, dtypes = zip(*step.outputs(sized, tf.float32), strict=True)
    description = [int(step.operation.works_in_place)]
    for shape in shapes:
        description += (
            len(shape),
            *(n if isinstance(n, int) else tf.cast(n, tf.int64) for n in shape),
        )
    inputs = [tf.constant(settings), tf.convert_to_tensor(description, tf.int64), *args]
    if tf.executing_eagerly():
        attributes = "Tin", [t.dtype.as_datatype_enum for t in args]
        attributes += "Tout", [dtype.as_datatype_enum for dtype in dtypes]
        return tuple(execute(_kernel_operation(), len(dtypes), inputs, attributes, context()))
    outputs = apply_op(
        _kernel_operation(), settings=inputs[0], description=inputs[1], tensors=args, Tout=dtypes
    )
    for output, (shape, _) in zip(outputs, step.outputs(args, tf.float32), strict=True):
        output.set_shape(shape)
    return tuple(outputs)


def _kernel_if_large(step: Step, *args: Tensor) -> tuple[Tensor, ...]:
    if args[0].shape.is_fully_defined():
        return _kernel(step, *args)
    large = tf.size(args[0], tf.int64) >= step.operation.threshold()
    return tf.cond(large, lambda: _kernel(step, *args), lambda: step.portable(*args))


@functools.cache
def _swappable(step: Step, specs: tuple[tf.TensorSpec, ...]) -> tuple[Any, Any]:
    """The portable function and its kernel twin, which lives as long as this cache holds it."""
    interface = {"api_implements": f"keras_norm_{uuid.uuid4().hex}"}  # Unique across saved models.

    def trace(function: Callable[..., Any], attributes: dict[str, str]) -> Any:
        wrapped = tf.function(function, autograph=False, experimental_attributes=attributes)
        return wrapped.get_concrete_function(*specs)

    with tf.init_scope():
        on_cpu = {**interface, "api_preferred_device": "CPU"}
        twin = trace(lambda *args: _kernel_if_large(step, *args), on_cpu)
        twin.add_to_graph()
        return trace(lambda *args: step.portable(*args), interface), twin


@functools.cache
def _traced(function: Callable[..., Any], static: tuple[Hashable, ...], kinds: Any) -> Any:
    specs = [tf.TensorSpec([None] * rank, dtype) for rank, dtype in kinds]
    traced = tf.function(lambda *args: function(*static, *args), autograph=False)
    return traced.get_concrete_function(*specs)


def _as_graph(
    function: Callable[..., Any], static: tuple[Hashable, ...], args: Sequence[Tensor]
) -> Any:
    """Eagerly, one call of a graph costs less than its many small operations."""
    return _traced(function, static, tuple((t.ndim, t.dtype) for t in args))(*args)


def _has_kernel(operation: Operation, inputs: Sequence[Tensor]) -> bool:
    x = inputs[0]
    if tf.executing_eagerly():
        placed = "CPU" in x.device
    else:
        placed = tf.__internal__.get_enclosing_xla_context() is None
    shapes, dtypes = [tuple(t.shape) for t in inputs], [t.dtype.name for t in inputs]
    return placed and _TAKES_PLUG_INS and operation.has_kernel(shapes, dtypes)


def _execute(step: Step, use_kernel: bool, args: Sequence[Tensor]) -> tuple[Tensor, ...]:
    eager = tf.executing_eagerly()
    with stop_recording():
        if use_kernel and eager:
            return _kernel(step, *args)
        if use_kernel:
            return _swappable(step, tuple(tf.TensorSpec(t.shape, t.dtype) for t in args))[0](*args)
        if eager and args[0].shape.num_elements() < SMALL:
            return _as_graph(Step.portable, (step,), args)
        return step.portable(*args)


def _second_order(operation: Operation, *tensors: Tensor) -> list[Tensor]:
    """The gradients of the backward step, from `(*cotangents, dy, *inputs)`.

    Recomputed from the inputs, because saved statistics would make them silently wrong. Forward
    mode over a traced function comes here too and stops all tapes, hence `tf.gradients`.
    """
    n = operation.differentiable
    # Copies, so that an input given twice or computed from another is not counted twice.
    dy, *inputs = map(tf.identity, tensors[n:])
    first = tf.gradients(operation.forward(*inputs)[0], inputs[:n], dy)
    return tf.gradients(first, [dy, *inputs[:n]], list(tensors[:n]), unconnected_gradients="zero")


def _backward(operation: Operation, use_kernel: bool, args: Sequence[Tensor]) -> Any:
    step = Step(operation, is_backward=True)
    if not tf.executing_eagerly():
        # A gradient may use tensors of the graph that it differentiates, but of no graph before.
        args = list(map(tf.identity, args))
    inputs = step.inputs(args)

    def second_order(*cotangents: Tensor) -> Any:
        tensors = list(map(tf.convert_to_tensor, (*cotangents, args[0], *inputs)))
        if tf.executing_eagerly():
            return _as_graph(_second_order, (operation,), tensors)
        return _second_order(operation, *tensors)

    with_gradient = tf.custom_gradient(lambda *_: (_execute(step, use_kernel, args), second_order))
    return with_gradient(args[0], *inputs[: operation.differentiable])


def _with_gradient(operation: Operation, use_kernel: bool, inputs: Sequence[Tensor]) -> Any:
    @tf.custom_gradient
    def forward(*_: Tensor) -> Any:
        y, *saved = _execute(Step(operation), use_kernel, inputs)

        def backward(dy: Tensor, *_: Tensor) -> Any:
            return _backward(operation, use_kernel, [tf.convert_to_tensor(dy), *saved, *inputs])

        return (y, *saved), backward

    y, *saved = forward(*inputs[: operation.differentiable])
    return y, *map(tf.stop_gradient, saved)


class Adapter(Backend):
    def run(self, operation: Operation, *inputs: Tensor) -> tuple[Tensor, ...]:
        inputs = tuple(map(tf.convert_to_tensor, inputs))
        if pack_tangents(inputs).tangents:  # In a graph, forward mode ignores custom gradients.
            return operation.forward(*inputs)
        use_kernel = _has_kernel(operation, inputs)
        if not operation.differentiable:
            return _execute(Step(operation), use_kernel, inputs)
        if use_kernel or not operation.elementwise:
            return _with_gradient(operation, use_kernel, inputs)
        return operation.forward(*inputs)

    def run_small(self, function: Callable[..., Any], options: Hashable, *tensors: Tensor) -> Any:
        if tf.executing_eagerly():
            return _as_graph(function, (options,), list(map(tf.convert_to_tensor, tensors)))
        return super().run_small(function, options, *tensors)

    def compile(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return tf.function(function, reduce_retracing=True)

    def replicas(self, synchronized: bool) -> Replicas | None:
        replica = tf.distribute.get_replica_context()
        if replica is None or replica.num_replicas_in_sync == 1:
            return None
        total = functools.partial(replica.all_reduce, "sum")
        return Replicas(replica.num_replicas_in_sync, replica.replica_id_in_sync_group, total)

    def detects_recomputation(self) -> bool:
        return True

    def is_recomputing(self) -> bool:
        # `tf.recompute_grad` leaves no trace but its own frame on the stack.
        frame = inspect.currentframe()
        while frame is not None and frame.f_code.co_name != "inner_recompute_grad":
            frame = frame.f_back
        return frame is not None
