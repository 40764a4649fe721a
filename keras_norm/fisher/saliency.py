"""How much removing each channel is expected to raise the loss."""

from typing import Any

import numpy as np

from keras_norm.fisher.blocks import Block


def of_channels(block: Block, weights: np.ndarray) -> np.ndarray:
    """`d @ block @ d / 2` for each channel, where `d` zeroes that channel's weights."""
    own, *others = block.split(weights**2 * block.diagonal() / 2)
    if not block.paired:
        return own
    total = own.ravel() + others[0].ravel()
    if block.approx == "full":
        gamma, beta = np.split(weights, 2)
        total += gamma * beta * block.values.diagonal(own.size)
    return np.maximum(total, 0).reshape(own.shape)


class Saliency(dict[str, np.ndarray]):
    """For each block's name, an array with the saliency of each channel."""

    def plot(self) -> Any:
        """A Matplotlib figure with a bar for each channel and a row for each layer."""
        from matplotlib import pyplot

        figure, rows = pyplot.subplots(
            len(self), squeeze=False, figsize=(8, 0.6 + 1.6 * len(self)), layout="constrained"
        )
        for row, (name, values) in zip(rows[:, 0], self.items(), strict=True):
            row.bar(np.arange(values.size), values.ravel())
            row.set_title(name, parse_math=False)
            row.set_ylabel("saliency")
            row.locator_params(axis="x", integer=True)
        rows[-1, 0].set_xlabel("channel")
        return figure
