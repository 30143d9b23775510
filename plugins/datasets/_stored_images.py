"""Encoded images that stay on the disk, read by an index of where each one's bytes are."""

import os
import zlib
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np

from framework import InputError, Split, cached, digest, file_digest, image_problem, log

IMAGENET_MEAN, IMAGENET_DEVIATION = (123.7, 116.3, 103.5), (58.4, 57.1, 57.4)

# `record` is the image's place within a shard, or -1 where the file is the image.
ENTRY = np.dtype(
    [
        ("file", "<u4"),
        ("record", "<i4"),
        ("offset", "<u8"),
        ("length", "<u4"),
        ("crc", "<u4"),
        ("label", "<i8"),
        ("bad", "?"),
    ]
)
INDEX_VERSION = 1


class StoredImages(Split):
    encoded = True

    def __init__(self, files: Sequence[str], entries: np.ndarray, first_label: int = 0) -> None:
        self._files, self._entries = files, entries
        self.labels = entries["label"] - first_label

    @cached_property
    def fingerprint(self) -> str:
        """The same for the same images in the same order, however they are packed."""
        return digest(self._entries["length"], self._entries["crc"], self.labels)

    def read(self, indices: np.ndarray) -> np.ndarray:
        return np.array([self._read(index) for index in indices.tolist()], object)

    def describe(self, index: int) -> str:
        entry = self._entries[index]
        return describe_place(self._files[entry["file"]], entry["record"])

    def _read(self, index: int) -> bytes:
        file, _, offset, length, crc, *_ = self._entries[index].item()
        try:
            descriptor = os.open(self._files[file], os.O_RDONLY)
            try:
                image = os.pread(descriptor, length, offset)
            finally:
                os.close(descriptor)
        except OSError as error:
            raise InputError(f"cannot read {self.describe(index)}: {error.strerror}. Restore it and resume.") from None
        if zlib.crc32(image) != crc:
            raise InputError(
                f"{self.describe(index)} fails its checksum: it changed on the disk. Restore it and resume."
            )
        return image


def describe_place(file: str, record: int) -> str:
    return f"{file}, record {record}," if record >= 0 else file


def is_bad(image: bytes, file: str, record: int, skip_bad_images: bool) -> bool:
    """Whether to skip an image. Without the option it raises instead, and decodes only what does not look whole."""
    whole_jpeg = image.startswith(b"\xff\xd8\xff") and image.endswith(b"\xff\xd9")
    whole_png = image.startswith(b"\x89PNG") and image[-8:-4] == b"IEND"
    problem = image_problem(image) if skip_bad_images or not (whole_jpeg or whole_png) else None
    if problem and not skip_bad_images:
        raise InputError(
            f"{describe_place(file, record)} cannot be decoded: {problem}. Replace or remove it, or set "
            "dataset.skip_bad_images=true."
        )
    return bool(problem)


def cached_index(files: Sequence[str], settings: object, build: Callable[[], np.ndarray]) -> np.ndarray:
    """The entries of the usable images. They are built again when a file changes, or the cached copy is damaged."""
    try:
        states = [(status.st_size, status.st_mtime_ns, status.st_ctime_ns) for status in map(os.stat, files)]
    except OSError as error:
        raise InputError(f"cannot read {error.filename}: {error.strerror}. Restore or remove it.") from None

    def store(folder: Path) -> None:
        build().tofile(folder / "entries")
        (folder / "sha256").write_text(file_digest(folder / "entries"))

    folder = cached("indexes", digest(INDEX_VERSION, list(files), np.array(states), settings), store, _is_whole)
    entries = np.fromfile(folder / "entries", ENTRY)
    if len(bad := entries[entries["bad"]]):
        first = describe_place(files[bad["file"][0]], bad["record"][0]).rstrip(",")
        log.warning("Skipping %d bad image(s) of %d. The first is %s.", len(bad), len(entries), first)
    return entries[~entries["bad"]]


def _is_whole(folder: Path) -> bool:
    try:
        return (folder / "sha256").read_bytes() == file_digest(folder / "entries").encode()
    except OSError:
        return False
