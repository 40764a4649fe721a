"""Port timm's ResNet-18 from PyTorch to Keras, compare the logits, then fold the norms away.

The weights are timm/resnet18.a1_in1k on huggingface.co, by Ross Wightman (Apache 2.0).
Needs torch, safetensors and huggingface_hub. The Keras model runs on any backend.
"""

import argparse
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import torch
from torch import nn

import keras_norm
from keras_norm import port

TOLERANCE = 1e-4


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(outputs)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(outputs)
        self.downsample = nn.Sequential()
        if stride > 1:
            self.downsample.append(nn.Conv2d(inputs, outputs, 1, stride, bias=False))
            self.downsample.append(nn.BatchNorm2d(outputs))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = self.bn1(self.conv1(x)).relu()
        return (self.bn2(self.conv2(y)) + self.downsample(x)).relu()


def torch_resnet18(width: int) -> nn.Sequential:
    """ResNet-18 with timm's names for its weights."""
    parts: OrderedDict[str, nn.Module] = OrderedDict(
        conv1=nn.Conv2d(3, width, 7, 2, 3, bias=False),
        bn1=nn.BatchNorm2d(width),
        act1=nn.ReLU(),
        maxpool=nn.MaxPool2d(3, 2, 1),
    )
    for stage, stride in enumerate([1, 2, 2, 2], start=1):
        inputs, width = width, width * stride
        parts[f"layer{stage}"] = nn.Sequential(Block(inputs, width, stride), Block(width, width, 1))
    parts.update(pool=nn.AdaptiveAvgPool2d(1), flatten=nn.Flatten(), fc=nn.Linear(width, 1000))
    return nn.Sequential(parts)


def convolve_and_normalize(x: Any, conv: nn.Conv2d, norm: nn.Module, **options: Any) -> Any:
    if any(conv.padding):  # Keras's "same" pads unevenly at stride 2, and PyTorch evenly.
        x = keras.layers.ZeroPadding2D(conv.padding)(x)
    layer = keras.layers.Conv2D(conv.out_channels, conv.kernel_size, conv.stride, use_bias=False)
    x = layer(x)
    layer.set_weights([conv.weight.detach().permute(2, 3, 1, 0).numpy()])
    return port.from_torch(norm, **options)(x)


def to_keras(source: nn.Sequential) -> keras.Model:
    images = keras.Input((None, None, 3))
    x = convolve_and_normalize(images, source.conv1, source.bn1, activation="relu")
    # After a ReLU, padding with 0 gives the same maxima as PyTorch's padding with -inf.
    x = keras.layers.MaxPooling2D(3, 2)(keras.layers.ZeroPadding2D(1)(x))
    for block in (module for module in source.modules() if isinstance(module, Block)):
        y = convolve_and_normalize(x, block.conv1, block.bn1, activation="relu")
        y = convolve_and_normalize(y, block.conv2, block.bn2)
        shortcut = convolve_and_normalize(x, *block.downsample) if block.downsample else x
        x = keras.layers.ReLU()(keras.layers.Add()([y, shortcut]))
    head = keras.layers.Dense(source.fc.out_features)
    logits = head(keras.layers.GlobalAveragePooling2D()(x))
    head.set_weights([source.fc.weight.detach().T.numpy(), source.fc.bias.detach().numpy()])
    return keras.Model(images, logits, name="resnet18")


def load_source(arguments: argparse.Namespace) -> nn.Sequential:
    if arguments.random_width:
        source = torch_resnet18(arguments.random_width)
        for _ in range(3):  # Moves the running statistics away from 0 and 1.
            source(torch.randn(4, 3, arguments.size, arguments.size))
        return source.eval()
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    path = arguments.weights or hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    source = torch_resnet18(64)
    source.load_state_dict(load_file(path))
    return source.eval()


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--weights", help="a local model.safetensors, in place of the download")
    parser.add_argument("--random-width", type=int, help="use random weights, this many maps wide")
    parser.add_argument("--images", type=int, default=8, help="how many random images to compare")
    parser.add_argument("--size", type=int, default=224, help="their height and width")
    parser.add_argument("--save", help="a .keras file for the folded model")
    arguments = parser.parse_args(argv)

    keras.utils.set_random_seed(0)
    torch.manual_seed(0)
    source = load_source(arguments)
    images = torch.randn(arguments.images, 3, arguments.size, arguments.size)
    with torch.no_grad():
        expected = source(images).numpy()

    def compare(label: str, model: keras.Model) -> None:
        logits = model.predict(images.permute(0, 2, 3, 1).contiguous().numpy(), verbose=0)
        error = np.abs(logits - expected).max()
        norms = sum(
            isinstance(layer, keras_norm.MovingStatsNormalization) for layer in model.layers
        )
        print(f"{label}: {norms} norm layers, logits within {error:.1e} of PyTorch's")
        if not error <= TOLERANCE:
            raise SystemExit(f"The logits should agree within {TOLERANCE}.")

    ported = to_keras(source)
    compare("Ported", ported)
    folded = keras_norm.fold(ported)
    compare("Folded", folded)
    if arguments.save:
        folded.save(arguments.save)


if __name__ == "__main__":
    main()
