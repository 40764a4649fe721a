"""Fisher blocks for scale and shift weights, and their uses."""

from keras_norm.fisher.blocks import Block
from keras_norm.fisher.consolidation import Consolidated
from keras_norm.fisher.estimation import estimate, load
from keras_norm.fisher.matrix import Fisher
from keras_norm.fisher.raw import from_gradients
from keras_norm.fisher.saliency import Saliency
from keras_norm.fisher.storage import load_blocks, save_blocks

__all__ = [
    "Block",
    "Consolidated",
    "Fisher",
    "Saliency",
    "estimate",
    "from_gradients",
    "load",
    "load_blocks",
    "save_blocks",
]
