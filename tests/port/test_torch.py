from pathlib import Path

import keras
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import parametrize, prune

from keras_norm import MovingStatsNormalization, port
from tests.support import BACKEND, array, assert_close, gradients

EAGER = pytest.mark.backends("tensorflow", "torch")  # JAX would compile each shape.


def trained(module):
    """`module`, with values that show any mix-up of its weights."""
    torch.manual_seed(0)
    for tensor in module.state_dict().values():
        tensor.uniform_(0.5, 1.5) if tensor.is_floating_point() else tensor.fill_(2)
    return module


def compare(module, layer, shape, rng, training, axis=-1, tolerance=2e-5):
    x = rng.normal(1, 2, shape).astype("float32")
    expected = module.train(training)(torch.tensor(x)).detach().numpy()
    actual = layer(np.moveaxis(x, 1, axis), training=training)
    assert_close(actual, np.moveaxis(expected, 1, axis), tolerance)


def reloaded(layer, shape, tmp_path):
    inputs = keras.Input(shape)
    keras.Model(inputs, layer(inputs)).save(tmp_path / "model.keras")
    return keras.saving.load_model(tmp_path / "model.keras")


def untracked_later():
    module = nn.BatchNorm1d(3)
    module.track_running_stats = False
    return module


@pytest.mark.parametrize(
    ("make", "shape", "axis"),
    [
        (lambda: nn.BatchNorm1d(3, eps=0.1, momentum=0.3), (4, 3), -1),
        (lambda: nn.BatchNorm1d(3, bias=False), (4, 3, 2), 1),
        (lambda: nn.BatchNorm2d(3, affine=False), (2, 3, 2, 2), 3),
        pytest.param(lambda: nn.BatchNorm3d(3), (2, 3, 1, 2, 2), -1, marks=EAGER),
        (lambda: nn.SyncBatchNorm(3), (4, 3), -1),
        (lambda: nn.BatchNorm1d(3, momentum=None), (4, 3), -1),
        (lambda: nn.BatchNorm1d(3, track_running_stats=False), (4, 3, 2), 1),
        (lambda: nn.BatchNorm1d(3, track_running_stats=False, affine=False), (4, 3), -1),
        (untracked_later, (4, 3), -1),
    ],
)
def test_batch_norm_keeps_matching(make, shape, axis, rng):
    module = trained(make())
    layer = port.from_torch(module, axis=axis)
    for training in (False, True, True, False):
        compare(module, layer, shape, rng, training, axis)


@pytest.mark.parametrize("momentum", [0.1, None])
def test_fresh_statistics_are_not_warmed_up(momentum, rng):
    module = nn.BatchNorm1d(3, momentum=momentum)
    layer = port.from_torch(module)
    for training in (True, True, False):
        compare(module, layer, (4, 3), rng, training)


@pytest.mark.parametrize(
    ("options", "frozen"),
    [
        ({"momentum": None}, ["weight"]),
        ({}, ["weight", "bias"]),
        pytest.param({"track_running_stats": False}, ["bias"], marks=EAGER),
    ],
)
def test_a_saved_model_trains_as_the_module_does(options, frozen, rng, tmp_path):
    module = trained(nn.BatchNorm1d(3, **options))
    for name in frozen:
        getattr(module, name).requires_grad_(False)
    model = reloaded(port.from_torch(module), (2, 3), tmp_path)
    assert len(model.trainable_weights) == 2 - len(frozen)
    optimizer = torch.optim.SGD(module.parameters(), lr=0.5)
    model.compile(keras.optimizers.SGD(0.5), "mse")
    for x, y in rng.normal(size=(3, 2, 4, 3, 2)).astype("float32"):
        optimizer.zero_grad()
        outputs = module(torch.tensor(x, requires_grad=True))
        nn.functional.mse_loss(outputs, torch.tensor(y)).backward()
        optimizer.step()
        if model.trainable_weights:
            model.train_on_batch(x.swapaxes(1, 2), y.swapaxes(1, 2))
        else:
            model(x.swapaxes(1, 2), training=True)
    compare(module, model, (4, 3, 2), rng, training=False)


def test_a_known_rank_gives_a_built_layer_with_its_own_copy():
    flat, images = trained(nn.BatchNorm1d(3)), trained(nn.BatchNorm2d(3))
    layers = port.from_torch(flat, input_shape=(None, 3)), port.from_torch(images)
    for module, layer in zip((flat, images), layers, strict=True):
        expected = [tensor.numpy().copy() for tensor in module.state_dict().values()][:4]
        module.reset_parameters()
        assert type(layer) is MovingStatsNormalization
        np.testing.assert_array_equal(layer.get_weights(), expected)


