"""The dataset contract: examples by stable index. Order, sharding and resume are the engine's business."""

import hashlib
import math
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from ..base.cache import cached
from ..base.console import log, progress
from ..base.errors import InputError
from ..base.files import digest
from .arrays import UNLABELLED, checked_images, checked_labels

MAX_CLASSES = 100_000
# A few images that are copied, rotated or clipped change no score. Above this share they count.
STRAY_SHARE = 0.01

ChannelOrder = Literal["rgb", "bgr"]
Interpolation = Literal["bilinear", "bicubic"]
CropMode = Literal["window", "torchvision", "transformers", "squash"]


class Split(ABC):
    """Images and their labels, in a fixed order."""

    # One class number for each example. In a training split it may be -1, for an example without a label.
    labels: np.ndarray
    # Whether `read` returns the bytes of image files in place of pixels.
    encoded: bool = False
    # How many bits are in use in those image files that have samples of 16 bits.
    bit_depth: int = 16
    # Optional, for speed: for each image file, whether `inspect_image` found that it needs no converting.
    as_stored: np.ndarray | None = None
    # What the data calls it, such as "val". Summaries and reports repeat that.
    name: str = ""

    @property
    @abstractmethod
    def fingerprint(self) -> str:
        """Text that changes with the images, the labels or their order, but not when the files move."""

    @abstractmethod
    def read(self, indices: np.ndarray) -> np.ndarray:
        """Pixels [n, height, width, channels] from 0 to 255, or an object array of bytes. Must be thread-safe."""

    @cached_property
    def checksums(self) -> np.ndarray:
        """A uint64 for each image, which a byte-for-byte copy shares. By default the split is read once for them."""

        def store(folder: Path) -> None:
            with progress("reading the images", len(self), "images") as advance, (folder / "sums").open("wb") as file:
                for rows in np.array_split(np.arange(len(self)), len(self) // 256 + 1):
                    file.write(_checksums(self.read(rows)).tobytes())
                    advance(len(rows))

        return np.fromfile(cached("checksums", digest(self.fingerprint), store) / "sums", "<u8")

    def describe(self, index: int) -> str:
        """Where an example is stored, for error messages."""
        return f"example {index}"

    @property
    def has_labels(self) -> bool:
        """Whether any example has one."""
        return bool(np.any(self.labels != UNLABELLED))

    def labelled(self, rows: np.ndarray) -> np.ndarray:
        """Those of the `rows` that have a label."""
        return rows[self.labels[rows] != UNLABELLED]

    def __len__(self) -> int:
        return len(self.labels)


class NoSplit(Split):
    """The test split of a dataset that has none. A run then needs `holdout`, and is otherwise refused with `reason`."""

    fingerprint = ""

    def __init__(self, reason: str = "the dataset has no evaluation split.") -> None:
        self.reason, self.labels = reason, np.zeros(0, np.int64)

    def read(self, indices: np.ndarray) -> np.ndarray:
        raise InputError(self.reason)


class ArraySplit(Split):
    """A split held in memory. `source` names it in error messages.

    `pixel_range` gives the values of black and white, and `axes` the order of the axes, such as "nchw". Without them
    the images must be [n, height, width, channels] from 0 to 255. Those that may be otherwise, such as floats up
    to 2, are refused. Images with the `channel_order` "bgr", as OpenCV reads them, are turned into RGB.
    """

    def __init__(
        self,
        images: np.ndarray,
        labels: np.ndarray,
        source: str = "the dataset",
        pixel_range: tuple[float, float] | None = None,
        axes: str = "",
        channel_order: ChannelOrder = "rgb",
    ) -> None:
        self.source, self.channel_order = source, channel_order
        self.pixel_range = (0.0, 1.0) if np.asarray(images).dtype == bool else pixel_range
        self.images = checked_images(np.asarray(images), source, pixel_range, axes)
        if channel_order == "bgr":
            if self.images.shape[-1] != 3:
                raise InputError(f"{source} has {self.images.shape[-1]} channel(s), and BGR has 3. Leave that out.")
            self.images = np.ascontiguousarray(self.images[..., ::-1])
        self.labels = checked_labels(np.asarray(labels), source)
        if len(self.images) != len(self.labels):
            raise InputError(
                f"{source} has {len(self.images)} images but {len(labels)} labels. Give one label an image, or state "
                f"the axes of the images' shape {np.shape(images)}, as in dataset.axes=hwcn."
            )

    @cached_property
    def fingerprint(self) -> str:
        return digest(self.images, self.labels)

    @cached_property
    def checksums(self) -> np.ndarray:
        return _checksums(self.images)

    def read(self, indices: np.ndarray) -> np.ndarray:
        return self.images[indices]

    def describe(self, index: int) -> str:
        return f"{self.source}, example {index}"


class Reading(NamedTuple):
    """How stored images become RGB pixels from 0 to 255. A run records it, and reads other images in the same way."""

    # The centre that is seen without augmentation, as a share of the largest window of the view's shape.
    crop: float | Literal["whole"] = 0.875
    # Whether shrinking averages, as in Pillow.
    antialias: bool = True
    # The bits in use, if there are images with samples of 16.
    bit_depth: int | None = None
    interpolation: Interpolation = "bilinear"
    # Of images that are stored as arrays: the values of black and white, and the order of the channels.
    pixel_range: tuple[float, float] = (0.0, 255.0)
    channel_order: ChannelOrder = "rgb"
    # "window" cuts the centre out and resizes it, which is quickest. The others resize the whole image and then cut,
    # each to the pixel as that library does. "squash" is timm's mode that gives up the image's proportions.
    crop_mode: CropMode = "window"


@dataclass(frozen=True)
class Dataset:
    """The splits, and what a model must know about them. `mean` and `deviation` are per channel, on 0 to 255.

    `test` is the split whose metrics are reported. A `validation` split picks the best epoch. A dataset without any
    label may have no `class_names`, and a run then takes its teacher's.
    """

    train: Split
    test: Split
    class_names: tuple[str, ...]
    image_shape: tuple[int, int, int]
    mean: tuple[float, ...]
    deviation: tuple[float, ...]
    validation: Split | None = None
    # Reasons to refuse a new run on this data, each with its remedy. They do not stop a run that resumes.
    objections: tuple[str, ...] = ()
    reading: Reading = Reading()  # noqa: RUF009
    # Set by the engine where it asks for views of another size: the size at which an image file is seen whole.
    whole_size: tuple[int, int] | None = None
    # Set by the engine where it has hidden or changed training labels: the seed that chose them.
    label_seed: int | None = None

    def __post_init__(self) -> None:
        for name, split in (("training", self.train), ("test", self.test), ("validation", self.validation)):
            if split is None or (name == "test" and isinstance(split, NoSplit)):
                continue
            if len(split) == 0:
                raise InputError(f"the dataset's {name} split is empty. Check the dataset's path and files.")
            lowest = UNLABELLED if name == "training" or not (split.has_labels or self.train.has_labels) else 0
            if len(wrong := np.flatnonzero((split.labels < lowest) | (split.labels >= self.classes))):
                raise InputError(
                    f"{split.describe(int(wrong[0]))} has the label {split.labels[wrong[0]]}, out of the range 0 to "
                    f"{self.classes - 1}. Correct the {len(wrong)} such label(s) of the {name} split. Only a training "
                    "example may be unlabelled, with -1."
                )

    @property
    def classes(self) -> int:
        return len(self.class_names)

    @classmethod
    def from_arrays(
        cls,
        train: ArraySplit,
        test: ArraySplit | NoSplit,
        class_names: Sequence[str] | None = None,
        validation: ArraySplit | None = None,
    ) -> "Dataset":
        """Takes the shape, the channel statistics and, without names, the class count from the training split."""
        _, height, width, channels = train.images.shape
        for split in (test, validation):
            if isinstance(split, ArraySplit) and split.images.shape[1:] != train.images.shape[1:]:
                raise InputError(
                    f"{split.source} has images of shape {split.images.shape[1:]}, but {train.source} has "
                    f"{train.images.shape[1:]}. Give both splits one shape."
                )
        if class_names is None:
            counted = train if train.has_labels else test
            class_names = [str(label) for label in range(count_classes(counted.labels, counted.describe))]
        # An even sample of about ten million values settles these to the decimal that is kept.
        pixels = train.images[:: 1 + train.images.size // 10_000_000].reshape(-1, channels).astype(np.float64)
        mean, deviation = pixels.mean(0).round(1), np.maximum(pixels.std(0).round(1), 1.0)
        facts = tuple(class_names), (height, width, channels), tuple(mean.tolist()), tuple(deviation.tolist())
        reading = Reading(pixel_range=train.pixel_range or Reading().pixel_range, channel_order=train.channel_order)
        remedy = "Remove them. The dataset npz does that with dataset.drop_copies=true."
        copies = [each for split in (test, validation) if split for each in copied_images(split, train, remedy)]
        return cls(train, test, *facts, validation, tuple(copies), reading)


def other_labels(seeds: Sequence[int | None], dataset: Dataset, title: str) -> list[str]:
    """The objections to what has learned from the labels that other `seeds` have kept or changed."""
    return [
        f"{title} has learned from the labels that the seed {seed} kept or changed, and would pass on labels that "
        f"this run must not have. Set label_seed={seed}, or train it again with this run's labels."
        for seed in seeds
        if dataset.label_seed is not None and seed not in (None, dataset.label_seed)
    ]


def _checksums(images: np.ndarray) -> np.ndarray:
    """A file's is its CRC and its length, which an index of files has at hand. The leading bits are uniform."""
    if images.dtype.hasobject:
        return np.array([zlib.crc32(each) << 32 | len(each) for each in images], "<u8")
    return np.frombuffer(b"".join(hashlib.sha256(each.tobytes()).digest()[:8] for each in images), "<u8")


def count_classes(labels: np.ndarray, describe: Callable[[int], str], first_label: int = 0) -> int:
    """The largest label plus one. A label far beyond the rest is taken for a mistake, not for many classes.

    `first_label` is what was taken off the stored labels, so that a message quotes them as stored.
    """
    if not len(present := np.unique(labels[labels >= 0])):
        return 0
    count = int(present[-1]) + 1
    below = int(present[-2]) + 1 if len(present) > 1 else 0
    if count > MAX_CLASSES or (count > len(present) + 1 and below == len(present) - 1 and count > 1.5 * below):
        raise InputError(
            f"{describe(int(labels.argmax()))} has the label {count - 1 + first_label}, far out of the range "
            f"of the others, which end at {below - 1 + first_label}. Correct it, or set dataset.classes."
        )
    if len(present) < count:
        log.info("%d of the %d classes have no training example.", count - len(present), count)
    return count


def copied_images(split: Split, train: Split, remedy: str) -> tuple[str, ...]:
    """The objection to an evaluation split that has more copies of training images than chance explains."""
    copies, allowed = np.isin(split.checksums, train.checksums), STRAY_SHARE * len(split)
    if not train.encoded:
        # Small images repeat by nature: a new one is a copy about as often as a training image has one.
        counts = np.unique(train.checksums, return_counts=True)[1]
        expected = len(split) * (1 - np.sum(counts == 1) / len(train))
        spread = 1 + 2 * len(split) / len(train)  # That share is itself an estimate, from pairs of images.
        allowed = max(math.ceil(allowed), expected + 5 * math.sqrt(expected * (1 - expected / len(split)) * spread))
    if copies.sum() <= allowed:
        return ()
    count = f"{copies.sum()} of the {len(split)} images of '{split.name or 'test'}' are copies of training images"
    if copies.all():
        return (f"{count}, so nothing is left to score. Give other images, or remove the split and set a holdout.",)
    return (f"{count}, such as {split.describe(int(copies.argmax())).rstrip(',')}. {remedy}",)
