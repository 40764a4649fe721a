"""What loading a saved model needs to know."""

import keras

from keras_norm import arguments, fisher, layers, ops, port, tools  # noqa: F401  They register.

_TORCH_OPTIMIZERS = "Adadelta Adagrad Adam Adamax AdamW Lion Nadam RMSprop SGD"

# Read now, because a user may clear Keras's registry.
_REGISTERED = {
    name: cls
    for name, cls in keras.saving.get_custom_objects().items()
    if name.startswith("keras_norm>")
}


def custom_objects(*, torch_optimizers: bool = False) -> dict[str, type]:
    """The saveable classes by name, for `keras.saving.load_model(custom_objects=...)`.

    Args:
        torch_optimizers: Whether to add Keras's optimizers. On PyTorch, Keras saves nine of them as
            subclasses that train nowhere else, and these entries replace those on loading.

    Returns:
        A new dict. It never names a stock layer, so stock models load as they are.

    Example:

    >>> "SGD" in custom_objects(), "SGD" in custom_objects(torch_optimizers=True)
    (False, True)
    """
    short = {name.partition(">")[2]: cls for name, cls in _REGISTERED.items()}
    found = _REGISTERED | {k: cls for k, cls in short.items() if not hasattr(keras.layers, k)}
    if arguments.flag("torch_optimizers", torch_optimizers):
        found |= {name: getattr(keras.optimizers, name) for name in _TORCH_OPTIMIZERS.split()}
    return found
