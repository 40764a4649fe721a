"""The benchmark's plumbing and checks, on cases too small to mean anything. No time is asserted."""

import json
from collections import Counter

import keras
import numpy as np
import pytest

import keras_norm
from keras_norm.benchmark import __main__ as benchmark
from keras_norm.benchmark import cases, contenders, layers, models, networks, resources, targets
from keras_norm.benchmark.contenders import OURS, STOCK
from tests.support import BACKEND, assert_close, gradients, normal, on_cpu, run_python


def small_network(*_, fused=False):
    x = inputs = keras.Input((8, 8, 16))
    for _ in range(2):
        y = keras.layers.Conv2D(16, 1)(x)
        if fused:
            x = keras_norm.BatchNormalization(activation="relu6")(y, residual=x)
        else:
            x = keras.layers.ReLU(6)(keras.layers.Add()([x, keras.layers.BatchNormalization()(y)]))
    pooled = keras.layers.GlobalAveragePooling2D()(x)
    return keras.Model(inputs, keras.layers.Dense(networks.CLASSES)(pooled))


def results_of(tmp_path, *arguments):
    benchmark.main([*arguments, "--seconds", "0", "--json", str(tmp_path / "results.json")])
    return json.loads((tmp_path / "results.json").read_text())


def test_sites_are_timed_once_and_weighted(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(networks, "build", small_network)
    results = results_of(tmp_path, "--networks", "ResNet50")

    rows = {(row["case"], row["contender"]): row for row in results["suites"]["sites"]}
    assert len(rows) == len(results["suites"]["sites"])
    site = "32x8x8x16 axis -1 + residual, relu6"
    assert {case for case, _ in rows} == {"32x8x8x16 axis -1", site}
    for ours in [OURS, f"{OURS}, XLA"][: 1 + (BACKEND == "tensorflow")]:
        assert rows[site, ours]["path"] == ("CPU kernel" if on_cpu() else "other")
    line = results["targets"][0]
    assert (line["target"], line["ratio"]) == ("ResNet50, all sites", f"{STOCK} / {OURS}")
    assert line["our ms"] == pytest.approx(2 * rows[site, OURS]["ms"])
    assert line["measured"] == pytest.approx(rows[site, STOCK]["ratio"])
    assert "plain, geometric mean" in capsys.readouterr().out


@pytest.mark.backends("torch")
def test_other_layer_suites(monkeypatch, tmp_path, capsys):
    few = [
        cases.Case("maps", (2, 8, 4, 4), 1, cases.CROSS_MAP),
        cases.Case("stack", (8, 3), depth=2, scale=False, extras=(cases.TEXTBOOK, cases.PORTABLE)),
    ]
    monkeypatch.setitem(cases.SUITES, "training", lambda _: few)
    results = results_of(tmp_path, "--suite", "training", "fixed-cost")
    names = {row["contender"] for row in results["suites"]["training"]}
    assert names >= {STOCK, cases.TEXTBOOK, "local_response_norm", layers.FLOOR}
    assert [line["target"] for line in results["targets"]] == ["fixed cost"]
    assert "GFLOP/s" in capsys.readouterr().out


@pytest.mark.backends("torch")
@pytest.mark.parametrize(
    ("name", "expected", "adds"),
    [
        ("ResNet50", {("relu", False): 33, ("relu", True): 16, (None, False): 4}, 4),
        ("MobileNetV2", {("relu6", False): 35, (None, True): 10, (None, False): 7}, 0),
        ("EfficientNetB0", {("silu", False): 33, (None, False): 16}, 0),
    ],
)
def test_the_sites_of_real_networks(name, expected, adds):
    model = networks.build(name, 32)
    assert Counter(site[1:] for site in networks.sites_of(model)) == expected
    whole, bare = (
        Counter(type(layer).__name__ for layer in m.layers)
        for m in (model, networks.without_sites(model))
    )
    assert (bare["Conv2D"], bare["Add"]) == (whole["Conv2D"], adds)
    assert not bare.keys() & {"BatchNormalization", "Activation", "ReLU"}


def test_whole_steps_lie_beside_a_floor_that_trains_as_many_weights(monkeypatch, tmp_path):
    monkeypatch.setattr(networks, "build", small_network)
    results = results_of(tmp_path, "--suite", "models", "--networks", "ResNet50")
    ms = {row["contender"]: row["ms"] for row in results["suites"]["models"]}
    share = (ms[STOCK] - ms[layers.FLOOR]) / (ms[STOCK] - ms[models.BARE])
    assert results["targets"][-1]["measured"] == pytest.approx(share)
    stock = small_network()
    floor = networks.without_sites(stock, floor=True)
    assert [w.shape for w in floor.trainable_weights] == [w.shape for w in stock.trainable_weights]
    x, dy = normal(np.random.default_rng(0), *[(2, 2, 2, 3)] * 2)
    layer = networks.FloorOfNorm()
    layer.build(x.shape)
    assert_close(gradients(layer, [x], dy)[0], x + dy)  # It reads both, as a norm must.


@pytest.mark.backends("torch", "tensorflow")
def test_the_memory_kept_for_backward():
    tensor = resources._BATCH * 8 * 8 * 16 * 4
    # The inputs of two convolutions, which are the residuals, and those of two norms.
    assert resources._bytes_kept(small_network(fused=True)) // tensor == 4
    assert resources._bytes_kept(small_network()) // tensor >= 6


@pytest.mark.backends("torch")
def test_sizes_that_page_faults_decide_cannot_meet_a_goal_alone():
    def site(megabytes, count, ours, stock, faults=0):
        facts = {"bytes": megabytes * 1e6, "elements": megabytes * 250e3, "features": "last"}
        facts.update(sites={"net": count}, norms={})
        shared = {"group": "site", "case": f"{megabytes} MB", "facts": facts, "page faults": faults}
        return [{**shared, "contender": c, "ms": ms} for c, ms in ((OURS, ours), (STOCK, stock))]

    for faulting in site(30, 1, 4, 21), site(8, 1, 4, 21, faults=2000):
        line = next(targets.summary({"sites": site(1, 3, 2, 3) + faulting}, "torch", True))
        assert (line["measured"], line["few faults"], line["many faults"]) == (3, 1.5, 5.25)
        assert (line["met"], line["worst"]) == ("NO", "1.50 at 1 MB")


@pytest.mark.backends("torch")
def test_a_contender_that_computes_something_else_stops_the_run(monkeypatch):
    our_layers = contenders.our_layers
    monkeypatch.setattr(
        contenders, "our_layers", lambda _: our_layers(cases.Case("", (), activation="relu"))
    )
    with pytest.raises(AssertionError, match="disagrees"):
        layers.contest(cases.Case("", (8, 3), backward=False))


@pytest.mark.backends("torch")
def test_it_runs_without_numba():
    program = """
import runpy, sys
sys.modules["numba"] = None
runpy.run_module("keras_norm.benchmark", run_name="__main__")
"""
    printed = run_python("-c", program, "--suite", "fixed-cost", "--seconds", "0")
    assert "Targets" in printed
    assert "CPU kernel" not in printed


@pytest.mark.backends("numpy")
def test_random_shapes_are_large_and_follow_the_seed():
    first, again, other = (
        [c.shape for name in ("training", "cross-map") for c in cases.SUITES[name](rng)]
        for rng in map(np.random.default_rng, (1, 1, 2))
    )
    assert first == again != other
    assert min(np.prod(shape) for shape in first + other) >= 2**20