def test_an_unbuilt_layer_keeps_its_weights_in_its_configuration(rng):
    module = trained(nn.BatchNorm1d(3))
    config = keras.saving.serialize_keras_object(port.from_torch(module))
    for shape in [(4, 3), (4, 3, 2)]:
        compare(module, keras.saving.deserialize_keras_object(config), shape, rng, False)


def test_later_values_survive_reloading(tmp_path):
    layer = port.from_torch(trained(nn.BatchNorm1d(3)))
    layer.build((None, 3))
    layer.moving_mean.assign([7, 8, 9])
    assert_close(reloaded(layer, (3,), tmp_path).layers[1].moving_mean, [7, 8, 9])


def test_the_wrong_layout_is_an_error_even_for_one_channel():
    with pytest.raises(ValueError, match="`axis=1` for channels first"):
        port.from_torch(nn.BatchNorm1d(1))(np.ones((4, 1, 5), "float32"))


def test_options_reach_the_layer(rng):
    module = trained(nn.BatchNorm1d(3))
    layer = port.from_torch(module, name="mine", activation="relu")
    assert layer.name == "mine"
    compare(nn.Sequential(module, nn.ReLU()), layer, (4, 3), rng, True)
    assert port.from_torch(nn.SyncBatchNorm(3)).synchronized


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision_is_kept(dtype):
    module = trained(nn.BatchNorm2d(3)).to(getattr(torch, dtype))
    layer = port.from_torch(module)
    assert layer.dtype_policy.name == dtype
    np.testing.assert_array_equal(array(layer.gamma), module.weight.detach().double().numpy())


def test_float64_is_never_cut_unasked(rng):
    module = trained(nn.BatchNorm1d(3).double()).eval()
    assert port.from_torch(module, dtype="float32").dtype == "float32"
    if BACKEND == "tensorflow":
        x = rng.normal(size=(4, 3))
        assert_close(port.from_torch(module)(x), module(torch.tensor(x)).detach().numpy(), 1e-14)
    else:
        with pytest.raises(ValueError, match="KERAS_X64_MODE"):
            port.from_torch(module)


def test_a_lazy_module_is_ported_once_it_has_run(rng):
    module = nn.LazyBatchNorm1d()
    with pytest.raises(ValueError, match="Call it once"):
        port.from_torch(module)
    module(torch.randn(4, 3))
    compare(module, port.from_torch(module), (4, 3), rng, False)


@pytest.mark.backends("torch")
@given(st.integers(1, 8), st.sampled_from([1, -1]), st.floats(0.1, 2), st.floats(0.5, 2))
def test_local_response_norm(size, axis, alpha, k):
    module, rng = nn.LocalResponseNorm(size, alpha, 0.6, k), np.random.default_rng(size)
    compare(module, port.from_torch(module, axis=axis), (2, 6, 3), rng, False, axis)


def test_gradient_of_an_even_window(rng):
    module = nn.LocalResponseNorm(4, alpha=1.0)
    x, dy = rng.normal(size=(2, 2, 6, 3)).astype("float32")
    source = torch.tensor(x, requires_grad=True)
    module(source).backward(torch.tensor(dy))
    layer = port.from_torch(module, axis=1)
    assert_close(gradients(layer, [keras.ops.array(x)], dy)[0], source.grad.numpy())


class Renamed(nn.BatchNorm1d):
    pass


class WithActivation(nn.BatchNorm2d):
    def forward(self, x):
        return super().forward(x).relu()


class AlwaysFrozen(nn.BatchNorm2d):
    def train(self, mode=True):
        return super().train(False)


class BatchNormAct2d(nn.BatchNorm2d):
    """Has the name and the attributes of timm's class."""

    def __init__(self, act, drop=None, gain=1):
        super().__init__(3)
        self.act, self.drop, self.gain = act, drop or nn.Identity(), gain

    def forward(self, x):
        return self.act(self.drop(super().forward(x))) * self.gain


class FrozenBatchNorm2d(nn.Module):
    """Has the name and the attributes of torchvision's class."""

    eps = 0.1

    def __init__(self):
        super().__init__()
        for name in ("weight", "bias", "running_mean", "running_var"):
            self.register_buffer(name, torch.ones(3))

    def forward(self, x):
        standard = (x.movedim(1, -1) - self.running_mean) / (self.running_var + self.eps).sqrt()
        return (standard * self.weight + self.bias).movedim(-1, 1)


