"""Temporary files for the tensors that a later pass needs, within a budget."""

import functools
import pickle
import shutil
import tempfile
import uuid
import weakref
from collections.abc import Hashable
from pathlib import Path
from typing import Any

from keras import tree


class Spool:
    """Nests of arrays by key. Their files go when this object does.

    Attributes:
        used: The bytes that it holds: at most `max_bytes`, and half of the disk's free space.
    """

    def __init__(self, max_bytes: float) -> None:
        self.used, self._max_bytes = 0, max_bytes
        self._files: dict[Hashable, tuple[Path, int]] = {}

    @functools.cached_property
    def _folder(self) -> Path:
        folder = tempfile.mkdtemp(prefix="keras_norm")
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        self._max_bytes = min(self._max_bytes, shutil.disk_usage(folder).free // 2)
        return Path(folder)

    def put(self, key: Hashable, value: Any) -> bool:
        """Store `value` if there is room, and say whether there was."""
        # PyTorch would pickle the whole tensor that a batch is a view of.
        value = tree.map_structure(lambda t: t.clone() if hasattr(t, "detach") else t, value)
        content = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
        try:
            path = self._folder / uuid.uuid4().hex
            if self.used + len(content) > self._max_bytes:
                return False
            path.write_bytes(content)
        except OSError:  # The disk is full or read-only.
            self._max_bytes = 0
            return False
        self._files[key] = path, len(content)
        self.used += len(content)
        return True

    def get(self, key: Hashable) -> Any:
        return pickle.loads(self._files[key][0].read_bytes())

    def discard(self, key: Hashable) -> None:
        if key in self._files:
            path, size = self._files.pop(key)
            path.unlink()
            self.used -= size

    def clear(self) -> None:
        for key in list(self._files):
            self.discard(key)
