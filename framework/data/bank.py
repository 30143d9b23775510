"""Banks: stored teacher logits [examples, classes, teachers], best teacher first, in the dataset's stored order.

A bank is a plain `.npy`. Ours end in a trailer that NumPy ignores: a JSON header, its length and a magic word. Unlike
a second file, it cannot be left behind in a copy.
"""

import contextlib
import hashlib
import io
import json
import mmap
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

import numpy as np

from ..base import migrate
from ..base.cache import cached
from ..base.checksums import NO_IMAGES, pack_checksums, unpack_checksums
from ..base.console import progress
from ..base.errors import InputError
from ..base.files import digest, local_path, read_json, write_json
from ..base.versions import BANK
from ..contracts import Dataset
from ..contracts.datasets import other_labels
from .predictions import STRETCH_ROWS, Predictions

MAGIC = b"STILLHOUSE-BANK\n"
PIECE_BYTES, MAX_TRAILER_BYTES = 32 << 20, 256 << 20
_ENDING = struct.Struct(f"<Q{len(MAGIC)}s")


def npy_header(shape: tuple[int, int, int], dtype: str) -> bytes:
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": np.dtype(dtype).str, "fortran_order": False, "shape": shape})
    return header.getvalue()


def trailer(
    dataset: Dataset, logits_sha256: str, teachers: list[str], trained_on: np.ndarray, label_seeds: list[int]
) -> bytes:
    """`trained_on` has the checksums of the images that any teacher is known to have trained on."""
    seen = pack_checksums(trained_on)
    fields = {"dataset": dataset.train.fingerprint, "logits_sha256": logits_sha256, "teachers": teachers}
    text = json.dumps(BANK.stamp(fields | {"trained_on": seen, "label_seeds": label_seeds})).encode()
    return text + _ENDING.pack(len(text), MAGIC)


def is_our_bank(path: str | Path) -> bool:
    """Whether the file is a whole bank with a trailer."""
    path = local_path(path)
    with contextlib.suppress(InputError):
        return _open(path)[1] is not None
    return False


class Bank:
    """A memory-mapped bank that has proved to belong to `dataset`.

    The `scan` reads every row, once for each file. Without it, the fingerprint covers a sample of rows.
    """

    def __init__(self, path: str | Path, dataset: Dataset, scan: bool = True) -> None:
        path = local_path(path)
        self.path, self._dataset = path, dataset
        self._logits, self._header = _open(path)
        if self._logits.shape[:2] != (len(dataset.train), dataset.classes):
            raise self._refusal(
                f"has the shape {self._logits.shape}, but the dataset has {len(dataset.train)} training examples "
                f"and {dataset.classes} classes"
            )
        if self._header and self._header["dataset"] != dataset.train.fingerprint:
            raise self._refusal("was made for another dataset, or for this one in another order")
        # To the labels that its teachers have learned from.
        self.objections = other_labels((self._header or {}).get("label_seeds", ()), dataset, f"the bank {path}")
        self.count: int = self._logits.shape[2]
        if scan:
            self.fingerprint = self._cached_scan()
        else:
            sample = self.read(np.linspace(0, len(self._logits) - 1, 1024).astype(int))
            self.fingerprint = self._header["logits_sha256"] if self._header else digest(sample)

    @property
    def trained_on(self) -> np.ndarray:
        """The checksums of the images that its teachers are known to have trained on."""
        if not self._header:
            return NO_IMAGES
        try:
            return unpack_checksums(migrate.images_of_bank(self._header, self._dataset.train.checksums))
        except (ValueError, LookupError, TypeError):
            raise self._refusal("has a damaged ending") from None

    def read(self, indices: np.ndarray) -> np.ndarray:
        return np.asarray(self._logits[indices], np.float32)

    def _refusal(self, cause: str) -> InputError:
        return InputError(f"the bank {self.path} {cause}. Make one for this data with python -m tools.make_bank.")

    def _cached_scan(self) -> str:
        def scan(folder: Path) -> None:
            write_json(folder / "scan.json", {"sha256": self._scan()})

        status = self.path.stat()
        file = [str(self.path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns]
        return read_json(cached("scanned-banks", digest(file, self._dataset.train.labels), scan) / "scan.json")[
            "sha256"
        ]

    def _scan(self) -> str:
        hasher, tops = hashlib.sha256(), []
        for start, piece in self._pieces():
            finite = np.isfinite(piece).all((1, 2))
            if not finite.all():
                raise self._refusal(f"has a non-finite value in row {start + finite.argmin()}")
            if piece.min() >= 0 and np.allclose(piece.sum(1, dtype=np.float64), 1, atol=1e-2):
                raise self._refusal("holds probabilities, where logits are needed (their logarithms will do)")
            hasher.update(piece.data)
            tops.append(piece.argmax(1))
        if self._header and self._header["logits_sha256"] != hasher.hexdigest():
            raise self._refusal("fails its checksum")
        rows = self._dataset.train.labelled(np.arange(len(self._logits)))
        labels, classes = self._dataset.train.labels[rows], self._dataset.classes
        teachers = (Predictions(top, labels, classes) for top in np.concatenate(tops)[rows].T)
        can_tell = len(rows) >= min(STRETCH_ROWS, len(self._logits))
        if can_tell and not self._header and (share := max(teachers, key=lambda each: each.accuracy).misplaced(rows)):
            raise self._refusal(f"agrees with the labels on {share}, so those belong to other images or another order")
        return hasher.hexdigest()

    def _pieces(self) -> Iterator[tuple[int, np.ndarray]]:
        logits, _ = _open(self.path, mmap.MADV_SEQUENTIAL)
        rows = max(1, PIECE_BYTES // logits[0].nbytes)
        with progress("checking the bank", len(logits), "examples") as advance:
            for start in range(0, len(logits), rows):
                piece = np.ascontiguousarray(logits[start : start + rows])
                yield start, piece
                advance(len(piece))


def _open(path: Path, access: int = mmap.MADV_RANDOM) -> tuple[np.ndarray, dict[str, Any] | None]:
    """The logits, and our header if there is one. Training reads rows at random, where read-ahead is waste."""
    if not path.is_file():
        raise InputError(f"there is no bank at {path}. Correct the path, or make one with python -m tools.make_bank.")
    try:
        logits = np.lib.format.open_memmap(path, "r")
        if logits.ndim not in (2, 3) or logits.dtype.kind != "f" or logits.size == 0:
            raise ValueError(f"it holds {logits.dtype} of shape {logits.shape}")
        with path.open("rb") as file:
            file.seek(logits.offset + logits.nbytes)
            header = _parse_trailer(file.read(MAX_TRAILER_BYTES))
    except Exception as error:  # NumPy's parser of headers can raise nearly anything.
        raise InputError(
            f"the bank {path} is truncated, or not a .npy of floats [examples, classes, teachers] ({error}). "
            "Replace it with a whole copy."
        ) from None
    if header:
        BANK.version_of(header, path)
    cast(mmap.mmap, logits.base).madvise(access)
    return np.atleast_3d(logits), header


def _parse_trailer(rest: bytes) -> dict[str, Any] | None:
    if not rest:
        return None
    text, ending = rest[: -_ENDING.size], rest[-_ENDING.size :]
    if ending != _ENDING.pack(len(text), MAGIC):
        raise ValueError("its ending is damaged")
    header = json.loads(text)
    if not header.keys() >= {"format_version", "dataset", "logits_sha256"}:
        raise ValueError("its ending is damaged")
    return header
