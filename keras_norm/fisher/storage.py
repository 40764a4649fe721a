"""Blocks in a NumPy archive, without pickle."""

import dataclasses
import json
import math
import os
import uuid
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from keras import tree
from numpy.lib import format as npy

from keras_norm import arguments
from keras_norm.fisher.blocks import MAX_BYTES, Block
from keras_norm.fisher.distributions import BY_KIND
from keras_norm.fisher.losses import Likelihood
from keras_norm.fisher.scores import MODES

FilePath = str | os.PathLike[str]

_FORMAT, _VERSION = "keras_norm.fisher", 1
_ROUNDING, _UNDERFLOW = 1e-3, 1e-30  # What sums in float32 may do to a block.


def _encode(likelihood: Likelihood) -> dict[str, Any]:
    return {"__likelihood__": dataclasses.asdict(likelihood)}


def _decode(item: dict[str, Any]) -> Any:
    if "__likelihood__" not in item:
        return item
    found = Likelihood(**item["__likelihood__"])
    _require(found.kind in BY_KIND, "a likelihood is unknown")
    arguments.flag("from_logits", found.from_logits)
    arguments.fraction("label_smoothing", found.label_smoothing)
    arguments.non_negative("weight", found.weight)
    _require(all(map(arguments.is_integer, (found.axis, found.ignore_class or 0))), "a bad axis")
    return found


def _require(condition: object, problem: str) -> None:
    if not condition:
        raise ValueError(problem)


def _is_count(value: object) -> bool:
    return type(value) is int and 0 <= value < 2**63


def _check_block(name: str, block: Block) -> None:
    """Refuse what cannot be a mean of outer products of gradients."""
    sizes = [math.prod(shape) for shape in block.shapes.values()]
    _require(
        isinstance(name, str)
        and list(block.shapes) in (["gamma"], ["beta"], ["gamma", "beta"])
        and all(_is_count(n) and n for shape in block.shapes.values() for n in shape)
        and _is_count(block.count)
        and (block.paired is False or (block.paired is True and sizes[:1] == sizes[1:])),
        f"the block {name!r} has a bad description",
    )
    values, diagonal = block.values, block.diagonal()
    _require(np.isfinite(values).all(), f"the block {name!r} has values that are not finite")
    _require((diagonal >= 0).all(), f"the block {name!r} has negative values on its diagonal")
    if block.approx == "full":
        roots = np.sqrt(diagonal + _ROUNDING * diagonal.max() + _UNDERFLOW)
        bound = np.outer(roots, roots)
        fits = (np.abs(values - values.T) <= _ROUNDING * bound) & (np.abs(values) <= 1.01 * bound)
        _require(fits.all(), f"the block {name!r} is not symmetric and positive semi-definite")


def _check_estimate(saved: dict[str, Any], blocks: Mapping[str, Block]) -> None:
    settings, position = saved["settings"], saved["progress"]
    likelihoods = [leaf for leaf in tree.flatten(settings["likelihoods"]) if leaf is not None]
    _require(
        set(settings) == {"likelihoods", "mode", "approx", "max_passes"}
        and settings["mode"] in MODES
        and {block.approx for block in blocks.values()} == {settings["approx"]}
        and {type(likelihood) for likelihood in likelihoods} == {Likelihood}
        and set(position) == {"seed", "batch_size", "drawn", "inputs"}
        and all(_is_count(position[name]) for name in ("drawn", "inputs"))
        and arguments.is_integer(position["seed"])
        and position["seed"] >= 0,
        "its settings are not those of an estimate",
    )
    arguments.positive_integer("max_passes", settings["max_passes"])
    if position["batch_size"] is not None:
        arguments.positive_integer("batch_size", position["batch_size"])


