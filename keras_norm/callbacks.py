"""Callbacks for `fit`."""

from typing import Any

import keras
import numpy as np

from keras_norm import arguments
from keras_norm.models.layers import wide
from keras_norm.tools import recalibration
from keras_norm.tools.data import Inputs
from keras_norm.tools.probe import Probe

__all__ = ["Recalibrate"]

_SAMPLED_VALUES = 64


class Recalibrate(keras.callbacks.Callback):
    """Runs `recalibrate` before each validation and at the end of training.

    Both see the averaged weights of `use_ema` and `SwapEMAWeights`, in any order of callbacks. For
    checkpoints to match too, list it after `SwapEMAWeights` and before `ModelCheckpoint` and
    `EarlyStopping`. The arguments are those of `recalibrate`.
    """

    def __init__(
        self,
        data: Any,
        *,
        batch_size: int = 32,
        steps: int | None = None,
        exact: bool = True,
        verbose: str | int = 0,
    ) -> None:
        super().__init__()
        self._inputs = Inputs(data, batch_size, steps, verbose)
        self._exact = arguments.flag("exact", exact)
        self._probe: Probe | None = None
        self._weights_at_test_begin = np.zeros(0)
        self._undo: tuple[np.ndarray, list[Any]] | None = None

    def _weights(self) -> np.ndarray:
        """Enough of the weights to tell whether they have been swapped."""
        weights = self.model.trainable_weights
        samples = [wide(w).ravel()[:_SAMPLED_VALUES].copy() for w in weights]
        return np.concatenate([[], *samples])

    def _holds(self, weights: np.ndarray) -> bool:
        # TensorFlow swaps by adding and subtracting, which rounds.
        return np.allclose(self._weights(), weights, rtol=1e-6, atol=1e-6)

    def _recalibrate(self) -> None:
        if self._probe is None or self._probe.model is not self.model:
            self._probe = Probe(self.model)
        if not self._inputs.repeatable:
            self._inputs.record()
        recalibration.run(self._probe, self._inputs, self._exact)

    def on_train_begin(self, logs: Any = None) -> None:
        recalibration.targets(self.model)  # Refuses a layer now, not after an epoch.
        self._probe = self._undo = None

    def on_test_begin(self, logs: Any = None) -> None:
        self._weights_at_test_begin = self._weights()

    def on_test_batch_begin(self, batch: int, logs: Any = None) -> None:
        # Later than `on_test_begin`, where a callback listed after this one may swap the weights.
        if batch != 0:
            return
        if self._holds(self._weights_at_test_begin):
            norms = recalibration.targets(self.model)
            state = [(v, wide(v)) for norm in norms for v in norm.non_trainable_weights]
            self._undo = self._weights_at_test_begin, state
        self._recalibrate()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        # If validation's weights were swapped out again, its statistics must not be checkpointed.
        if self._undo is not None and not self._holds(self._undo[0]):
            for variable, value in self._undo[1]:
                variable.assign(value)
        self._undo = None

    def on_train_end(self, logs: Any = None) -> None:
        self._recalibrate()
