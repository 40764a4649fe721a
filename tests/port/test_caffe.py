"""Caffe is too large a dependency for the suite, so these compare with its formulas."""

from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from keras_norm import port
from tests import reference
from tests.support import assert_close

SHAPE = (2, 5, 4, 3)
X = np.random.default_rng(0).normal(1, 2, SHAPE).astype("float32")
BLOBS = [np.ones(5), np.ones(5), np.ones(1)]


def check(layer, expected, axis=-1, **call):
    assert_close(layer(np.moveaxis(X, 1, axis), **call), np.moveaxis(expected, 1, axis))


def normalized(mean, variance, factor):
    statistics = [total * (1 / factor if factor else 0) for total in (mean, variance)]
    return reference.batch_norm(
        X, np.ones(5), np.zeros(5), (0, 2, 3), epsilon=1e-5, statistics=statistics
    )


@pytest.mark.parametrize(("factor", "fraction"), [(0, None), (2.5, 0.9), (999.98, None), (50, 0.9)])
def test_batch_norm_keeps_matching(factor, fraction, rng):
    mean, variance = rng.uniform(0.5, 1.5, (2, 5)) * max(factor, 1) * (factor > 0)
    parameters = {"moving_average_fraction": fraction} if fraction else None
    layer = port.from_caffe("BatchNorm", parameters, [mean, variance, [factor]])
    check(layer, normalized(mean, variance, factor))
    batch, kept = np.moveaxis(X, 1, 0).reshape(5, -1).astype("float64"), fraction or 0.999
    for _ in range(2):
        check(layer, normalized(batch.mean(1), batch.var(1), 1), training=True)
        mean, variance = kept * mean + batch.mean(1), kept * variance + batch.var(1, ddof=1)
        factor = kept * factor + 1
    check(layer, normalized(mean, variance, factor))


def test_global_statistics_are_used_in_training_too():
    layer = port.from_caffe("BatchNorm", {"use_global_stats": True}, BLOBS)
    check(layer, normalized(*BLOBS), training=True)


@pytest.mark.backends("torch")
@given(st.integers(1, 3), st.integers(0, 3), st.sampled_from([1, 2, 3, -1]), st.booleans())
def test_scale_along_any_axes(first, count, axis, with_shape):
    count = min(count, 4 - first)
    gamma, beta = np.random.default_rng(0).normal(size=(2, *SHAPE[first : first + count]))
    shape = np.moveaxis(X, 1, axis).shape if with_shape else None
    parameters = {"axis": first, "num_axes": count, "bias_term": True}
    layer = port.from_caffe("Scale", parameters, [gamma, beta], axis=axis, input_shape=shape)
    trailing = (..., *[None] * (4 - first - count))
    check(layer, X * np.array(gamma)[trailing] + np.array(beta)[trailing], axis)


@pytest.mark.parametrize(
    ("parameters", "shape", "broadcast"),
    [
        ({}, (5,), (5, 1, 1)),
        ({"num_axes": -1}, (5, 4, 3), (5, 4, 3)),
        ({"axis": 0, "num_axes": 0}, (1,), ()),
        ({"axis": -3, "num_axes": 2}, (5, 4), (5, 4, 1)),
    ],
)
def test_scale_without_a_bias(parameters, shape, broadcast, rng):
    gamma = rng.normal(size=shape)
    layer = port.from_caffe("Scale", parameters, [gamma], input_shape=(None, 4, 3, 5))
    check(layer, X * gamma.reshape(broadcast))


@pytest.mark.backends("torch")
@pytest.mark.parametrize("axis", [1, -1])
@pytest.mark.parametrize(
    ("parameters", "formula"),
    [
        ({}, ((2, 2), 0.2, 0.75, 1, [1])),
        ({"local_size": 3, "alpha": 0.9, "beta": 0.5, "k": 2}, ((1, 1), 0.3, 0.5, 2, [1])),
        ({"norm_region": "WITHIN_CHANNEL", "k": 2}, ((2, 2), 0.04, 0.75, 1, [2, 3])),
    ],
)
def test_lrn(parameters, formula, axis):
    layer = port.from_caffe("LRN", parameters, axis=axis)
    check(layer, reference.cross_map_norm(X, *formula), axis)


