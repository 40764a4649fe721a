"""Files of an earlier release, and damaged ones.

Release 0.1.1 wrote `version_1.npz` by `fitted(mode="exact", seed=4).save(path)`, and its model to
`version_1.keras`.
"""

import io
import json
import zipfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from keras_norm import fisher
from tests.fisher import truth
from tests.fisher.models import X, classifier, once

pytestmark = once

FIXTURE = Path(__file__).with_name("version_1.npz")


def test_version_1_loads_and_goes_on():
    model = classifier()
    model.load_weights(FIXTURE.with_suffix(".keras"))
    loaded = fisher.load(FIXTURE, model)
    truth.assert_blocks(loaded, X, "categorical")
    truth.assert_blocks(loaded.update(2 * X), np.concatenate([X, 2 * X]), "categorical")


def damaged(path, entries):
    with np.load(FIXTURE) as archive:
        np.savez(path, **{**archive, **entries(archive)})
    return path


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda values: values * np.nan, "not finite"),
        (lambda values: -values, "negative values"),
        (lambda values: values + 0j, "complex128"),
        (lambda values: values.astype(str), "dtype <U"),
        (np.triu, "not symmetric"),
        (lambda values: values + 1e3 * (1 - np.eye(8)), "semi-definite"),
        (lambda values: values[:3, :3], "values.shape"),
        (np.diagonal, "not those of an estimate"),
    ],
)
def test_damaged_values(change, message, tmp_path):
    path = damaged(tmp_path / "f.npz", lambda archive: {"block_0": change(archive["block_0"])})
    with pytest.raises(ValueError, match=f"`path`.*{message}"):
        fisher.load_blocks(path)


@pytest.mark.parametrize(
    ("keys", "value"),
    [
        (("blocks",), None),
        (("blocks", 0, "name"), "affine"),
        (("blocks", 0, "name"), 3),
        (("blocks", 0, "count"), -1),
        (("blocks", 0, "count"), "12"),
        (("blocks", 0, "paired"), "yes"),
        (("blocks", 0, "shapes"), [4, 4]),
        (("blocks", 0, "shapes"), {"gamma": [-2, -2], "beta": [4]}),
        (("blocks", 0, "shapes"), {"kernel": [8]}),
        (("blocks", 0, "shapes"), {"gamma": [10**12]}),
        (("estimate",), {}),
        (("estimate", "settings", "mode"), "other"),
        (("estimate", "settings", "max_passes"), None),
        (("estimate", "settings", "likelihoods"), "mse"),
        (("estimate", "settings", "likelihoods", "__likelihood__", "kind"), "other"),
        (("estimate", "settings", "likelihoods", "__likelihood__", "weight"), float("nan")),
        (("estimate", "progress", "seed"), -1),
        (("estimate", "progress", "batch_size"), 0),
    ],
)
def test_damaged_headers(keys, value, tmp_path):
    def entries(archive):
        place = header = json.loads(archive["header"].item())
        for key in keys[:-1]:
            place = place[key]
        place[keys[-1]] = value
        return {"header": json.dumps(header)}

    with pytest.raises(ValueError, match="`path` must be a file of Fisher blocks"):
        fisher.load(damaged(tmp_path / "f.npz", entries), classifier())


@pytest.mark.parametrize(("declared", "message"), [(0, "false size"), (2**31, "it declares")])
def test_a_huge_declared_size(declared, message, tmp_path):
    entry = io.BytesIO()
    description = {"descr": "<f8", "fortran_order": False, "shape": (10**6, 10**6)}
    np.lib.format.write_array_header_1_0(entry, description)
    with zipfile.ZipFile(FIXTURE) as source, zipfile.ZipFile(tmp_path / "f.npz", "w") as archive:
        archive.writestr("header.npy", source.read("header.npy"))
        archive.writestr("block_0.npy", entry.getvalue())
        archive.getinfo("block_0.npy").file_size += declared
    with pytest.raises(ValueError, match=message):
        fisher.load_blocks(tmp_path / "f.npz")


@settings(max_examples=100)
@given(st.integers(0, FIXTURE.stat().st_size - 1), st.integers(1, 255))
def test_a_changed_byte_is_refused_or_harmless(tmp_path, place, bits):
    content = bytearray(FIXTURE.read_bytes())
    content[place] ^= bits
    (tmp_path / "f.npz").write_bytes(content)
    try:
        blocks = fisher.load_blocks(tmp_path / "f.npz")
    except ValueError as error:
        assert "`path`" in str(error)
    else:
        for name, block in fisher.load_blocks(FIXTURE).items():
            np.testing.assert_array_equal(blocks[name].values, block.values)


def test_a_block_that_could_not_be_read_is_not_written(tmp_path):
    block = fisher.Block(np.array([-1.0]), {"gamma": (1,)}, 1)
    with pytest.raises(ValueError, match="negative"):
        fisher.save_blocks(tmp_path / "f.npz", {"a": block})
    assert not list(tmp_path.iterdir())
