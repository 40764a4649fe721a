"""How a kernel enters TensorFlow: as an operation of our own, or as a custom call under XLA.

A graph that holds either could be neither loaded elsewhere nor converted, and while tracing nothing
says whether that awaits it. So only the steps of Keras's trainer, which are never saved, hold them.
Any other graph holds plain operations, marked as one implementation of an interface. The kernel is
another, known only to this process, and TensorFlow's implementation selector swaps it in when it
runs the graph on a CPU. That costs a function call and the reuse of the input's memory.
"""

import functools
import uuid
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from keras import ops

from keras_norm.backends import select
from keras_norm.backends.base import cpu_kernels, once
from keras_norm.backends.tensorflow import compat, placement, stablehlo
from keras_norm.maths import Tensor
from keras_norm.maths.operations import Step, TensorSpec, for_export


@once
def _operation() -> str:
    return str(cpu_kernels("runtime.tensorflow_bridge").register(compat.LIBRARY))


@once
def _xla_target() -> str | None:
    return cpu_kernels("runtime.xla_bridge").register(compat.LIBRARY)  # type: ignore[no-any-return]


@once
def _why_no_operation() -> str | None:
    return cpu_kernels("runtime.tensorflow_bridge").why_not(compat.LIBRARY)  # type: ignore[no-any-return]


def connect() -> str | None:
    if compat.under_xla():
        return (
            None
            if _xla_target()
            else "under XLA only, as this TensorFlow's takes no foreign functions"
        )
    return _why_no_operation()


def why_not() -> str | None:
    """Why the call in hand cannot reach a kernel, whatever its tensors."""
    if placement.has_remote_devices():
        return "a remote worker may run it, and would not know the operation"
    if compat.under_xla() and not placement.stays_on_this_cpu():
        return "under XLA only the steps of Keras's trainer, on one device, hold kernels"
    return None


def _settings(step: Step, arguments: Sequence[Tensor]) -> np.ndarray:
    threads = tf.config.threading.get_intra_op_parallelism_threads()
    dtype, will_run = arguments[0].dtype.name, arguments[0].shape.is_fully_defined()
    return cpu_kernels("dispatch").settings(step, dtype, threads, load=will_run)  # type: ignore[no-any-return]


def _result_specs(step: Step, arguments: Sequence[Any]) -> list[TensorSpec]:
    return step.result_specs(dict(zip(step.arguments, arguments, strict=True)), tf.float32)


def _as_operation(step: Step, *arguments: Tensor) -> list[Tensor]:
    eager = tf.executing_eagerly()
    sized = arguments if eager else [TensorSpec(ops.shape(t), t.dtype) for t in arguments]
    shapes, dtypes = zip(*_result_specs(step, sized), strict=True)
    words = [int(cpu_kernels("dispatch").may_overwrite(step))]
    for shape in shapes:
        words += len(shape), *(n if isinstance(n, int) else tf.cast(n, tf.int64) for n in shape)
    settings = tf.constant(_settings(step, arguments))
    description = tf.convert_to_tensor(words, "int64")
    if eager:
        given = [tensor.dtype.as_datatype_enum for tensor in arguments]
        types = "Tin", given, "Tout", [dtype.as_datatype_enum for dtype in dtypes]
        inputs = [settings, description, *arguments]
        return compat.execute_eagerly(_operation(), len(dtypes), inputs, types)
    results = compat.apply_op(
        _operation(), settings=settings, description=description, tensors=arguments, Tout=dtypes
    )
    for result, spec in zip(results, _result_specs(step, arguments), strict=True):
        result.set_shape(spec.shape)
    return list(results)


def _padded(tensor: Tensor) -> Tensor:
    """Under XLA a length that depends on data has a fixed bound, and a custom call needs that."""
    shape = tensor.shape
    for axis in range(len(shape)):  # XLA does not learn the lengths that a graph merely declares.
        tensor = compat.xla.remove_dynamic_dimension_size(tensor, axis)
    tensor.set_shape(shape)
    return tensor


def _as_custom_call(step: Step, *arguments: Tensor) -> list[Tensor]:
    padded = list(map(_padded, arguments))
    specs = [TensorSpec(tensor.shape, tensor.dtype.name) for tensor in padded]
    module = stablehlo.custom_call(str(_xla_target()), _settings(step, padded), step, specs)
    shapes, dtypes = zip(*_result_specs(step, padded), strict=True)
    options = {"version": 9, "platforms": ["CPU"], "Tout": dtypes, "Sout": shapes}
    return list(compat.xla.call_module(padded, module=module, **options))


def _if_large(
    step: Step, threshold: int, arguments: Sequence[Tensor], under_xla: bool = False
) -> list[Tensor]:
    """A kernel's results. Where the size is not known yet, the graph decides as it runs."""
    kernel = _as_custom_call if under_xla else _as_operation
    if arguments[0].shape.is_fully_defined():
        return kernel(step, *arguments)
    size = tf.size(arguments[0], tf.int64)
    suits = size >= threshold
    if under_xla:
        suits &= size == tf.size(_padded(arguments[0]), tf.int64)
    results = tf.cond(suits, lambda: kernel(step, *arguments), lambda: step.by_formula(*arguments))
    return tf.nest.flatten(results)  # type: ignore[no-any-return]


@functools.cache
def _swappable(step: Step, threshold: int, specs: tuple[tf.TensorSpec, ...]) -> tuple[Any, Any]:
    """The plain function and its kernel twin, which lives as long as this cache holds it."""
    interface = {"api_implements": f"keras_norm_{uuid.uuid4().hex}"}  # Unique across saved models.

    def trace(function: Callable[..., Any], attributes: dict[str, str]) -> Any:
        wrapped = tf.function(function, autograph=False, experimental_attributes=attributes)
        return wrapped.get_concrete_function(*specs)

    with tf.init_scope():
        on_cpu = {**interface, "api_preferred_device": "CPU"}
        twin = trace(lambda *arguments: _if_large(step, threshold, arguments), on_cpu)
        twin.add_to_graph()
        return trace(lambda *arguments: for_export(step).by_formula(*arguments), interface), twin


def call(step: Step, arguments: Sequence[Tensor], implementation: str) -> list[Tensor]:
    if tf.executing_eagerly():
        return _as_operation(step, *arguments)
    threshold = select.numba_threshold(step) if implementation == "auto" else 1
    if placement.stays_on_this_cpu():
        return _if_large(step, threshold, arguments, compat.under_xla())
    specs = tuple(tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in arguments)
    return list(_swappable(step, threshold, specs)[0](*arguments))
