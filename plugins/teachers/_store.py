"""A network's outputs in the cache, kept by image, so that a changed dataset costs only its new images."""

import contextlib
import functools
import os
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import tensorflow as tf

from framework import InputError, Split, digest, log
from framework.internal import CacheEntry, prefetched

EXAMPLES_AT_ONCE, CHECKED_EXAMPLES = 16, 32
SECONDS_BETWEEN_SAVES, MAX_PENDING_BYTES = 10, 256 << 20

# From EXAMPLES_AT_ONCE rows of the training split to what the network sees of them.
Views = Callable[[np.ndarray], tf.Tensor]


def signatures_of(views: tf.Tensor) -> np.ndarray:
    """A few random projections of each example's views."""
    flat = np.reshape(views, (EXAMPLES_AT_ONCE, -1)).astype(np.float32, copy=False)
    if not np.isfinite(signatures := flat @ _directions(flat.shape[1])).all():
        raise InputError("the augmentation makes views that are not finite. Check its code and its options.")
    return signatures


def are_same(first: np.ndarray, second: np.ndarray) -> bool:
    """Of signatures, on the scale of the pixels. Another processor rounds a resized image otherwise."""
    return np.allclose(first, second, rtol=0, atol=0.02)


class OutputStore:
    """A row of `width` values for each image of `split`. It grows by pieces, each of which is an entry of the cache.

    Views may follow from more than their config, so a piece is used only if a sample of its views is as today's.
    """

    def __init__(self, entry: CacheEntry, split: Split, views: Views, width: int, dtype: str = "float32") -> None:
        self._entry, self._checksums, self._views, self._dtype = entry, split.checksums, views, np.dtype(dtype)
        self._width, self.row_bytes = width, width * self._dtype.itemsize
        self._files: list[Path] = []
        self._looked_at: set[Path] = set()
        self._by_checksum = np.argsort(self._checksums)
        # For each of the split's images, the number of the file that has its row, or -1, and its place there.
        self._file_of, self._place_of = np.full(len(split), -1, np.int32), np.zeros(len(split), np.int32)

    def missing(self, rows: np.ndarray) -> np.ndarray:
        """Those of the `rows` whose outputs are not stored, with one of each image."""
        for piece in self._entry.parts():
            if piece.folder not in self._looked_at and piece.is_whole():
                self._add(piece.folder, checks_views=True)
        rows = rows[self._file_of[rows] < 0]
        return np.sort(rows[np.unique(self._checksums[rows], return_index=True)[1]])

    def fill(self, rows: np.ndarray, network: Callable[[tf.Tensor], tf.Tensor], advance: Callable[[int], None]) -> None:
        """Call it under a lock. A stop loses nothing, and a kill a few seconds' work."""
        for piece in self._entry.parts():
            if piece.folder not in self._looked_at and not piece.is_whole():
                log.warning("The stored outputs in %s are damaged, so they are made again.", piece.folder)
                piece.remove()
        pending, saved_at = list[tuple[np.ndarray, ...]](), time.monotonic()

        def outputs_of(start: int) -> tuple[np.ndarray, ...]:
            batch = rows[start : start + EXAMPLES_AT_ONCE]
            views = self._views(np.resize(batch, EXAMPLES_AT_ONCE))  # One shape means one compilation.
            signatures, outputs = signatures_of(views), network(views).numpy().reshape(EXAMPLES_AT_ONCE, -1)
            if not np.all(np.abs(outputs) <= np.finfo(self._dtype).max):
                raise InputError(f"the teacher's outputs are not finite in {self._dtype}. Check it and teacher.dtype.")
            return batch, outputs[: len(batch)].astype(self._dtype), signatures[: len(batch)]

        def save() -> None:
            done = pending.copy()
            pending.clear()
            if done:
                self._save(*map(np.concatenate, zip(*done, strict=True)))

        with contextlib.ExitStack() as finish:
            finish.callback(save)
            batches = prefetched(outputs_of, range(0, len(rows), EXAMPLES_AT_ONCE), threads=2)
            for batch in finish.enter_context(contextlib.closing(batches)):
                pending.append(batch)
                is_large = len(pending) * EXAMPLES_AT_ONCE * self.row_bytes > MAX_PENDING_BYTES
                if is_large or time.monotonic() - saved_at > SECONDS_BETWEEN_SAVES:
                    save()
                    saved_at = time.monotonic()
                advance(len(batch[0]))

    def get(self, rows: np.ndarray) -> np.ndarray:
        """No file stays open, since a long run may have thousands."""
        values = np.empty((len(rows), self._width), np.float32)
        files, offsets = self._file_of[rows], self._place_of[rows].astype(np.int64) * self.row_bytes
        for number in np.unique(files):
            wanted = np.flatnonzero(files == number)
            try:
                with self._files[number].open("rb", buffering=0) as file:
                    data = b"".join(os.pread(file.fileno(), self.row_bytes, at) for at in offsets[wanted].tolist())
                values[wanted] = np.frombuffer(data, self._dtype).reshape(len(wanted), self._width)
            except (OSError, ValueError) as error:
                raise InputError(f"cannot read {self._files[number]} ({error}). Resume to make it again.") from None
        return values

    def _save(self, rows: np.ndarray, values: np.ndarray, signatures: np.ndarray) -> None:
        def write(folder: Path) -> None:
            (folder / "values").write_bytes(values.tobytes())
            np.savez(folder / "images.npz", checksums=self._checksums[rows], signatures=signatures)

        self._add(self._entry.within(digest(self._checksums[rows], signatures)[:16]).get(write), checks_views=False)

    def _add(self, folder: Path, checks_views: bool) -> None:
        self._looked_at.add(folder)
        with np.load(folder / "images.npz") as images:
            checksums, signatures = images["checksums"], images["signatures"]
        # A split may have an image several times.
        first, last = (
            np.searchsorted(self._checksums, checksums, side, self._by_checksum) for side in ("left", "right")
        )
        places = np.repeat(np.arange(len(checksums)), last - first)
        rows = self._by_checksum[first[places] + np.arange(len(places)) - np.searchsorted(places, places)]
        is_new = self._file_of[rows] < 0
        rows, places = rows[is_new], places[is_new]
        if checks_views and len(rows):
            for sample in np.linspace(0, len(rows) - 1, CHECKED_EXAMPLES).astype(int).reshape(-1, EXAMPLES_AT_ONCE):
                if not are_same(signatures_of(self._views(rows[sample])), signatures[places[sample]]):
                    return
        self._file_of[rows], self._place_of[rows] = len(self._files), places
        self._files.append(folder / "values")


@functools.lru_cache(maxsize=2)
def _directions(size: int) -> np.ndarray:
    return np.random.RandomState(0).normal(0, size**-0.5, (size, 4)).astype(np.float32)
