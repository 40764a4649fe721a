"""The result of `diagnose`."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from keras_norm.tools.tables import table

STALE = 0.25
"""The `distance` from which a layer is called stale."""

_MOST_LABELS = 40


@dataclass(frozen=True, eq=False)
class LayerReport:
    """One layer. Each array has the shape of its moving statistics, with NaN where undefined.

    Attributes:
        mean, variance: Of the layer's inputs over the data.
        mean_shift: That mean less the moving mean, in moving standard deviations.
        std_ratio: The data's standard deviation over the moving one. Both include epsilon.
        dead: The features whose output never varies.
        non_finite: The features with a NaN or infinity in their inputs, outputs or weights.
    """

    mean: np.ndarray
    variance: np.ndarray
    mean_shift: np.ndarray
    std_ratio: np.ndarray
    dead: np.ndarray
    non_finite: np.ndarray

    @property
    def distance(self) -> float:
        """The root mean square over features of `hypot(mean_shift, log(std_ratio))`."""
        with np.errstate(divide="ignore"):
            squares = _finite(self.mean_shift**2 + np.log(self.std_ratio) ** 2)
        return float(np.sqrt(squares.mean()))

    @property
    def problems(self) -> list[str]:
        found = {
            "stale": self.distance >= STALE,
            "dead": self.dead.any(),
            "non-finite": self.non_finite.any(),
        }
        return [name for name, present in found.items() if present]


def _finite(values: np.ndarray) -> np.ndarray:
    """The finite values, or one NaN if there are none."""
    finite = values[np.isfinite(values)]
    return finite if finite.size else np.array([np.nan])


@dataclass(frozen=True, eq=False, repr=False)
class Report:
    """Print it for a table.

    Attributes:
        layers: A `LayerReport` for each layer's path, in the order in which they run.
        skipped: The layers that could not be measured, and why.
    """

    layers: dict[str, LayerReport]
    skipped: dict[str, str]

    def __repr__(self) -> str:
        headings = ("layer", "features", "distance", "max mean shift", "std ratio", "dead")
        rows = [
            (
                path,
                layer.mean.size,
                f"{layer.distance:.2f}",
                f"{np.abs(_finite(layer.mean_shift)).max():.2f}",
                f"{_finite(layer.std_ratio).min():.2f} to {_finite(layer.std_ratio).max():.2f}",
                layer.dead.sum(),
                layer.non_finite.sum(),
                ", ".join(layer.problems) or "ok",
            )
            for path, layer in self.layers.items()
        ]
        notes = [f"Skipped '{path}': {reason}." for path, reason in self.skipped.items()]
        return "\n".join([table((*headings, "non-finite", "verdict"), rows), *notes])

    def plot(self, figure: Any = None) -> Any:
        """Draw each feature's mean shift and std ratio, by layer.

        Args:
            figure: A matplotlib figure or subfigure to draw in. By default, a new one.

        Returns:
            The figure.
        """
        from matplotlib import pyplot

        if figure is None:
            width = np.clip(0.3 * len(self.layers), 6, 14)
            figure = pyplot.figure(figsize=(width, 7), layout="constrained")
        shifts, ratios, counts = figure.subplots(3, sharex=True, height_ratios=(2, 2, 1))
        positions, layers = np.arange(len(self.layers)), self.layers.values()
        for position, layer in enumerate(layers):
            across = position + np.linspace(-0.3, 0.3, layer.mean.size + 2)[1:-1]
            style = {"s": 8, "color": "C1" if "stale" in layer.problems else "C0"}
            shifts.scatter(across, layer.mean_shift.ravel(), **style)
            ratios.scatter(across, layer.std_ratio.ravel(), **style)
        ratios.set_yscale("log", base=2)
        for axes, label, ideal, span in (
            (shifts, "mean shift", 0, (-1, 1)),
            (ratios, "std ratio", 1, (0.5, 2)),
        ):
            axes.axhline(ideal, color="grey", linewidth=0.8)
            low, high = axes.get_ylim()  # Never so narrow that rounding looks like a problem.
            axes.set(ylabel=label, ylim=(min(low, span[0]), max(high, span[1])))
        for offset, name, colour in ((-0.2, "dead", "grey"), (0.2, "non_finite", "C3")):
            shares = [100 * getattr(layer, name).mean() for layer in layers]
            counts.bar(positions + offset, shares, 0.4, color=colour, label=name.replace("_", "-"))
        counts.set(ylabel="% of features", ylim=(0, max(counts.get_ylim()[1], 1)))
        counts.legend()
        every = len(self.layers) // _MOST_LABELS + 1
        names = list(self.layers)[::every]
        counts.set_xticks(positions[::every], names, rotation=90, parse_math=False)
        return figure