def _array(archive: zipfile.ZipFile, name: str, kinds: str) -> np.ndarray:
    """An entry of one of NumPy's dtype `kinds`. NumPy would allocate whatever size it declares."""
    with archive.open(f"{name}.npy") as entry:
        _require(npy.read_magic(entry) == (1, 0), f"the entry {name!r} has an unknown header")
        shape, _, dtype = npy.read_array_header_1_0(entry)
        _require(dtype.kind in kinds, f"the entry {name!r} has the dtype {dtype}")
        size = archive.getinfo(f"{name}.npy").file_size - entry.tell()
        _require(math.prod(shape) * dtype.itemsize == size, f"the entry {name!r} has a false size")
        entry.seek(0)
        return npy.read_array(entry, allow_pickle=False)


def write(path: FilePath, blocks: Mapping[str, Block], estimate: dict[str, Any] | None) -> None:
    for name, block in blocks.items():
        _check_block(name, block)  # Now, while the values can still be found again.
    described = [
        {"name": name, "shapes": block.shapes, "count": block.count, "paired": block.paired}
        for name, block in blocks.items()
    ]
    header = {"format": _FORMAT, "version": _VERSION, "blocks": described, "estimate": estimate}
    arrays: dict[str, Any] = {f"block_{i}": b.values for i, b in enumerate(blocks.values())}
    # A failure must not destroy an earlier file.
    partial = Path(f"{os.fspath(path)}.{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as file:
            np.savez(file, header=json.dumps(header, default=_encode), **arrays)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _read(file: BinaryIO) -> tuple[dict[str, Block], dict[str, Any] | None]:
    with zipfile.ZipFile(file) as archive:
        size = sum(entry.file_size for entry in archive.infolist())
        limit = max(os.fstat(file.fileno()).st_size, MAX_BYTES)  # `write` does not compress.
        _require(size <= limit, f"it declares {size:,} bytes, more than {limit:,}")
        header = json.loads(_array(archive, "header", "U").item(), object_hook=_decode)
        found = header["format"], header["version"]
        _require(found == (_FORMAT, _VERSION), f"it holds version {found[1]} of {found[0]!r}")
        blocks: dict[str, Block] = {}
        for index, item in enumerate(header["blocks"]):
            name, values = item["name"], _array(archive, f"block_{index}", "f")
            _require(name not in blocks, f"two blocks are named {name!r}")
            shapes = {weight: tuple(shape) for weight, shape in item["shapes"].items()}
            _require(all(_is_count(n) for s in shapes.values() for n in s), "a shape is bad")
            blocks[name] = Block(values, shapes, item["count"], item["paired"])
            _check_block(name, blocks[name])
    if header["estimate"] is not None:
        _check_estimate(header["estimate"], blocks)
    return blocks, header["estimate"]


def read(path: FilePath) -> tuple[dict[str, Block], dict[str, Any] | None]:
    """The blocks of a file, and the settings of its estimate if it has them."""
    with open(path, "rb") as file:
        try:
            return _read(file)
        except Exception as error:  # Damage shows as any error of zip, NumPy or JSON parsing.
            requirement = f"a file of Fisher blocks in version {_VERSION} of the format ({error})"
            raise arguments.invalid("path", path, requirement) from error


def save_blocks(path: FilePath, blocks: Mapping[str, Block]) -> None:
    """Save blocks without a model. A failure leaves an earlier file as it was.

    Args:
        path: The file. No suffix is added.
        blocks: Blocks by name, such as those of `from_gradients`.
    """
    if not isinstance(blocks, Mapping) or not all(
        isinstance(name, str) and isinstance(block, Block) for name, block in blocks.items()
    ):
        raise arguments.invalid("blocks", blocks, "a dict from names to blocks")
    write(path, blocks, None)


def load_blocks(path: FilePath) -> dict[str, Block]:
    """Read blocks without a model. A damaged file raises a `ValueError`.

    Args:
        path: A file from `save_blocks` or `Fisher.save`.

    Returns:
        The blocks by name.
    """
    return read(path)[0]