def test_reads_messages_and_pycaffe_blobs():
    def message(**fields):
        listed = [(SimpleNamespace(name=name), value) for name, value in fields.items()]
        return SimpleNamespace(ListFields=lambda: listed)

    blobs = [
        SimpleNamespace(data=list(b), double_data=[], shape=SimpleNamespace(dim=b.shape))
        for b in BLOBS
    ]
    layer = SimpleNamespace(
        type="BatchNorm", batch_norm_param=message(use_global_stats=False), blobs=blobs
    )
    check(port.from_caffe(layer, {"use_global_stats": None}), normalized(*BLOBS))
    live = [SimpleNamespace(data=np.full(5, 2.0), diff=None, count=5)]
    check(port.from_caffe("Scale", message(axis=1), live), 2 * X)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("Bias",), "layer='Bias'"),
        (("LRN", {"size": 5}), "lrn_param takes only"),
        (("LRN", {"local_size": 4}), "odd"),
        (("LRN", {"norm_region": "both"}), "norm_region='both'"),
        (("BatchNorm", BLOBS), "blobs go in `blobs`"),
        (("BatchNorm", None, BLOBS[:2]), "the one scale factor"),
        (("BatchNorm", {"use_global_stats": False}, BLOBS), "even in inference"),
        ((SimpleNamespace(type="Scale", bottom=["x", "factor"]),), "second bottom"),
        (("Scale", {"filler": {"type": "xavier"}}), "filler.type='xavier'"),
        (("Scale", None, BLOBS[:2]), "bias_term=False"),
        (("Scale", {"num_axes": 2}, BLOBS[:1]), "rank num_axes=2"),
        (("Scale", {"axis": 0}, BLOBS[:1]), "along the batch"),
        (("Scale", {"axis": -1}, BLOBS[:1]), "Pass `input_shape`"),
    ],
)
def test_refusals(arguments, message):
    with pytest.raises(ValueError, match=message):
        port.from_caffe(*arguments)


def legacy(values, *shape):
    """A `BlobProto` with the four old fields in place of `shape`."""
    sizes = dict(zip(("num", "channels", "height", "width"), shape, strict=True))
    data = np.ravel(values).tolist()
    return SimpleNamespace(data=data, double_data=[], shape=SimpleNamespace(dim=[]), **sizes)


@pytest.mark.backends("torch")
@pytest.mark.parametrize("shape", [(1, 1, 1, 5), (1, 5, 1, 1)])
def test_legacy_blobs(shape, rng):
    mean, variance = rng.uniform(1, 2, (2, 5))
    blobs = [legacy(mean, *shape), legacy(variance, *shape), legacy(2, 1, 1, 1, 1)]
    check(port.from_caffe("BatchNorm", None, blobs), normalized(mean, variance, 2))
    expected = X * mean[:, None, None] + variance[:, None, None]
    check(port.from_caffe("Scale", {"bias_term": True}, blobs[:2]), expected)
    gamma = rng.normal(size=SHAPE[1:])
    check(port.from_caffe("Scale", {"num_axes": -1}, [legacy(gamma, 1, *SHAPE[1:])]), X * gamma)


@pytest.mark.backends("torch")
@pytest.mark.parametrize("input_shape", [None, (None, 4, 3, 5)])
def test_a_prototxt_without_blobs_starts_as_caffe_does(input_shape):
    def port_of(kind, parameters=None):
        layer = SimpleNamespace(type=kind, blobs=[], bottom=["x"])
        return port.from_caffe(layer, parameters, input_shape=input_shape)

    norm, batch = port_of("BatchNorm"), np.moveaxis(X, 1, 0).reshape(5, -1).astype("float64")
    assert norm.built == (input_shape is not None)
    check(norm, normalized(np.zeros(5), np.zeros(5), 0))
    check(norm, normalized(batch.mean(1), batch.var(1), 1), training=True)
    check(norm, normalized(batch.mean(1), batch.var(1, ddof=1), 1))
    check(port_of("Scale", {"bias_term": True}), X)
    fillers = {"filler": {"value": 3}, "bias_filler": {"type": "uniform", "min": 2, "max": 2}}
    check(port_of("Scale", {"bias_term": True, "num_axes": 2, **fillers}), 3 * X + 2)


@pytest.mark.backends("torch")
@pytest.mark.parametrize(("rates", "trainable"), [((0, 0), False), ((0,), True), ((1, 0), True)])
def test_a_scale_that_the_solver_never_changes_is_frozen(rates, trainable):
    layer = SimpleNamespace(type="Scale", param=[SimpleNamespace(lr_mult=rate) for rate in rates])
    assert port.from_caffe(layer, {"bias_term": True}, BLOBS[:2]).trainable == trainable
