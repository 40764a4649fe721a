"""Random graphs, and what the tests of `prune` share."""

import keras
import numpy as np
from keras import layers, ops

from keras_norm import MovingStatsNormalization, ScaleShift, prune
from keras_norm.models.layers import NORMS, layer_paths
from tests.support import array, assert_close


def norms_of(model):
    return {path: layer for layer, path in layer_paths(model).items() if isinstance(layer, NORMS)}


def widths(model):
    return {path: norm.moving_mean.shape[0] for path, norm in norms_of(model).items()}


def randomized(model, seed=0):
    """With no two channels alike. Kernels keep their initial values, which are random."""
    rng = np.random.default_rng(seed)
    for weight in model.weights:
        if weight.name in ("gamma", "moving_variance"):
            weight.assign(rng.uniform(0.5, 1.5, weight.shape))
        elif weight.name == "moving_mean":
            means = np.linspace(-0.4, 0.5, np.prod(weight.shape))
            weight.assign(rng.permutation(means).reshape(weight.shape))
        elif weight.name in ("beta", "bias", "alpha"):
            weight.assign(rng.normal(0.1, 0.3, weight.shape))
    return model


def chain(shape, *steps):
    """A Functional model of layers and functions."""
    x = inputs = keras.Input(shape)
    for step in steps:
        x = step(x)
    return randomized(keras.Model(inputs, x))


def bn(name="bn", **options):
    return layers.BatchNormalization(name=name, **options)


def removed(model, pruned):
    """The indices that each norm has lost, told by its moving means."""
    after = norms_of(pruned)
    return {
        path: np.flatnonzero(~np.isin(array(norm.moving_mean), array(after[path].moving_mean)))
        for path, norm in norms_of(model).items()
    }


def zero(model, channels):
    norms = norms_of(model)
    for path, indices in channels.items():
        norm = norms[path]
        gone = np.isin(np.arange(norm.beta.shape[0]), indices)
        norm.beta.assign(array(norm.beta) * ~gone)
        if norm.scale:
            norm.gamma.assign(array(norm.gamma) * ~gone)
        else:  # It has the same effect.
            norm.moving_variance.assign(np.where(gone, 1e30, array(norm.moving_variance)))


def outputs(model):
    shape = [size or 6 for size in model.inputs[0].shape[1:]]
    x = np.random.default_rng(0).standard_normal((3, *shape), "float32")
    return array(model(x, training=False))


def assert_goes_without_a_trace(model, channels):
    """Zero the channels, remove them, and return the result."""
    zero(model, channels)
    pruned = prune(model, channels=channels, verbose=False)
    lost = removed(model, pruned)
    assert {path: lost[path].tolist() for path in channels} == {
        path: list(indices) for path, indices in channels.items()
    }
    assert_close(outputs(pruned), outputs(model))
    return pruned


