"""TensorFlow: custom gradients around the kernels or the closed forms."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.eager.forwardprop_util import pack_tangents
from tensorflow.python.eager.record import could_possibly_record, stop_recording

from keras_norm import stack
from keras_norm.backends.base import Backend, Replicas
from keras_norm.backends.operations import SMALL, Operation, Step, Update
from keras_norm.backends.tensorflow_calls import call_kernel, has_kernel
from keras_norm.maths import Tensor


@functools.cache
def _traced(function: Callable[..., Any], static: Hashable, kinds: Any) -> Any:
    specs = [tf.TensorSpec([None] * rank, dtype) for rank, dtype in kinds]
    traced = tf.function(lambda *args: function(static, *args), autograph=False)
    return traced.get_concrete_function(*specs)


def _as_graph(function: Callable[..., Any], static: Hashable, args: Sequence[Tensor]) -> Any:
    """Eagerly, one call of a graph costs less than its many small operations."""
    return _traced(function, static, tuple((t.ndim, t.dtype) for t in args))(*args)


def _execute(step: Step, use_kernel: bool, args: Sequence[Tensor]) -> tuple[Tensor, ...]:
    with stop_recording():
        if use_kernel:
            return call_kernel(step, args)
        if tf.executing_eagerly() and args[0].shape.num_elements() < SMALL:
            return _as_graph(Step.portable, step, args)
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
            return _as_graph(_second_order, operation, tensors)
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
        use_kernel = has_kernel(operation, inputs)
        unwatched = use_kernel and tf.executing_eagerly() and not could_possibly_record()
        if unwatched or not operation.differentiable:
            return _execute(Step(operation), use_kernel, inputs)
        if use_kernel or not operation.elementwise:
            return _with_gradient(operation, use_kernel, inputs)
        return operation.forward(*inputs)

    def update(self, operation: Update, batch: Tensor, *inputs: Tensor) -> Sequence[Tensor]:
        return _execute(Step(operation), False, list(map(tf.convert_to_tensor, inputs)))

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
        return stack.is_within(lambda frame: frame.f_code.co_name == "inner_recompute_grad")