@pytest.mark.backends("torch")
@pytest.mark.parametrize(
    "module",
    [
        *map(BatchNormAct2d, [nn.Identity(), nn.ReLU(inplace=True), nn.ReLU6(), nn.SiLU()]),
        *map(BatchNormAct2d, [nn.Hardswish(), nn.LeakyReLU(0.2), nn.GELU(), nn.Mish()]),
        FrozenBatchNorm2d(),
        nn.InstanceNorm1d(3, momentum=0.3, affine=True, track_running_stats=True),
        nn.InstanceNorm2d(3, track_running_stats=True),
        nn.InstanceNorm3d(3, momentum=None, track_running_stats=True),
    ],
    ids=lambda module: type(getattr(module, "act", module)).__name__,
)
def test_other_norms_keep_matching(module, rng, tmp_path):
    spatial = (2,) * int(type(module).__name__[-2])
    before = [tensor.clone() for tensor in trained(module).state_dict().values()]
    model = reloaded(port.from_torch(module), (*spatial, 3), tmp_path)
    assert all(map(torch.equal, before, module.state_dict().values()))
    assert len(model.trainable_weights) == len(list(module.parameters()))
    for training in (False, True, True, False):
        compare(module, model, (4, 3, *spatial), rng, training)


def test_a_subclass_that_changes_nothing_is_ported(rng):
    module = trained(Renamed(3))
    compare(module, port.from_torch(module), (4, 3), rng, False)


@pytest.mark.parametrize(
    ("module", "options", "message"),
    [
        (WithActivation(3), {}, "WithActivation has its own `forward`"),
        (AlwaysFrozen(3), {}, "its own `train`"),
        (prune.identity(nn.BatchNorm2d(3), "weight"), {}, "forward hooks"),
        (parametrize.register_parametrization(nn.BatchNorm2d(3), "bias", nn.Tanh()), {}, "param"),
        (nn.BatchNorm2d(3, device="meta"), {}, "meta device"),
        (nn.SyncBatchNorm(3, process_group=object()), {}, "process_group"),
        (nn.InstanceNorm2d(3), {}, "GroupNormalization"),
        (nn.GroupNorm(1, 3), {}, "an instance of GroupNorm"),
        (BatchNormAct2d(nn.ReLU(), nn.Dropout()), {}, "If it has dropout"),
        (BatchNormAct2d(nn.ReLU(), gain=2), {}, "does more than normalize"),
        (BatchNormAct2d(nn.ELU(0.5)), {}, "ELU.*has no equivalent"),
        (BatchNormAct2d(nn.PReLU()), {}, "PReLU.*has no equivalent"),
        (nn.BatchNorm2d(3), {"axis": -4}, "never the batch"),
        (nn.BatchNorm2d(3), {"axis": 4}, "axis=4"),
        (nn.BatchNorm2d(3), {"axis": (1, 2)}, "one integer"),
        (nn.BatchNorm2d(3), {"scale": False}, "has a gamma"),
        (nn.BatchNorm1d(3), {"input_shape": 3}, "a shape, such as"),
        (nn.BatchNorm1d(3), {"input_shape": (None, 2, 2, 3)}, "rank 2 or 3"),
        (nn.BatchNorm1d(3), {"input_shape": (None, 3, 5)}, "channels first"),
    ],
)
def test_refusals(module, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        port.from_torch(module, **options)


@pytest.mark.backends("torch")
def test_freezing_does_not_change_the_order_of_the_weights(tmp_path):
    def model_of(**options):
        layer = port.BatchStatisticsNormalization(**options)
        return keras.Sequential([keras.Input((1,)), layer]), layer

    (source, _), (model, layer) = model_of(), model_of(frozen_weights=["gamma"])
    source.set_weights([np.array([5.0]), np.array([-1.0])])
    source.save_weights(tmp_path / "plain.weights.h5")
    model.load_weights(tmp_path / "plain.weights.h5")
    model.trainable = True
    # Release 0.1.1 saved this model as `frozen_gamma.keras`, with beta first.
    old = keras.saving.load_model(Path(__file__).with_name("frozen_gamma.keras")).layers[0]
    for each in (layer, old, reloaded(old, (1,), tmp_path).layers[1]):
        assert (array(each.gamma).item(), array(each.beta).item()) == (5, -1)
        assert [weight.name for weight in each.trainable_weights] == ["beta"]