class Blocks:
    """Pieces of a network. Zeroed norms give zeros at the end of each, so any may follow any."""

    def __init__(self, seed, data_format):
        self.rng, self.format = np.random.default_rng(seed), {"data_format": data_format}
        self.axis = 1 if data_format == "channels_first" else -1
        self.spatial = (2, 3) if self.axis == 1 else (1, 2)

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def norm(self, x):
        return self.pick(
            lambda: layers.BatchNormalization(self.axis),
            lambda: MovingStatsNormalization(self.axis, activation=self.pick(None, "relu", "silu")),
            lambda: MovingStatsNormalization(self.axis, activation=layers.PReLU(), renorm=True),
        )()(x)

    def conv(self, x, width=None, size=None, **options):
        options = {"padding": "same", "use_bias": self.pick(True, False), **self.format, **options}
        width, size = width or self.pick(4, 8, 12), size or self.pick(1, 3)
        return self.norm(layers.Conv2D(width, size, **options)(x))

    def grouped(self, x):
        return self.conv(self.conv(x, 12), self.pick(12, 24), groups=self.pick(2, 3, 12))

    def depthwise(self, x):
        options = {"depth_multiplier": self.pick(1, 2), "padding": "same", **self.format}
        return self.norm(layers.DepthwiseConv2D(3, **options)(x))

    def separable(self, x):
        options = {"depth_multiplier": self.pick(1, 2), "padding": "same", **self.format}
        return self.norm(layers.SeparableConv2D(8, 3, **options)(x))

    def transposed(self, x):
        x = self.norm(layers.Conv2DTranspose(8, 3, 2, "same", **self.format)(x))
        return self.pick(layers.MaxPooling2D, layers.AveragePooling2D)(2, **self.format)(x)

    def activation(self, x):
        return self.pick(
            layers.LeakyReLU(),
            layers.PReLU(shared_axes=self.pick(None, self.spatial)),
            layers.Activation("gelu"),
            layers.Dropout(0.5, noise_shape=(None, *x.shape[1:])),
            ScaleShift(self.pick(self.axis, (1, 2, 3)), shift=False),
            ops.relu6,
            lambda x: x * layers.ReLU(6.0)(x + 3.0) * (1 / 6),
        )(x)

    def constant(self, x):
        """A zero becomes another constant, which a convolution without padding reads."""
        x = self.pick(
            layers.Activation("sigmoid"),
            ScaleShift(self.axis, shift_first=self.pick(True, False)),
            layers.DepthwiseConv2D(1, **self.format),
            layers.Rescaling(2, 1),
            lambda x: 1 - ops.softplus(x),
        )(x)
        x = layers.UpSampling2D(**self.format)(x)
        return self.conv(x, size=2, strides=2, padding="valid")

    def resized(self, x):
        x = layers.ZeroPadding2D(2, **self.format)(x)
        return layers.Resizing(4, 4, **self.format)(layers.Cropping2D(1, **self.format)(x))

    def residual(self, x):
        branch = self.conv(self.conv(x), x.shape[self.axis])
        merges = layers.Add(), layers.Average(), layers.Maximum(), layers.Subtract()
        return self.pick(*merges, lambda xs: xs[0] + 0.5 * xs[1])([x, branch])

    def fused(self, x):
        activation = self.pick("relu", "hard_silu", layers.LeakyReLU(0.1))
        branch = layers.Conv2D(x.shape[self.axis], 1, **self.format)(self.conv(x))
        return MovingStatsNormalization(self.axis, activation=activation)(branch, residual=x)

    def concatenated(self, x):
        parts = [self.conv(x), x]
        return self.pick(layers.concatenate, ops.concatenate)(parts, axis=self.axis)

    def gated(self, x):
        width = x.shape[self.axis]
        gate = self.pick(
            layers.GlobalAveragePooling2D(**self.format), lambda x: ops.mean(x, self.spatial)
        )(x)
        gate = layers.Dense(width, "sigmoid")(layers.Dense(4, "tanh")(gate))
        shape = (width, 1, 1) if self.axis == 1 else (1, 1, width)
        gate = self.pick(layers.Reshape(shape), lambda x: ops.reshape(x, (-1, *shape)))(gate)
        return layers.Multiply()([x, gate])

    def model_of(self, block, x):
        inputs = keras.Input(x.shape[1:])
        return keras.Model(inputs, block(inputs))

    def nested(self, x):
        return self.model_of(self.pick(self.residual, self.concatenated, self.gated), x)(x)

    def shared(self, x):
        block = self.model_of(lambda x: self.conv(x, x.shape[self.axis]), x)
        return block(block(x))

    def head(self, x):
        pools = layers.Flatten(**self.format), layers.GlobalMaxPooling2D(**self.format)
        x = self.pick(*pools, layers.Reshape((-1,)))(x)
        return layers.Dense(3)(layers.BatchNormalization()(layers.Dense(6)(x)))


BLOCKS = """
    conv grouped depthwise separable transposed activation constant resized residual concatenated
    fused gated nested shared
""".split()  # noqa: SIM905


def random_graph(names, seed, data_format="channels_last"):
    blocks = Blocks(seed, data_format)
    steps = [getattr(blocks, name) for name in ("conv", *names, "head")]
    return chain((4, 4, 4), *steps)
