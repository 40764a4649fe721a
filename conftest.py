import os
from unittest import mock

os.environ.setdefault("KERAS_BACKEND", "jax")
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
os.environ.setdefault("MPLBACKEND", "agg")

import hypothesis
import keras
import numpy as np
import pytest

from keras_norm import arguments
from keras_norm.backends import select
from keras_norm.kernels.cpu import dispatch
from tests.support import entries, forget_choices

hypothesis.settings.register_profile(
    "quick",
    max_examples=15,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("quick")

TRAINING_BACKENDS = ("jax", "tensorflow", "torch")


def pytest_collection_modifyitems(config, items):
    """A test runs on the backends that train, unless its `backends` marker names others."""

    def runs_here(item):
        marker = item.get_closest_marker("backends")
        return keras.backend.backend() in (marker.args if marker else TRAINING_BACKENDS)

    config.hook.pytest_deselected(items=[item for item in items if not runs_here(item)])
    items[:] = filter(runs_here, items)


@pytest.fixture(autouse=True)
def _defaults(doctest_namespace):
    doctest_namespace.update(keras=keras, np=np)
    keras.utils.set_random_seed(0)
    yield
    keras.config.set_dtype_policy("float32")


@pytest.fixture(autouse=True)
def _kernels_from_the_smallest_size(request):
    """Every kernel serves from 32,768 elements, which keeps float64 references quick."""
    thresholds = dict(select.OTHER_THRESHOLDS)
    if "real_thresholds" not in request.keywords:
        thresholds = {key: min(n, select.SMALLEST_FOR_NUMBA) for key, n in thresholds.items()}
    forget_choices()
    with mock.patch.dict(select.OTHER_THRESHOLDS, thresholds):
        yield


@pytest.fixture
def kernel_calls():
    """A function that lists the kernel of each call that this test has made."""
    before = dispatch.served()
    return lambda: list((dispatch.served() - before).elements())


@pytest.fixture(params=["auto", "portable"])
def implementation(request):
    return request.param


@pytest.fixture
def every_name(monkeypatch):
    """Lets `implementation` name any entry of the table, and not only the public ones."""
    monkeypatch.setattr(arguments, "IMPLEMENTATIONS", ("auto", *select.IMPLEMENTATIONS))


@pytest.fixture(params=entries())
def entry(request, every_name):
    """Each entry of the table of implementations that has a place on this backend and device."""
    return request.param


@pytest.fixture
def rng():
    return np.random.default_rng(0)
