"""What loading a saved model needs to know."""

import keras

_PREFIX = "keras_norm>"
_TORCH_OPTIMIZERS = "Adadelta Adagrad Adam Adamax AdamW Lion Nadam RMSprop SGD"


def registered_classes() -> dict[str, type]:
    """Our classes in Keras's registry, by their full and short names."""
    ours = {k: v for k, v in keras.saving.get_custom_objects().items() if k.startswith(_PREFIX)}
    return {**ours, **{cls.__name__: cls for cls in ours.values()}}


def register_optimizers() -> None:
    """Let a model that was saved on PyTorch go on training on this backend.

    There Keras saves these optimizers as its PyTorch-only subclasses, and elsewhere it would load
    just those. A registered name takes precedence over the saved module.
    """
    if keras.backend.backend() != "torch":
        for name in _TORCH_OPTIMIZERS.split():
            keras.saving.get_custom_objects().setdefault(name, getattr(keras.optimizers, name))
