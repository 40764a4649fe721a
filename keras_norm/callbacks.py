"""Callbacks for `fit`."""

from typing import Any

import keras
import numpy as np

from keras_norm import stack
from keras_norm.models.batches import Batches
from keras_norm.models.layers import wide
from keras_norm.tools import recalibration
from keras_norm.tools.measurement import Measurer

__all__ = ["Recalibrate"]

Logs = dict[str, Any] | None

_SAMPLED_VALUES = 64
_CHECKPOINTS = tuple(  # Older Keras has only the first.
    getattr(keras.callbacks, name, ()) for name in ("ModelCheckpoint", "OrbaxCheckpoint")
)


def _dispatching_list() -> keras.callbacks.CallbackList | None:
    """The list that is calling a callback now. Keras does not tell a callback which it is in."""
    frame = stack.find(lambda f: isinstance(f.f_locals.get("self"), keras.callbacks.CallbackList))
    return None if frame is None else frame.f_locals["self"]


class Recalibrate(keras.callbacks.Callback):
    """Runs `recalibrate` for each validation, for each epoch's checkpoint and after training.

    The statistics belong to the weights that the model has at that moment, in any order of
    callbacks: the averaged ones of `use_ema` and `SwapEMAWeights`, or those that `EarlyStopping`
    restores.

    Args:
        data: Whatever `fit` takes as `x`. A generator is read once, and replayed from disk.
        batch_size, steps, exact, include_frozen, max_bytes, verbose: As for `recalibrate`.

    Example:

    >>> model = keras.Sequential([keras.Input((1,)), norm := keras.layers.BatchNormalization()])
    >>> model.compile("sgd", "mse")
    >>> x = np.array([[4.0], [6.0]])
    >>> history = model.fit(x, x, callbacks=[Recalibrate(x)], verbose=0)
    >>> norm.moving_mean.numpy().tolist()
    [5.0]
    """

    def __init__(
        self,
        data: Any,
        *,
        batch_size: int = 32,
        steps: int | None = None,
        exact: bool = True,
        include_frozen: bool | None = None,
        max_bytes: int = recalibration.MAX_BYTES,
        verbose: str | int = 0,
    ) -> None:
        super().__init__()
        self._batches = Batches(data, batch_size=batch_size, steps=steps, name="data")
        self._options = recalibration.Options(exact, include_frozen, max_bytes, verbose).checked()
        self._measurer: Measurer | None = None
        self._forget()

    def _forget(self) -> None:
        # Since the last training step: each set of weights with the statistics found for it, and
        # the statistics that training had left.
        self._found: list[tuple[np.ndarray, list[np.ndarray]]] = []
        self._trained: list[np.ndarray] = []

    def _statistics(self) -> list[keras.Variable]:
        norms = recalibration.targets(self.model, self._options.include_frozen)
        learned = {id(v) for norm in norms for v in (norm.gamma, norm.beta) if norm.built}
        return [v for norm in norms for v in norm.non_trainable_weights if id(v) not in learned]

    def _update(self, recalibrate: bool) -> None:
        """Give the model the statistics that were found for its present weights.

        If there are none, either `recalibrate`, or take back those that belong to other weights.
        """
        if not (recalibrate or self._found):
            return
        variables = self._statistics()
        weights, present = _summary(self.model, variables), list(map(wide, variables))
        for known, values in self._found:
            # TensorFlow swaps by adding and subtracting, which rounds.
            if np.allclose(weights, known, rtol=1e-6, atol=1e-6):
                return _assign(variables, values)
        if recalibrate:
            if self._measurer is None or self._measurer.model is not self.model:
                self._measurer = Measurer(self.model)
            if not self._batches.repeatable:
                self._batches.record(self._options.max_bytes)
            recalibration.run(self._measurer, self._batches, self._options)
            self._trained = self._trained or present
            self._found.append((weights, list(map(wide, variables))))
        elif any(all(map(np.array_equal, present, values)) for _, values in self._found):
            _assign(variables, self._trained)

    def on_train_begin(self, logs: Logs = None) -> None:
        recalibration.targets(self.model, self._options.include_frozen)  # Refuses before an epoch.
        self._measurer = None
        self._forget()
        if (callbacks := _dispatching_list()) is not None:
            others = [other for other in callbacks.callbacks if not isinstance(other, _Between)]
            # A new list, because Keras is iterating over the old one.
            pairs = [(_Between(self, other), other) for other in others]
            callbacks.callbacks = [*(item for pair in pairs for item in pair), _Between(self, None)]

    def on_train_batch_begin(self, batch: int, logs: Logs = None) -> None:
        self._forget()

    def on_test_begin(self, logs: Logs = None) -> None:
        # A later callback may swap the weights. The first batch would be too late: by then Keras is
        # reading the data, and another pass over the same dataset would reshuffle or restart it.
        self._found = []
        if (callbacks := _dispatching_list()) is None:
            self._update(recalibrate=True)
        elif not isinstance(callbacks.callbacks[-1], _Between):
            callbacks.callbacks.append(_Between(self, None))

    def on_train_end(self, logs: Logs = None) -> None:
        self._update(recalibrate=True)


class _Between(keras.callbacks.Callback):
    """Stands between two callbacks, of which one may change the weights and the next save them."""

    def __init__(self, owner: Recalibrate, following: keras.callbacks.Callback | None) -> None:
        super().__init__()
        self._owner, self._is_last = owner, following is None
        is_checkpoint = isinstance(following, _CHECKPOINTS)
        self._saves = is_checkpoint and getattr(following, "save_freq", None) == "epoch"

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        self._owner._update(recalibrate=False)

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        self._owner._update(recalibrate=self._saves)

    def on_test_begin(self, logs: Logs = None) -> None:
        if self._is_last:
            self._owner._update(recalibrate=True)

    def on_train_end(self, logs: Logs = None) -> None:
        self._owner._update(recalibrate=True)


def _summary(model: keras.Model, statistics: list[keras.Variable]) -> np.ndarray:
    """Enough of the weights other than `statistics` to tell whether they have changed."""
    left_out, parts = set(map(id, statistics)), [np.zeros(1)]
    for variable in model.weights:
        if id(variable) not in left_out and "float" in variable.dtype:
            values = wide(variable).ravel()
            step = values.size // _SAMPLED_VALUES + 1
            parts += [values[::step].copy(), np.abs(values).sum(keepdims=True)]
    return np.concatenate(parts)


def _assign(variables: list[keras.Variable], values: list[np.ndarray]) -> None:
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value)
