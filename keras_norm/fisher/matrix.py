"""A model's blocks: how they grow, and what they are used for."""

import contextlib
import copy
import random
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from keras_norm import arguments
from keras_norm.fisher import saliency, sites, storage
from keras_norm.fisher.accumulation import Accumulator
from keras_norm.fisher.blocks import Block, flatten, on_host
from keras_norm.fisher.consolidation import Consolidated
from keras_norm.models import prediction
from keras_norm.models.batches import Batches, verbosity


class Position(NamedTuple):
    """What `update` needs to go on where the estimate stopped."""

    seed: int
    batch_size: int | None
    drawn: int = 0  # The examples that have used up a sampled label.
    inputs: int = 0  # The arrays in a batch's `x`, once one has been seen.


def checked_seed(seed: Any) -> int:
    """Without a seed, one that `keras.utils.set_random_seed` makes repeatable."""
    plain = arguments.unwrap(seed)
    if plain is not None and not (arguments.is_integer(plain) and plain >= 0):
        raise arguments.invalid("seed", seed, "None or an integer, 0 or greater")
    return random.getrandbits(63) if plain is None else plain


def _check_shapes(name: str, values: Any, variables: Sequence[Any]) -> None:
    expected = [tuple(variable.shape) for variable in variables]
    if not isinstance(values, list | tuple) or len(values) != len(variables):
        received = f"{len(values)} items" if isinstance(values, list | tuple) else values
        raise arguments.invalid(
            name, received, f"a list of {len(variables)}, one for each variable"
        )
    for index, (value, shape) in enumerate(zip(values, expected, strict=True)):
        found = shape if value is None else tuple(np.shape(value))
        if found != shape:
            raise arguments.invalid(f"{name}[{index}].shape", found, f"its variable's, {shape}")


