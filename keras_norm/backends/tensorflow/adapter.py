"""TensorFlow: custom gradients around the kernels or the closed forms."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import keras
import ml_dtypes
import tensorflow as tf

from keras_norm.arguments import Synchronized
from keras_norm.backends import recomputation, select
from keras_norm.backends.base import Backend, Replicas, request_for
from keras_norm.backends.tensorflow import compat, kernel_calls, placement, ragged
from keras_norm.maths import Tensor, Tensors, moving_average
from keras_norm.maths.operations import Operation, Step, for_export
from keras_norm.maths.statistics import Statistics, unstack

Execute = Callable[[Step, Sequence[Tensor]], list[Tensor]]


@functools.cache
def _traced(function: Callable[..., Any], static: Hashable, kinds: Any) -> Any:
    specs = [tf.TensorSpec([None] * rank, dtype) for rank, dtype in kinds]
    traced = tf.function(lambda *args: function(static, *args), autograph=False)
    return traced.get_concrete_function(*specs)


def _as_graph(function: Callable[..., Any], static: Hashable, args: Sequence[Tensor]) -> Any:
    """Eagerly, one call of a graph costs less than its many small operations."""
    if not tf.executing_eagerly():
        return function(static, *args)
    return _traced(function, static, tuple((t.ndim, t.dtype) for t in args))(*args)


def _by_formula(step: Step, arguments: Sequence[Tensor]) -> list[Tensor]:
    if tf.executing_eagerly() and arguments[0].shape.num_elements() < select.SMALLEST_FOR_NUMBA:
        return list(_as_graph(Step.by_formula, step, arguments))
    return step.by_formula(*arguments)


def _second_order(step: Step, *tensors: Tensor) -> list[Tensor]:
    """The gradients of a backward step, from those of its results, then dy, then the inputs.

    Recomputed from the inputs, because saved statistics would make them silently wrong. Forward
    mode over a traced function comes here too and stops all tapes, hence `tf.gradients`.
    """
    cotangents = list(tensors[: len(step.results)])
    # Copies, so that an input given twice or computed from another is not counted twice.
    dy, *copies = map(tf.identity, tensors[len(step.results) :])
    inputs = dict(zip(step.inputs, copies, strict=True))
    varied = [inputs[name] for name in step.differentiable]
    first = tf.gradients(step.operation.forward(**inputs)["y"], varied, dy)
    return list(tf.gradients(first, [dy, *varied], cotangents, unconnected_gradients="zero"))


def _backward(step: Step, execute: Execute, known: Tensors) -> Tensors:
    # A gradient may use tensors of the graph that it differentiates, but of no graph before.
    own = (lambda tensor: tensor) if tf.executing_eagerly() else tf.identity
    known = {name: own(known[name]) for name in step.arguments}

    def second_order(*cotangents: Tensor) -> Any:
        tensors = *cotangents, known["dy"], *(known[name] for name in step.inputs)
        return _as_graph(_second_order, step, list(map(tf.convert_to_tensor, tensors)))

    def backward(*_: Tensor) -> Any:
        with compat.stop_recording():
            return execute(step, list(known.values())), second_order

    varied = [known[name] for name in ("dy", *step.differentiable)]
    return dict(zip(step.results, compat.custom_gradient(backward, *varied), strict=True))


def _with_gradient(step: Step, execute: Execute, arguments: Tensors) -> list[Tensor]:
    def forward(*_: Tensor) -> Any:
        with compat.stop_recording():
            results = execute(step, list(arguments.values()))
        known = arguments | dict(zip(step.results, results, strict=True))
        needed = {name: known[name] for name in step.backward().arguments if name != "dy"}

        def backward(dy: Tensor, *_: Tensor) -> list[Tensor]:
            dy = tf.convert_to_tensor(dy)
            found = {"dresidual": dy} | _backward(step.backward(), execute, {"dy": dy, **needed})
            return [found[f"d{name}"] for name in step.differentiable]

        return results, backward

    y, *saved = compat.custom_gradient(forward, *(arguments[name] for name in step.differentiable))
    return [y, *map(tf.stop_gradient, saved)]


def _updated(names: tuple[str, ...], *tensors: Tensor) -> Tensors:
    """`moving_average.updated` of the statistics, the rule and the state, in one flat list."""
    rest = iter(tensors)
    statistics = Statistics(*(next(rest) for _ in Statistics._fields))
    rule = moving_average.Rule(*(next(rest) for _ in moving_average.Rule._fields))
    return moving_average.updated(statistics, dict(zip(names, rest, strict=True)), rule)


def _as_one_loop(y: Tensor) -> Tensor:
    """Keeps XLA's CPU library from running the chain that ends here an operation at a time."""
    bits = ml_dtypes.finfo(y.dtype.as_numpy_dtype)

    def unchanged(y: Tensor) -> Any:
        return [compat.xla.reduce_precision(y, bits.nexp, bits.nmant)], lambda dy: dy

    return compat.custom_gradient(unchanged, y)[0]


def _request(step: Step, arguments: Tensors) -> select.Request:
    tensors = list(arguments.values())
    forward_mode = compat.in_forward_mode(tensors)  # In a graph it ignores custom gradients.
    return request_for(
        step,
        tensors,
        device=placement.device_kind(arguments["x"]),
        compiled=compat.under_xla(),
        why_plain="forward mode differentiates it" if forward_mode else None,
        why_no_kernel=kernel_calls.why_not(),
        connect=kernel_calls.connect,
    )


