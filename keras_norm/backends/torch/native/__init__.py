"""Our operations in PyTorch's own fused ones: the default on an accelerator."""

import torch

from keras_norm.backends.torch.native.batch_norm import batch_norm, normalize
from keras_norm.backends.torch.native.cross_map import CrossMapFunction
from keras_norm.maths import Tensors
from keras_norm.maths.operations import BatchNorm, CrossMapNorm, Normalize, Step


def run(step: Step, inputs: Tensors, state: Tensors) -> Tensors:
    """The results of a forward step. With a `rate` there are no statistics among them."""
    operation = step.operation
    if isinstance(operation, BatchNorm):
        return batch_norm(step, operation, inputs, state)
    if isinstance(operation, Normalize):
        return normalize(operation, inputs)
    if isinstance(operation, CrossMapNorm):
        return {"y": CrossMapFunction.apply(step, inputs["x"])}
    return {"y": torch.addcmul(inputs["shift"], inputs["x"], inputs["scale"])}