class Fisher:
    """The Fisher blocks of a model's scale and shift weights. `estimate` and `load` make one.

    Attributes:
        model: The model. Every method reads its weights as they are at the time.
        blocks: A `Block` for each layer, by name.
    """

    def __init__(
        self,
        model: keras.Layer,
        accumulator: Accumulator,
        blocks: dict[str, Block],
        position: Position,
    ) -> None:
        self.model, self.blocks = model, blocks
        self._accumulator, self._position = accumulator, position

    def __repr__(self) -> str:
        settings = self._accumulator.settings
        return (
            f"<Fisher {settings.mode}, {settings.approx}, {self.count} examples: {[*self.blocks]}>"
        )

    @property
    def layers(self) -> dict[str, keras.Layer]:
        """The layer of each block."""
        return dict(self._accumulator.layers)

    @property
    def variables(self) -> list[keras.Variable]:
        """The model's own variables, in the order of the blocks and of their entries."""
        return [v for layer in self.layers.values() for v in sites.weights_of(layer).values()]

    @property
    def count(self) -> int:
        """The number of examples behind the blocks."""
        return max((block.count for block in self.blocks.values()), default=0)

    def _weights(self, name: str) -> np.ndarray:
        return flatten("weights", list(sites.weights_of(self._accumulator.layers[name]).values()))

    def _merged(self, blocks: dict[str, Block], decay: float | None) -> dict[str, Block]:
        merged = {name: old.merge(blocks[name], decay=decay) for name, old in self.blocks.items()}
        return merged or blocks

    def update(
        self,
        x: Any,
        y: Any = None,
        *,
        sample_weight: Any = None,
        decay: float | None = None,
        batch_size: int | None = None,
        steps: int | None = None,
        verbose: str | int = 0,
    ) -> "Fisher":
        """Add more data in place. A failure leaves the estimate as it was.

        Args:
            x: What `estimate` takes, or a batch as an `(x, y)` or `(x, y, sample_weight)` tuple.
            y, sample_weight, steps, verbose: As for `estimate`.
            decay: Makes each block `decay * old + (1 - decay) * new`, with its count unchanged.
            batch_size: By default, the one that `estimate` was given.

        Returns:
            This object.
        """
        decay = None if decay is None else arguments.fraction("decay", decay)
        seed, usual_size, drawn, inputs = self._position
        only_x = y is None and sample_weight is None
        if only_x and isinstance(x, tuple) and 0 < inputs < len(keras.tree.flatten(x)):
            x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(x)
        size = usual_size if batch_size is None else batch_size
        prediction.check(self.model)
        data = Batches(x, y, sample_weight, batch_size=size, steps=steps)
        blocks = self._accumulator(data.read(self.model, verbosity(verbose)), seed, drawn)
        drawn += next(iter(blocks.values())).count
        self.blocks = self._merged(blocks, decay)
        self._position = Position(seed, usual_size, drawn, data.arrays_in_x)
        return self

    def merge(self, other: "Fisher") -> "Fisher":
        """The estimate over the examples of both, such as two shards. Neither is changed.

        Args:
            other: An estimate of the same layers, loss, mode and approximation.
        """
        settings = self._accumulator.settings
        if not (
            isinstance(other, Fisher)
            and set(other.blocks) == set(self.blocks)
            and other._accumulator.settings[:3] == settings[:3]
        ):
            raise arguments.invalid("other", other, f"an estimate like {self}, of the same loss")
        merged = copy.copy(self)
        merged.blocks = self._merged(other.blocks, None)
        return merged

    def save(self, path: storage.FilePath) -> None:
        """Write the blocks, and what `update` needs to go on.

        Args:
            path: The file. No suffix is added.
        """
        settings, progress = self._accumulator.settings._asdict(), self._position._asdict()
        storage.write(path, self.blocks, {"settings": settings, "progress": progress})

    def precondition(
        self,
        gradients: Sequence[Any],
        variables: Sequence[keras.Variable] | None = None,
        *,
        damping: float = 1e-3,
        exponent: float = -1.0,
    ) -> list[Any]:
        """`(F + damping * I) ** exponent` times the gradients: by default the natural gradient.

        Args:
            gradients: One for each of `variables`. A weight whose gradient is None counts as fixed.
            variables: By default, the model's trainable ones.
            damping: Added to the diagonal.
            exponent: The power of the damped blocks.

        Returns:
            A list like `gradients`, in which those that have no block are unchanged.
        """
        variables = list(self.model.trainable_variables if variables is None else variables)
        _check_shapes("gradients", gradients, variables)
        places = {id(v): i for i, v in enumerate(variables) if gradients[i] is not None}
        if set(map(id, variables)).isdisjoint(map(id, self.variables)):
            requirement = "a list with some of this estimate's `variables`"
            raise arguments.invalid("variables", variables, requirement)
        results = list(gradients)
        for name, layer in self.layers.items():
            own = {k: places[id(v)] for k, v in sites.weights_of(layer).items() if id(v) in places}
            if own:
                block = self.blocks[name].restricted(own).power(exponent, damping)
                vector = flatten("gradients", [gradients[i] for i in own.values()])
                for i, part in zip(own.values(), block.split(block @ vector), strict=True):
                    results[i] = ops.convert_to_tensor(part, variables[i].dtype)
        return results

    def consolidate(self, strength: float = 1.0, *, damping: float = 0.0) -> Consolidated:
        """A model to compile and fit that shares this one's weights and adds a penalty to the loss.

        It is `strength / 2 * d @ (F + damping * I) @ d`, for the weights' change `d` from now.

        Args:
            strength: The penalty's factor.
            damping: Added to the diagonal.
        """
        has_preprocessor = getattr(self.model, "preprocessor", True) is not None
        if prediction.has_own_step(self.model) or (
            prediction.preprocesses(self.model) and has_preprocessor
        ):
            raise ValueError(
                "The consolidated model would skip this model's preprocessor or `predict_step`. "
                "Prepare the data yourself, and estimate on `keras.Sequential([model])`."
            )
        strength = arguments.non_negative("strength", strength)
        powers = {name: block.power(1, damping).values for name, block in self.blocks.items()}
        places = {id(layer): i for i, layer in enumerate(sites.candidates(self.model).values())}
        terms = [(places[id(self.layers[name])], power.shape) for name, power in powers.items()]
        model = Consolidated(self.model, terms)
        for name, anchor, precision in zip(powers, model.anchors, model.precisions, strict=True):
            anchor.assign(self._weights(name))
            precision.assign(strength * powers[name])
        return model

    def sample(
        self, prior_precision: float = 1.0, *, examples: int | None = None, seed: int | None = None
    ) -> list[np.ndarray]:
        """A value for each of `variables`, drawn from the Laplace approximation around them.

        Args:
            prior_precision: The precision is `examples * F + prior_precision * I`.
            examples: The size of the training set. By default, `count`.
            seed: None follows `keras.utils.set_random_seed`.
        """
        prior_precision = arguments.number(
            "prior_precision", prior_precision, "a finite number above 0", lambda v: v > 0
        )
        count = self.count if examples is None else arguments.positive_integer("examples", examples)
        generator, values = np.random.default_rng(checked_seed(seed)), []
        for name, block in self.blocks.items():
            mean = self._weights(name)
            noise = generator.standard_normal(mean.size) / np.sqrt(count)
            values += block.split(mean + block.power(-0.5, prior_precision / count) @ noise)
        return values

    @contextlib.contextmanager
    def assigned(self, values: Sequence[Any]) -> Iterator[None]:
        """A context in which `variables` hold other values.

        Args:
            values: One for each variable, such as those of `sample`.
        """
        _check_shapes("values", values, self.variables)
        with contextlib.ExitStack() as stack:
            for variable, value in zip(self.variables, values, strict=True):
                stack.callback(variable.assign, on_host("weights", variable))
                variable.assign(value)
            yield

    def saliency(self, *, damping: float = 0.0) -> saliency.Saliency:
        """For each channel, the second-order estimate of the loss that zeroing it would add.

        Args:
            damping: Added to the diagonal of each block.
        """
        return saliency.Saliency(
            (name, saliency.of_channels(block.power(1, damping), self._weights(name)))
            for name, block in self.blocks.items()
        )
