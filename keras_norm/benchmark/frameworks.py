"""Runs a subject forward, or forward and backward, in the way of each framework."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras

from keras_norm.maths import Tensor

BACKEND = keras.backend.backend()
Inputs = tuple[Tensor, ...]  # x, and perhaps a residual.


class Subject(NamedTuple):
    """`apply(inputs, parameters, state)` gives `(y, state)`.

    Only JAX passes variables this way. Elsewhere `parameters` is a flat list of what to train.
    """

    apply: Callable[[Inputs, Any, Any], tuple[Tensor, Any]]
    parameters: Any = ()
    state: Any = ()
    compiler: bool = False  # XLA on TensorFlow, `torch.compile` on PyTorch.


def on_cpu() -> bool:
    return "cpu" in str(keras.ops.zeros(()).device).lower()


def stateless(function: Callable[..., Tensor], parameters: Any = ()) -> Subject:
    return Subject(lambda inputs, _, state: (function(*inputs), state), parameters)


def of_layers(layers: Sequence[keras.Layer], **arguments: Any) -> Subject:
    """Built layers, called one after another. An `Add` takes the residual, or else the first."""
    adds = [isinstance(layer, keras.layers.Add) for layer in layers]
    fuses = not any(adds)

    def values(variables: list[keras.Variable]) -> list[Tensor]:
        return [variable.value for variable in variables]

    def apply(inputs: Inputs, parameters: Any, state: Any) -> tuple[Tensor, Any]:
        (x, *residual), state = inputs, list(state)
        for i, layer in enumerate(layers):
            options = {**arguments, "residual": residual.pop()} if residual and fuses else arguments
            if adds[i]:
                x = layer([x, *residual])
            elif BACKEND == "jax":
                x, state[i] = layer.stateless_call(parameters[i], state[i], x, **options)
            else:
                x = layer(x, **options)
        return x, state if BACKEND == "jax" else ()

    parameters = [values(layer.trainable_variables) for layer in layers]
    if BACKEND != "jax":
        parameters = keras.tree.flatten(parameters)
    return Subject(apply, parameters, [values(layer.non_trainable_variables) for layer in layers])


def record(subject: Subject, inputs: Inputs) -> tuple[Tensor, Any, Callable[[Tensor], Any]]:
    """The output, the next state, and a function from dy to the gradients, the inputs' first."""
    apply, parameters, state, _ = subject
    if BACKEND == "jax":
        import jax

        y, pull_back, state = jax.vjp(
            lambda i, p: apply(i, p, state), inputs, parameters, has_aux=True
        )
        return y, state, lambda dy: jax.tree.leaves(pull_back(dy))
    if BACKEND == "tensorflow":
        import tensorflow as tf

        with tf.GradientTape() as tape:
            tape.watch(inputs)
            y, _ = apply(inputs, parameters, state)
        return y, (), lambda dy: tape.gradient(y, [*inputs, *parameters], dy)
    import torch

    inputs = tuple([x.detach().requires_grad_() for x in inputs])
    y, _ = apply(inputs, parameters, state)
    return y, (), lambda dy: torch.autograd.grad(y, [*inputs, *parameters], dy)


def step(subject: Subject, backward: bool) -> Callable[..., Any]:
    """`(inputs, dy, parameters, state)` to `(y, gradients, state)`."""

    def run(inputs: Inputs, dy: Tensor, parameters: Any, state: Any) -> Any:
        if not backward:
            y, state = subject.apply(inputs, parameters, state)
            return y, (), state
        y, state, pull_back = record(subject._replace(parameters=parameters, state=state), inputs)
        return y, pull_back(dy), state

    return run


def as_in_fit() -> contextlib.AbstractContextManager[None]:
    """A context in which TensorFlow's graphs get the kernels that Keras's own steps get."""
    if BACKEND != "tensorflow":
        return contextlib.nullcontext()
    from keras_norm.backends.tensorflow.placement import never_saved

    return never_saved()


def prepare(
    subject: Subject, inputs: Inputs, dy: Tensor, *, backward: bool, eager: bool, raw: Any = None
) -> Callable[[], Any]:
    """A function that runs a step and waits for it. `raw(inputs, dy)` may stand in for it."""
    if BACKEND == "torch" and subject.compiler:
        import torch

        subject = subject._replace(apply=torch.compile(subject.apply, dynamic=False))
    run = step(subject, backward) if raw is None else lambda inputs, dy, *_: raw(inputs, dy)
    variables = subject.parameters, subject.state
    if BACKEND == "jax":
        import jax

        compiled = run if eager else jax.jit(run, donate_argnums=3)  # As Keras's own steps do.
        state = jax.tree.map(jax.numpy.copy, subject.state)

        def on_jax() -> Any:
            nonlocal state
            results = jax.block_until_ready(compiled(inputs, dy, subject.parameters, state))
            state = state if raw else results[2]
            return results

        return on_jax
    if BACKEND == "tensorflow":
        import tensorflow as tf

        def closed(inputs: Inputs, dy: Tensor) -> Any:
            with as_in_fit():
                return run(inputs, dy, *variables)

        traced = (
            closed if eager else tf.function(closed, jit_compile=subject.compiler, autograph=False)
        )
        if not tf.config.list_logical_devices("GPU"):
            return lambda: traced(inputs, dy)
        return lambda: (traced(inputs, dy), tf.test.experimental.sync_devices())[0]
    import torch

    def on_torch() -> Any:
        with torch.set_grad_enabled(backward):
            results = run(inputs, dy, *variables)
        if dy.is_cuda:
            torch.cuda.synchronize()
        return results

    return on_torch


def forget_compilations() -> None:
    """Past a few shapes of one function, `torch.compile` would quietly stop compiling."""
    if BACKEND == "torch":
        import torch

        torch.compiler.reset()
