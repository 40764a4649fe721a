"""Runs a subject forward, or forward and backward, in the way of each framework."""

from collections.abc import Callable
from typing import Any, NamedTuple

import keras

from keras_norm.maths import Tensor

BACKEND = keras.backend.backend()


class Subject(NamedTuple):
    """`apply(x, parameters, state)` gives `(y, state)`. Only JAX passes variables this way."""

    apply: Callable[[Tensor, Any, Any], tuple[Tensor, Any]]
    parameters: Any = ()
    state: Any = ()
    compiler: bool = False  # XLA on TensorFlow, `torch.compile` on PyTorch.


def stateless(function: Callable[[Tensor], Tensor], parameters: Any = ()) -> Subject:
    return Subject(lambda x, _, state: (function(x), state), parameters)


def of_layers(layers: list[keras.Layer], **arguments: Any) -> Subject:
    """Built layers, called one after another."""

    def values(variables: list[keras.Variable]) -> list[Tensor]:
        return [variable.value for variable in variables]

    def apply(x: Tensor, parameters: Any, state: Any) -> tuple[Tensor, Any]:
        state = list(state)
        for i, layer in enumerate(layers):
            if BACKEND == "jax":
                x, state[i] = layer.stateless_call(parameters[i], state[i], x, **arguments)
            else:
                x = layer(x, **arguments)
        return x, state if BACKEND == "jax" else ()

    parameters = [values(layer.trainable_variables) for layer in layers]
    return Subject(apply, parameters, [values(layer.non_trainable_variables) for layer in layers])


def record(subject: Subject, x: Tensor) -> tuple[Tensor, Any, Callable[[Tensor], Any]]:
    """The output, the next state, and a function from dy to the gradients, that of x first."""
    apply, parameters, state, _ = subject
    if BACKEND == "jax":
        import jax

        y, pull_back, state = jax.vjp(lambda x, p: apply(x, p, state), x, parameters, has_aux=True)
        return y, state, pull_back
    if BACKEND == "tensorflow":
        import tensorflow as tf

        with tf.GradientTape() as tape:
            tape.watch(x)
            y, _ = apply(x, parameters, state)
        return y, (), lambda dy: tape.gradient(y, [x, *keras.tree.flatten(parameters)], dy)
    import torch

    x = x.detach().requires_grad_()
    y, _ = apply(x, parameters, state)
    return y, (), lambda dy: torch.autograd.grad(y, [x, *keras.tree.flatten(parameters)], dy)


def step(subject: Subject, backward: bool) -> Callable[..., Any]:
    """`(x, dy, parameters, state)` to `(y, gradients, state)`."""

    def run(x: Tensor, dy: Tensor, parameters: Any, state: Any) -> Any:
        if not backward:
            y, state = subject.apply(x, parameters, state)
            return y, (), state
        y, state, pull_back = record(subject._replace(parameters=parameters, state=state), x)
        return y, pull_back(dy), state

    return run


def prepare(
    subject: Subject, x: Tensor, dy: Tensor, *, backward: bool, eager: bool, raw: Any = None
) -> Callable[[], Any]:
    """A function that runs a step and waits for it. `raw(x, dy)` may stand in for the step."""
    if BACKEND == "torch" and subject.compiler:
        import torch

        subject = subject._replace(apply=torch.compile(subject.apply, dynamic=False))
    run = step(subject, backward) if raw is None else lambda x, dy, *_: raw(x, dy)
    variables = subject.parameters, subject.state
    if BACKEND == "jax":
        import jax

        compiled = run if eager else jax.jit(run)
        return lambda: jax.block_until_ready(compiled(x, dy, *variables))
    if BACKEND == "tensorflow":
        import tensorflow as tf

        def closed(x: Tensor, dy: Tensor) -> Any:
            return run(x, dy, *variables)

        traced = (
            closed if eager else tf.function(closed, jit_compile=subject.compiler, autograph=False)
        )
        if not tf.config.list_logical_devices("GPU"):
            return lambda: traced(x, dy)
        return lambda: (traced(x, dy), tf.test.experimental.sync_devices())[0]
    import torch

    def on_torch() -> Any:
        with torch.set_grad_enabled(backward):
            results = run(x, dy, *variables)
        if x.is_cuda:
            torch.cuda.synchronize()
        return results

    return on_torch


def forget_compilations() -> None:
    """Past a few shapes of one function, `torch.compile` would quietly stop compiling."""
    if BACKEND == "torch":
        import torch

        torch.compiler.reset()
