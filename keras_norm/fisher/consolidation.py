"""Elastic weight consolidation."""

from typing import Any

import keras
from keras import ops

from keras_norm import backends
from keras_norm.fisher import sites
from keras_norm.maths import Tensor, working_dtype
from keras_norm.models.layers import overrides


@keras.saving.register_keras_serializable("keras_norm")
class Consolidated(keras.Model):
    """A model whose loss includes a pull toward earlier weights. `Fisher.consolidate` makes one.

    It shares the weights of the model that it wraps, and changes nothing else about that model. The
    anchors and their precisions are weights of its own, so they are saved with it.

    Args:
        model: The model to wrap.
        terms: For each penalized layer, its place among the model's layers that have scale or shift
            weights, and the shape of its precision.
    """

    def __init__(self, model: keras.Model, terms: list[Any], **kwargs: Any) -> None:
        super().__init__(**{"dtype": working_dtype(model.variable_dtype), **kwargs})
        self.autocast = False
        self.model = model
        self.terms = tuple((place, tuple(shape)) for place, shape in terms)
        self.anchors = [self._add("anchor", place, shape[:1]) for place, shape in self.terms]
        self.precisions = [self._add("precision", place, shape) for place, shape in self.terms]
        if hasattr(model, "output_names"):
            self.output_names = list(model.output_names)  # For losses and metrics given by name.
        self.built = model.built

    def _add(self, name: str, place: int, shape: tuple[int, ...]) -> keras.Variable:
        return self.add_weight(shape, "zeros", trainable=False, name=f"{name}_{place}")

    def build(self, input_shape: Any) -> None:
        if not self.model.built:
            self.model.build_from_config({"input_shape": input_shape})

    def compile(self, optimizer: Any = "rmsprop", *args: Any, **kwargs: Any) -> None:
        """As `keras.Model.compile`. Loss scaling follows the wrapped model's dtype policy."""
        optimizer, scaling = keras.optimizers.get(optimizer), keras.optimizers.LossScaleOptimizer
        scales = self.model.dtype_policy.name == "mixed_float16" and optimizer is not None
        if scales and kwargs.get("auto_scale_loss", True) and not isinstance(optimizer, scaling):
            optimizer = scaling(optimizer)
        super().compile(optimizer, *args, **kwargs)

    def compile_from_config(self, config: dict[str, Any]) -> None:
        self.compile(**keras.saving.deserialize_keras_object(config))
        if self.optimizer is not None:
            self.optimizer.build(self.trainable_variables)

    def make_train_function(self, force: bool = False) -> Any:
        if methods := overrides(self.model, "train_step", "compute_loss"):
            raise ValueError(
                f"Training this model would skip the `{methods[0]}` of the model that it wraps. "
                "Train that one, and add this one's `penalty()` to its loss."
            )
        return super().make_train_function(force)

    @backends.as_written
    def penalty(self) -> Tensor:
        """The penalty at the present weights, as a differentiable scalar."""
        layers, total = list(sites.candidates(self.model).values()), 0
        for (place, shape), anchor, precision in zip(
            self.terms, self.anchors, self.precisions, strict=True
        ):
            weights = sites.weights_of(layers[place]).values()
            change = (
                ops.concatenate([ops.cast(ops.ravel(v), anchor.dtype) for v in weights]) - anchor
            )
            pull = (
                ops.multiply(precision, change)
                if len(shape) == 1
                else ops.matmul(precision, change)
            )
            total = total + ops.sum(change * pull) / 2
        return total

    def call(self, inputs: Any, training: bool | None = None) -> Any:
        outputs = self.model(inputs, training=training)
        self.add_loss(self.penalty())
        return outputs

    def get_config(self) -> dict[str, Any]:
        model = keras.saving.serialize_keras_object(self.model)
        terms = [[place, list(shape)] for place, shape in self.terms]
        return {"name": self.name, "model": model, "terms": terms}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> "Consolidated":
        model = keras.saving.deserialize_keras_object(config["model"], custom_objects)
        return cls(**{**config, "model": model})
