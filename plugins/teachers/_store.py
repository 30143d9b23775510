"""Teachers' outputs on the disk, for one epoch's views of the training images."""

import os
import uuid
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from framework import atomic


def are_same(first: np.ndarray, second: np.ndarray) -> bool:
    """Of views' signatures, on the scale of the pixels. Another processor rounds a resized image otherwise."""
    return np.allclose(first, second, rtol=0, atol=0.02)


class Shelf:
    """A file with a row for each training example. Another says which rows are filled, and is written after them."""

    def __init__(self, folder: Path, examples: int, width: int, dtype: str) -> None:
        self.folder, self._values, self._marks = folder, folder / "values", folder / "filled"
        self._shape, self._dtype = (examples, width), np.dtype(dtype)
        self.row_bytes = width * self._dtype.itemsize
        self.filled = np.zeros(examples, bool)
        sizes = [path.stat().st_size if path.is_file() else 0 for path in (self._values, self._marks)]
        if sizes == [examples * self.row_bytes, examples]:
            self.filled = np.fromfile(self._marks, bool)

    @classmethod
    def find(cls, parent: Path, signatures: np.ndarray, *layout: Any) -> "Shelf | None":
        """The one whose sample of views has these `signatures`, since views may follow from more than their config."""
        for file in sorted(parent.glob("*/signatures")):
            stored = np.frombuffer(file.read_bytes(), np.uint8)
            if len(stored) == signatures.nbytes and are_same(stored.view(signatures.dtype), signatures.ravel()):
                return cls(file.parent, *layout)
        return None

    @classmethod
    def begin(cls, parent: Path, signatures: np.ndarray, *layout: Any) -> "Shelf":
        folder = parent / uuid.uuid4().hex[:8]
        with atomic(folder / "signatures") as partial:
            signatures.tofile(partial)
        return cls(folder, *layout)

    def put(self, rows: np.ndarray, values: np.ndarray) -> None:
        if not self.filled.any():
            self._marks.unlink(missing_ok=True)
        self._values.touch()
        with self._values.open("r+b") as file:  # Through a memory map, a full disk would kill the process.
            file.truncate(len(self.filled) * self.row_bytes)
            for row, own in zip(rows.tolist(), values.astype(self._dtype), strict=True):
                file.seek(row * self.row_bytes)
                file.write(own.tobytes())
            file.flush()
            os.fsync(file.fileno())
        self.filled[rows] = True
        with atomic(self._marks) as partial:
            self.filled.tofile(partial)

    def get(self, rows: np.ndarray) -> np.ndarray:
        return np.asarray(self._mapped[rows], np.float32)

    @cached_property
    def _mapped(self) -> np.ndarray:
        return np.memmap(self._values, self._dtype, "r", shape=self._shape)
