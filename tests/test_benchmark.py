"""The benchmark's plumbing and checks, on cases too small to mean anything. No time is asserted."""

import json

import numpy as np
import pytest

from keras_norm.benchmark import __main__ as benchmark
from keras_norm.benchmark import cases, chart, contenders, layers
from tests.support import on_cpu


def test_tables_json_and_chart(monkeypatch, tmp_path, capsys):
    few = [
        cases.Case("norm", (4, 32, 32, 16), relu=True),
        cases.Case("maps", (2, 8, 4, 4), 1, cases.CROSS_MAP),
        cases.Case("stack", (8, 3), depth=2, scale=False, backward=False, all_forms=True),
    ]
    monkeypatch.setitem(cases.SUITES, "training", lambda _: few)
    results = tmp_path / "results.json"

    benchmark.main(["--suite", "training", "--seconds", "0", "--json", str(results)])
    chart.main([str(results), "--output", str(tmp_path / "chart.png")])

    rows = json.loads(results.read_text())["suites"]["training"]
    ours = [row for row in rows if row["contender"] == contenders.OURS]
    assert [(row["path"], row["ratio"]) for row in ours] == [
        ("kernel" if on_cpu() else "framework", 1),
        ("framework", 1),
        ("framework", 1),
    ]
    assert {row["contender"] for row in rows} >= {"stock Keras", "textbook form", "memory floor"}
    assert "GFLOP/s" in capsys.readouterr().out
    assert (tmp_path / "chart.png").exists()


def test_a_contender_that_computes_something_else_stops_the_run(monkeypatch):
    our_layers = contenders.our_layers
    monkeypatch.setattr(
        contenders, "our_layers", lambda _: our_layers(cases.Case("", (), relu=True))
    )
    with pytest.raises(AssertionError, match="disagrees"):
        layers.contest(cases.Case("", (8, 3), backward=False))


@pytest.mark.backends("numpy")
def test_random_shapes_are_large_and_follow_the_seed():
    first, again, other = (
        [c.shape for c in cases.SUITES["training"](np.random.default_rng(s))] for s in (1, 1, 2)
    )
    assert first == again != other
    assert min(np.prod(shape) for shape in first + other) >= 2**20
