"""Keeps machine code on disk. A damaged file counts as missing, and a failed write is ignored."""

import contextlib
import hashlib
import os
import uuid
from pathlib import Path

import numba
from numba.misc.appdirs import user_cache_dir

_DIGEST_SIZE = hashlib.sha256().digest_size


def _folders() -> list[Path]:
    """In order of preference."""
    own = Path(__file__).parents[1] / "__pycache__"
    folders = [own, Path(user_cache_dir("keras_norm", appauthor=False))]
    return [Path(numba.config.CACHE_DIR, "keras_norm")] if numba.config.CACHE_DIR else folders


def writable_folder() -> Path | None:
    for folder in _folders():
        with contextlib.suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            if os.access(folder, os.W_OK):
                return folder
    return None


def _digest(name: str, code: bytes) -> bytes:
    return hashlib.sha256(name.encode() + code).digest()


def read(name: str) -> bytes | None:
    for folder in _folders():
        with contextlib.suppress(OSError):
            content = (folder / name).read_bytes()
            code = content[:-_DIGEST_SIZE]
            if content[-_DIGEST_SIZE:] == _digest(name, code):
                return code
    return None


def write(name: str, code: bytes) -> None:
    if folder := writable_folder():
        temporary = folder / f"{uuid.uuid4().hex}.tmp"
        with contextlib.suppress(OSError):
            try:
                temporary.write_bytes(code + _digest(name, code))
                temporary.replace(folder / name)  # No other process sees half a file.
            finally:
                temporary.unlink(missing_ok=True)
