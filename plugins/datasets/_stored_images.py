"""Encoded images that stay on the disk, read by an index of where each one's bytes are."""

import os
import zlib
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from framework import Dataset, InputError, Reading, Split, digest, log
from framework.internal import cached, copied_images, inspect_image

from ._options import CropMode, Interpolation
from ._roles import Splits, rows_to_score

IMAGENET_MEAN, IMAGENET_DEVIATION = (123.7, 116.3, 103.5), (58.4, 57.1, 57.4)

# `record` is the image's place within a shard, or -1 where the file is the image. The last seven are ImageFacts.
_PLACE = [("file", "<u4"), ("record", "<i4"), ("offset", "<u8"), ("label", "<i8"), ("length", "<u4"), ("crc", "<u4")]
_FLAGS = [(name, "?") for name in ("bad", "as_stored", "rotated", "backed", "deep")]
ENTRY = np.dtype([*_PLACE, *_FLAGS, ("peak", "<i4"), ("aspect", "<f4"), ("garbled", "?")])
INDEX_VERSION = 4
# What cameras put into samples of 16 bits. Images that need more are far from black as they stand.
USUAL_BIT_DEPTHS = (8, 10, 12)
# An image with no level above this one, of 255, looks black.
BLANK_LEVEL = 15
# A few images that are rotated or clipped change no score. Above this share they count.
MAX_STRAY_SHARE = 0.01
USUAL_CROP = 0.875
# Of an image, in the centre crop. It is 43% for a photo of 16:9, and 34% for a phone's 20:9.
LEAST_SEEN_SHARE = 1 / 3
# Each holds a file open.
READS_AT_ONCE = 32
BAD_IMAGE_REMEDY = "Replace or remove it, or set dataset.skip_bad_images=true."


class Viewing(NamedTuple):
    """The options that say how the images are seen."""

    image_size: int | tuple[int, int]
    crop: float | Literal["whole"] | None = None
    crop_mode: CropMode = "window"
    antialias: bool = True
    interpolation: Interpolation = "bilinear"
    bit_depth: int | None = None
    drop_copies: bool = False


class Checks(NamedTuple):
    skip_bad_images: bool
    training: bool


class StoredImages(Split):
    encoded = True

    def __init__(self, files: Sequence[str], entries: np.ndarray, labels: np.ndarray | None = None) -> None:
        """The `labels` take the place of those in the entries."""
        self._files, self._entries = files, entries
        self.labels = entries["label"].copy() if labels is None else labels
        self.as_stored = entries["as_stored"]

    @property
    def deep_peak(self) -> int:
        """The highest sample of the 16-bit images, or 0."""
        return int(self._entries["peak"][self._entries["deep"]].max(initial=0))

    def use_bit_depth(self, bit_depth: int) -> None:
        if bit_depth < 16 and self._entries["deep"].any():
            self.bit_depth, self.as_stored = bit_depth, self._entries["as_stored"] & ~self._entries["deep"]

    def objections(self, title: str) -> Iterator[str]:
        """Counts the images that are not seen as they are stored, and objects if many would lose their contents."""
        entries = self._entries
        for row in np.flatnonzero(entries["garbled"])[:1]:
            yield f"{self.describe(row)} is truncated or zeroed in part. {BAD_IMAGE_REMEDY}"
        levels = np.where(entries["deep"], entries["peak"] >> (self.bit_depth - 8), entries["peak"])
        is_blank = (levels >= 0) & (levels <= BLANK_LEVEL)
        for found, what, limit in (
            (entries["rotated"], "are turned upright as their EXIF says", 1.0),
            (entries["backed"], "are drawn in alpha, and are laid on white or black", 1.0),
            (is_blank, "are blank or nearly black", 0.5 if (is_blank & entries["deep"]).mean() > 0.5 else 1.0),
            (levels > 255, f"pass {self.bit_depth} bits, and are clipped", MAX_STRAY_SHARE),
        ):
            if found.any():
                first = self.describe(int(found.argmax())).rstrip(",")
                count = f"{found.sum()} of the {len(self)} {title} images {what}. The first is {first}."
                log.info("%s", count)
                if found.mean() > limit:
                    yield f"{count} Set dataset.bit_depth to the bits in use."

    def object_to_crop(self, height: int, width: int) -> Iterator[str]:
        ratios = self._entries["aspect"] * height / width
        if (seen := np.median(USUAL_CROP**2 * np.minimum(ratios, 1 / ratios))) < LEAST_SEEN_SHARE:
            aspect, side = np.median(self._entries["aspect"]) ** 0.5, (height * width) ** 0.5
            yield (
                f"the centre crop would hide {1 - seen:.0%} of a typical training image. Give the views their shape, "
                f"with dataset.image_size={max(round(side / aspect), 1)},{max(round(side * aspect), 1)}, or squeeze "
                "them with dataset.crop=whole. If their centres are enough, set dataset.crop=0.875."
            )

    def joined(self, other: "StoredImages") -> "StoredImages":
        entries = np.concatenate([self._entries, other._entries])
        entries["file"][len(self) :] += len(self._files)
        return StoredImages([*self._files, *other._files], entries)

    def keep(self, rows: np.ndarray) -> None:
        self._entries, self.labels = self._entries[rows], self.labels[rows]
        self.as_stored = self._entries["as_stored"]

    @property
    def checksums(self) -> np.ndarray:
        return self._entries["crc"].astype(np.uint64) << 32 | self._entries["length"]

    @cached_property
    def fingerprint(self) -> str:
        """The same for the same images in the same order, however they are packed."""
        scaling = [self.bit_depth] if self.bit_depth < 16 else []
        corrected = self._entries["rotated"] | self._entries["backed"]
        corrections = [corrected] if corrected.sum() > MAX_STRAY_SHARE * len(self) else []
        return digest(self._entries["length"], self._entries["crc"], self.labels, *scaling, *corrections)

    def read(self, indices: np.ndarray) -> np.ndarray:
        groups = (indices[start : start + READS_AT_ONCE].tolist() for start in range(0, len(indices), READS_AT_ONCE))
        return np.array([image for group in groups for image in self._read_together(group)], object)

    def describe(self, index: int) -> str:
        entry = self._entries[index]
        return describe_place(self._files[entry["file"]], entry["record"])

    def _read_together(self, indices: list[int]) -> list[bytes]:
        """All are announced before the first is read, so that the disk fetches them side by side, with no threads."""
        entries = self._entries[indices][["file", "offset", "length", "crc"]].tolist()
        descriptors, images = [], []
        try:
            for index, (file, offset, length, _) in zip(indices, entries, strict=True):  # noqa: B007
                descriptors.append(os.open(self._files[file], os.O_RDONLY))
                if hasattr(os, "posix_fadvise"):
                    os.posix_fadvise(descriptors[-1], offset, length, os.POSIX_FADV_WILLNEED)
            for index, descriptor, (_, offset, length, crc) in zip(indices, descriptors, entries, strict=True):
                images.append(os.pread(descriptor, length, offset))
                if zlib.crc32(images[-1]) != crc:
                    raise InputError(
                        f"{self.describe(index)} fails its checksum, so it has changed. Restore it and resume."
                    )
        except OSError as error:
            raise InputError(f"cannot read {self.describe(index)}: {error.strerror}. Restore it and resume.") from None
        finally:
            for descriptor in descriptors:
                os.close(descriptor)
        return images


