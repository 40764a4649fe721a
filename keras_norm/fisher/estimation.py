"""`estimate` and `load`."""

from typing import Any

import keras

from keras_norm import arguments
from keras_norm.fisher import losses, sites, storage
from keras_norm.fisher.accumulation import Accumulator, Settings
from keras_norm.fisher.blocks import MAX_BYTES, check_approx
from keras_norm.fisher.matrix import Fisher, Position, checked_seed
from keras_norm.fisher.scores import MODES


def estimate(
    model: keras.Model,
    x: Any,
    y: Any = None,
    *,
    sample_weight: Any = None,
    loss: Any = None,
    loss_weights: Any = None,
    mode: str = "sampled",
    approx: str = "diagonal",
    layers: Any = None,
    batch_size: int | None = 32,
    steps: int | None = None,
    seed: int | None = None,
    max_bytes: int = MAX_BYTES,
    max_passes: int = 1024,
    verbose: str | int = "auto",
) -> Fisher:
    """The Fisher blocks of a model's scale and shift weights. The model runs in inference mode.

    Args:
        model: A built model. It is not changed.
        x, y, sample_weight, batch_size, verbose: As for `fit`. Only `"empirical"` needs labels.
        loss, loss_weights: As for `compile`, by default the compiled ones. They name the
            likelihood: categorical, binary, or for the mean squared error, Gaussian of variance 1.
        mode: `"sampled"` draws one label for each example from the model. `"exact"` takes the
            expectation, in a pass for each of an example's outputs. `"empirical"` uses `y`.
        approx: `"diagonal"` or `"full"`.
        layers: Layers, nested models or their names. By default all, frozen or not.
        steps: The most batches to read.
        seed: For the sampled labels.
        max_bytes: The most memory that one full block may take, at 8 bytes an entry.
        max_passes: The most passes over one batch that `"exact"` may take.

    Returns:
        A `Fisher`, with a `Block` for each layer in `blocks`.

    Example:

    >>> model = keras.Sequential([keras.Input((2,)), keras.layers.LayerNormalization(name="norm")])
    >>> estimate(model, np.eye(2), loss="mse", verbose=0).blocks["norm"].shapes
    {'gamma': (2,), 'beta': (2,)}
    """
    if mode not in MODES:
        raise arguments.invalid("mode", mode, f"one of {MODES}")
    chosen = sites.select(model, layers)
    sizes = {f"layer '{name}'": sites.size_of(layer) for name, layer in chosen.items()}
    check_approx(approx, max_bytes, sizes)
    max_passes = arguments.positive_integer("max_passes", max_passes)
    settings = Settings(losses.read(model, loss, loss_weights), mode, approx, max_passes)
    position = Position(checked_seed(seed), arguments.unwrap(batch_size))
    fisher = Fisher(model, Accumulator(model, chosen, settings), {}, position)
    return fisher.update(x, y, sample_weight=sample_weight, steps=steps, verbose=verbose)


def load(path: storage.FilePath, model: keras.Model, *, layers: Any = None) -> Fisher:
    """Read an estimate. A damaged file raises a `ValueError`.

    Args:
        path: A file from `Fisher.save`.
        model: A model whose layers have the saved names and shapes.
        layers: If the names have changed, the layers in the order of the saved blocks.

    Returns:
        A `Fisher` for `model`, whose `update` goes on where the saved one stopped.
    """
    blocks, saved = storage.read(path)
    if saved is None:
        raise arguments.invalid("path", path, "from `Fisher.save`. Use `load_blocks` for this one")
    expected = {name: block.shapes for name, block in blocks.items()}
    by_name = layers is None and isinstance(model, keras.Layer)
    found_by_name = by_name and set(blocks) <= set(sites.candidates(model))
    chosen = sites.select(model, list(blocks) if found_by_name else layers)
    found = {name: sites.shapes_of(layer) for name, layer in chosen.items()}
    if list(found.values()) != list(expected.values()) or by_name != found_by_name:
        raise ValueError(
            f"Argument `model` must have the saved layers, {expected}. If only their names differ, "
            f"list them in that order in `layers`. Received: a model with {found}"
        )
    accumulator = Accumulator(model, chosen, Settings(**saved["settings"]))
    renamed = dict(zip(chosen, blocks.values(), strict=True))
    return Fisher(model, accumulator, renamed, Position(**saved["progress"]))
