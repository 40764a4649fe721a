"""Blocks on their own, and from raw gradients."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from keras import ops

from keras_norm import fisher
from tests.fisher.models import once
from tests.reference import directional_derivative
from tests.support import assert_close

_SHAPES = st.sampled_from([(), (3,), (2, 1), (2, 3), (1, 1, 3), (1, 2, 1)])


@once
@given(_SHAPES, _SHAPES, st.booleans(), st.integers(1, 2))
def test_raw_blocks_equal_finite_differences(scale_shape, shift_shape, shift_first, calls):
    rng = np.random.default_rng(0)
    x, dy = rng.normal(size=(2, calls, 5, 2, 3))
    scale, shift = rng.normal(size=scale_shape), rng.normal(size=shift_shape)
    weights = np.concatenate([scale.ravel(), shift.ravel()])

    def losses(weights):
        g, b = (
            weights[: scale.size].reshape(scale_shape),
            weights[scale.size :].reshape(shift_shape),
        )
        return ((g * (x + b) if shift_first else g * x + b) * dy).sum((0, 2, 3))

    rows = np.stack([directional_derivative(losses, weights, d) for d in np.eye(len(weights))], 1)
    expected = np.mean([np.outer(row, row) for row in rows], 0)
    options = {"shift_first": shift_first, "scale": scale, "shift": shift}
    for approx, wanted in (("full", expected), ("diagonal", np.diag(expected.diagonal()))):
        block = fisher.from_gradients(
            [*x], [*dy], scale_shape, shift_shape, approx=approx, **options
        )
        assert_close(block.to_dense(), wanted, 1e-8)


def test_raw_blocks_from_tensors_with_one_weight(tmp_path):
    x, dy = ops.array([[1.0, 2.0], [3.0, 4.0]]), ops.array([[1.0, 1.0], [0.0, 2.0]])
    blocks = {
        "scale": fisher.from_gradients(x, dy, 2),
        "shift": fisher.from_gradients(x, dy, shift_shape=()),
    }
    fisher.save_blocks(tmp_path / "raw.npz", blocks)
    loaded = fisher.load_blocks(tmp_path / "raw.npz")
    assert (loaded["scale"].values.tolist(), loaded["scale"].shapes) == ([0.5, 34], {"gamma": (2,)})
    assert (loaded["shift"].values.tolist(), loaded["shift"].shapes) == ([4], {"beta": ()})


@once
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scale_shape": (1, 1, 2, 3)}, "`scale_shape`.*no higher rank"),
        ({"shift_shape": (4, 2, 3)}, "`shift_shape`.*batch axis"),
        ({"scale_shape": (2,)}, "`scale_shape`.*broadcasts"),
        ({"scale_shape": (None, 3)}, "`scale_shape`.*known sizes"),
        ({"scale_shape": None}, "neither"),
        ({"output_gradients": np.ones((4, 3))}, "`output_gradients`"),
        ({"inputs": np.full((4, 2, 3), np.nan)}, "NaN"),
        ({"inputs": np.ones((0, 3)), "output_gradients": np.ones((0, 3))}, "batch size"),
        ({"shift_first": True, "shift_shape": (3,)}, "`scale`.*`shift_first`"),
        ({"approx": "full", "max_bytes": 8}, '"diagonal"'),
    ],
)
def test_raw_refusals(options, message):
    x = np.ones((4, 2, 3))
    with pytest.raises(ValueError, match=message):
        fisher.from_gradients(
            **{"inputs": x, "output_gradients": x, "scale_shape": (3,), **options}
        )


@once
@pytest.mark.parametrize("approx", ["diagonal", "full"])
def test_powers(approx, rng):
    x, dy = rng.normal(size=(2, 3, 4))
    dy[:, 0] = 0
    block, vector = fisher.from_gradients(x, dy, 4, 4, approx=approx), rng.normal(size=8)
    damped = block.to_dense() + 0.1 * np.eye(8)
    assert_close(block.power(1, 0.1).to_dense(), damped, 1e-12)
    assert_close(block.power(-1, 0.1) @ vector, np.linalg.solve(damped, vector), 1e-12)
    root = block.power(0.5).to_dense()
    assert_close(root @ root, block.to_dense(), 1e-12)
    for damping in (0, -1):
        with pytest.raises(ValueError, match="`damping`"):
            block.power(-1, damping)
    with pytest.raises(ValueError, match=r"`vector\.shape`"):
        block @ vector[:1]


@once
def test_merging_raw_blocks(rng):
    x, dy = rng.normal(size=(2, 7, 3))
    first, second, whole = (
        fisher.from_gradients(x[rows], dy[rows], 3, 3, approx="full") for rows in np.s_[:2, 2:, :]
    )
    assert_close(first.merge(second).values, whole.values, 1e-12)
    with pytest.raises(ValueError, match="`other` must be a full block"):
        first.merge(fisher.from_gradients(x, dy, 3, 3))