def stored_dataset(splits: Splits[StoredImages], viewing: Viewing) -> Dataset:
    """All splits take the bit depth that the training images need, so that a dark image stays dark."""
    train = splits.train
    depth = viewing.bit_depth or next((bits for bits in USUAL_BIT_DEPTHS if 0 < train.deep_peak < 1 << bits), 16)
    if depth < 16 and not viewing.bit_depth:
        log.info("The 16-bit images reach %d, so they are read as %d bits.", train.deep_peak, depth)
    height, width = np.resize(viewing.image_size, 2).tolist()
    objections = [*splits.objections, *(() if viewing.crop else train.object_to_crop(height, width))]
    for title, split in (("training", train), ("test", splits.test), ("validation", splits.validation)):
        if isinstance(split, StoredImages):
            if split is not train:
                split.keep(rows_to_score(split, train, viewing.drop_copies))
                objections += copied_images(split, train, "Remove them, or set dataset.drop_copies=true.")
            split.use_bit_depth(depth)
            objections += split.objections(title)
    known_depth = depth if train.deep_peak else viewing.bit_depth
    reading = Reading(
        viewing.crop or USUAL_CROP, viewing.antialias, known_depth, viewing.interpolation, crop_mode=viewing.crop_mode
    )
    facts = splits.class_names, (height, width, 3), IMAGENET_MEAN, IMAGENET_DEVIATION
    return Dataset(train, splits.test, *facts, splits.validation, tuple(objections), reading)


def describe_place(file: str, record: int) -> str:
    return f"{file}, record {record}," if record >= 0 else file


def examined(image: bytes, file: str, record: int, checks: Checks) -> tuple[object, ...]:
    """An entry's fields from `length` on. It refuses a bad image, unless those are to be skipped."""
    # Evaluation comes after an epoch, which a bad image that is met only then would waste.
    facts = inspect_image(image, thorough=checks.skip_bad_images or not checks.training)
    if facts.problem and not checks.skip_bad_images and not facts.garbled:
        raise InputError(f"{describe_place(file, record)} cannot be decoded: {facts.problem}. {BAD_IMAGE_REMEDY}")
    return len(image), zlib.crc32(image), bool(facts.problem) and checks.skip_bad_images, *facts[1:]


def cached_index(files: Sequence[str], checks: Checks, settings: object, build: Callable[[], np.ndarray]) -> np.ndarray:
    """The entries of the usable images. They are built again when a file changes, or the cached copy is damaged."""
    try:
        states = [(status.st_size, status.st_mtime_ns, status.st_ctime_ns) for status in map(os.stat, files)]
    except OSError as error:
        raise InputError(f"cannot read {error.filename}: {error.strerror}. Restore or remove it.") from None

    def store(folder: Path) -> None:
        np.savez(folder / "index.npz", entries=build())

    folder = cached("indexes", digest(INDEX_VERSION, list(files), np.array(states), checks, settings), store)
    with np.load(folder / "index.npz") as stored:
        entries = stored["entries"]
    if len(bad := entries[entries["bad"]]):
        first = describe_place(files[bad["file"][0]], bad["record"][0]).rstrip(",")
        log.warning("Skipping %d bad image(s) of %d. The first is %s.", len(bad), len(entries), first)
        if checks.training and len(lost := bad[~np.isin(bad["label"], entries["label"][~entries["bad"]])]):
            raise InputError(
                f"{describe_place(files[lost['file'][0]], lost['record'][0])} cannot be decoded, nor can any other "
                "image of its class, so the class is left with no image. They may be in a format that "
                "is not read: without dataset.skip_bad_images, the message says why. Convert them, or remove the class."
            )
    return entries[~entries["bad"]]
