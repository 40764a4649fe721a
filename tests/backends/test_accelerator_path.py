"""What eager PyTorch dispatches off the CPU, counted on the meta device."""

import keras
import pytest

from keras_norm import CrossMapNormalization, MovingStatsNormalization
from tests.support import BACKEND

pytestmark = pytest.mark.backends("torch")
if BACKEND == "torch":
    import torch
    from torch.utils._python_dispatch import TorchDispatchMode

    class Counter(TorchDispatchMode):
        """Lists the operations other than views, and adds up the bytes that they read and write."""

        def __init__(self):
            super().__init__()
            self.names, self.bytes = [], 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            results = function(*args, **kwargs or {})
            name = function.overloadpacket.__name__
            tensors = [t for t in keras.tree.flatten([args, results]) if torch.is_tensor(t)]
            assert all(t.is_meta and t.dtype != torch.float64 for t in tensors), name
            assert name not in ("_local_scalar_dense", "nonzero", "lift_fresh")
            if not (function.is_view or name == "_unsafe_view"):
                self.names.append(name)
                # These take only a dtype and a device from their argument.
                read = tensors[1:] if name.startswith("new_") else tensors
                self.bytes += sum(t.numel() * t.itemsize for t in read)
            return results


def count(make, axis, training=True, **arguments):
    """The operations of a call, with its backward pass if it trains, and their passes over x."""
    with keras.device("meta"):
        layer, shape = make(), (32, 56, 56, 64) if axis == -1 else (32, 64, 56, 56)
        layer.build(shape)
        x, dy = (torch.empty(shape, dtype=getattr(torch, layer.compute_dtype), device="meta"),) * 2
        x = x.detach().requires_grad_()
        with Counter() as counter, torch.set_grad_enabled(training):
            y = layer(x, training=training, **arguments)
            if training:
                torch.autograd.grad(y, [x, *(v.value for v in layer.trainable_variables)], dy)
    passes = round(counter.bytes / (x.numel() * x.itemsize), 1)
    return len(counter.names), passes


@pytest.mark.parametrize("axis", [-1, 1])
@pytest.mark.parametrize("policy", ["float32", "mixed_bfloat16", "mixed_float16"])
@pytest.mark.parametrize(("training", "limits"), [(True, (35, 10)), (False, (6, 4))])
def test_batch_norm(axis, policy, training, limits):
    operations, passes = count(lambda: MovingStatsNormalization(axis, dtype=policy), axis, training)
    assert 0 < operations <= limits[0]
    assert 2 <= passes <= limits[1]


@pytest.mark.parametrize(("training", "limits"), [(True, (62, 31)), (False, (6, 9))])
def test_masks(training, limits):
    mask = torch.empty((32, 56, 56), dtype=torch.bool, device="meta")
    operations, passes = count(MovingStatsNormalization, -1, training, mask=mask)
    assert 0 < operations <= limits[0]
    assert 2 <= passes <= limits[1]


@pytest.mark.parametrize("axis", [-1, 1])
def test_cross_map(axis):
    operations, passes = count(lambda: CrossMapNormalization(axis=axis), axis)
    assert 0 < operations <= 22
    assert 5 <= passes <= 45


@pytest.mark.parametrize(
    "options",
    [{"activation": "silu"}, {"axis": (1, 3)}, {"virtual_batch_size": 5}, {"scale": False}],
    ids=str,
)
def test_other_options_stay_on_the_device_in_float32(options):
    mask = torch.empty((32, 56, 56), dtype=torch.bool, device="meta")
    for arguments in {}, {"mask": mask}:
        assert count(lambda: MovingStatsNormalization(**options), -1, **arguments)[0] > 0
