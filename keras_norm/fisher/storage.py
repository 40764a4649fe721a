"""Blocks in a NumPy archive, without pickle."""

import dataclasses
import json
import os
import uuid
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from keras_norm import arguments
from keras_norm.fisher.blocks import Block
from keras_norm.fisher.losses import Likelihood

FilePath = str | os.PathLike[str]

_FORMAT, _VERSION = "keras_norm.fisher", 1


def _encode(likelihood: Likelihood) -> dict[str, Any]:
    return {"__likelihood__": dataclasses.asdict(likelihood)}


def _decode(item: dict[str, Any]) -> Any:
    return Likelihood(**item["__likelihood__"]) if "__likelihood__" in item else item


def write(path: FilePath, blocks: Mapping[str, Block], estimate: dict[str, Any] | None) -> None:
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


def read(path: FilePath) -> tuple[dict[str, Block], dict[str, Any] | None]:
    try:
        with open(path, "rb") as file, np.load(file, allow_pickle=False) as archive:
            header = json.loads(archive["header"].item(), object_hook=_decode)
            found = header["format"], header["version"]
            if found != (_FORMAT, _VERSION):
                raise ValueError(f"it holds version {found[1]} of {found[0]!r}")
            blocks = {}
            for index, item in enumerate(header["blocks"]):
                shapes = {name: tuple(shape) for name, shape in item["shapes"].items()}
                values = archive[f"block_{index}"]
                blocks[item["name"]] = Block(values, shapes, item["count"], item["paired"])
            return blocks, header["estimate"]
    except (ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile) as error:
        requirement = f"a file of Fisher blocks in version {_VERSION} of the format ({error})"
        raise arguments.invalid("path", path, requirement) from error


def save_blocks(path: FilePath, blocks: Mapping[str, Block]) -> None:
    """Save blocks by name, such as those of `from_gradients`."""
    if not isinstance(blocks, Mapping) or not all(
        isinstance(name, str) and isinstance(block, Block) for name, block in blocks.items()
    ):
        raise arguments.invalid("blocks", blocks, "a dict from names to blocks")
    write(path, blocks, None)


def load_blocks(path: FilePath) -> dict[str, Block]:
    """The blocks of a file from `save_blocks` or `Fisher.save`. It needs no model."""
    return read(path)[0]
