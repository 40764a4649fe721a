"""The layer that keeps the name of an add or activation that a norm has taken over."""

from typing import Any

import keras


@keras.saving.register_keras_serializable("keras_norm")
class PassThrough(keras.layers.Identity):
    """Returns its input. `convert(fuse=True)` leaves one under the name of each fused layer.

    Args:
        replaces: The serialized layer or operation that stood here, for `revert`.
        residual_first: Whether that was an add whose first operand was the residual.

    Example:

    >>> x = keras.ops.ones((2, 3))
    >>> PassThrough()(x) is x
    True
    """

    def __init__(
        self, replaces: dict[str, Any] | None = None, residual_first: bool = False, **kwargs: Any
    ) -> None:
        super().__init__(**{**kwargs, "autocast": False})
        # Directly, so that no framework tracks and wraps the dict.
        object.__setattr__(self, "replaces", replaces)
        self.residual_first = residual_first

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # A tensor carries its own mask, so nothing of Keras's work around a call is needed.
        if len(args) == 1 and keras.ops.is_tensor(args[0]) and self.activity_regularizer is None:
            return args[0]
        return super().__call__(*args, **kwargs)

    def get_config(self) -> dict[str, Any]:
        own = {"replaces": self.replaces, "residual_first": self.residual_first}
        return {**super().get_config(), **own}