def _by_kernel(
    request: select.Request, implementation: str, step: Step, arguments: Sequence[Tensor]
) -> list[Tensor]:
    """`step` is that of the `request`, or its backward step."""
    call = functools.partial(kernel_calls.call, implementation=implementation)
    if select.leaves_output_to_compiler(implementation, request._replace(step=step)):
        return step.output_by_formula(call, *arguments)
    return call(step, arguments)


def _run(
    request: select.Request, arguments: Tensors, chosen: str, implementation: str
) -> list[Tensor]:
    step, tensors, eager = request.step, list(arguments.values()), tf.executing_eagerly()
    elementwise = step.operation.elementwise
    exportable = not (eager or placement.stays_on_this_cpu())
    execute: Execute = _by_formula
    if chosen == "numba":
        execute = functools.partial(_by_kernel, request, implementation)
    if chosen == "portable" or (chosen == "closed_form" and elementwise and exportable):
        results = (for_export(step) if exportable else step).by_formula(*tensors)
    elif step.differentiable and not (eager and not compat.could_possibly_record()):
        results = _with_gradient(step, execute, arguments)
    else:
        with compat.stop_recording():
            results = execute(step, tensors)
    if elementwise and request.compiled and not (exportable or request.why_plain):
        return [_as_one_loop(results[0])]
    return results


def _as_tensors(named: Tensors) -> Tensors:
    return {name: tf.convert_to_tensor(tensor) for name, tensor in named.items()}


class Adapter(Backend):
    heeds_readers = True

    def values(self, variables: Iterable[keras.Variable]) -> list[Tensor]:
        # One read for all uses: Grappler may run a read after an assignment that does not use it.
        return [tf.convert_to_tensor(variable.value) for variable in variables]

    def run(self, operation: Operation, inputs: Tensors, implementation: str) -> Tensors:
        inputs = _as_tensors(inputs)
        request = _request(Step(operation, tuple(inputs)), inputs)
        results = _run(request, inputs, select.choose(implementation, request), implementation)
        return dict(zip(operation.results, results, strict=True))

    def run_and_update(
        self, step: Step, inputs: Tensors, state: Tensors, implementation: str
    ) -> tuple[Tensor, Tensors]:
        rule, inputs = moving_average.Rule(step.rate), _as_tensors(inputs)
        request = _request(step._replace(rate=None, state=()), inputs)
        chosen = select.choose(implementation, request)
        if chosen != "numba" or compat.is_recomputing():
            y, stacked = _run(request, inputs, chosen, implementation)
            return y, self.updated(unstack(stacked), state, rule)
        request = request._replace(step=step._replace(returns_state=True))
        results = _run(request, inputs | state, chosen, implementation)
        return results[0], step.next_state(results)

    def updated(self, statistics: Statistics, state: Tensors, rule: moving_average.Rule) -> Tensors:
        if compat.is_recomputing():
            return {}
        dtype = statistics.variance.dtype
        rates = [tf.cast(tf.convert_to_tensor(part, dtype_hint=dtype), dtype) for part in rule]
        tensors = [*statistics, *rates, *state.values()]
        with compat.stop_recording():
            return _as_graph(_updated, tuple(state), tensors)  # type: ignore[no-any-return]

    def as_first_seen(self, variable: Tensor, batch: Tensor, values: Tensor) -> Tensor:
        # A graph's tensors are of no use outside it, and must not outlive it.
        graph = compat.outermost_graph()
        histories = compat.owned_by(variable if graph is None else graph)
        history = histories.setdefault(id(variable), recomputation.new_history())
        return recomputation.recall(history, batch, values, compat.is_recomputing())

    def replicas(self, synchronized: Synchronized, x: Tensor) -> Replicas | None:
        replica = tf.distribute.get_replica_context()
        if replica is None or replica.num_replicas_in_sync == 1:
            return None
        total = functools.partial(replica.all_reduce, "sum")
        return Replicas(replica.num_replicas_in_sync, replica.replica_id_in_sync_group, total)

    def with_shape_of(self, x: Tensor, other: Tensor) -> Tensor:
        if compat.under_xla() or not placement.stays_on_this_cpu():  # An export takes no assertion.
            return tf.ensure_shape(tf.reshape(other, tf.shape(x)), x.shape)
        message = "Argument `residual` must have the input's shape."
        with tf.control_dependencies([tf.assert_equal(tf.shape(other), tf.shape(x), message)]):
            return tf.identity(other)

    def is_dense(self, x: Tensor) -> bool:
        return not isinstance(x, (tf.RaggedTensor, tf.SparseTensor))

    def over_ragged(self, function: Callable[..., Tensor], tensors: Tensors, axis: int) -> Tensor:
        if isinstance(tensors["inputs"], tf.RaggedTensor):
            return ragged.over_ragged(function, tensors, axis)
        return super().over_ragged(function, tensors, axis)

    def beside(self, variable: keras.Variable) -> contextlib.AbstractContextManager[Any]:
        strategy = getattr(variable.value, "distribute_strategy", None)
        return contextlib.nullcontext() if strategy is None else strategy.scope()

    def as_written[T](self, function: T) -> T:
        compat.exempt_from_autograph(function)  # It would take seconds, and warn of newer syntax.
        return function

    def compile(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return tf.function(function, reduce_retracing=True, autograph=False)

    def gradients(self, function: Callable[..., Tensor], *args: Any) -> tuple[Any, ...]:
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(args)
            value = function(*args)
        return tuple(tape.gradient(value, args, unconnected_gradients="zero"))
