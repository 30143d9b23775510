"""The images on which an export is calibrated, checked and scored."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from framework import UNLABELLED, Experiment, InputError, Split, StoredNetwork, TeacherNetwork, progress
from framework.internal import are_among, as_evaluated, process_images

CALIBRATION_ROWS, JUDGING_ROWS = 256, 2000
# The judging images are held in memory, as 1 GiB at most.
MAX_VALUES, IMAGES_AT_ONCE = 1 << 28, 16

Classify = Callable[[np.ndarray], np.ndarray]


class Sample(NamedTuple):
    title: str
    images: np.ndarray
    labels: np.ndarray
    # Whether the network has not trained on them.
    are_unseen: bool


class Examples:
    """The data of `experiment`, as the `stored` network with these `facts` reads it."""

    def __init__(self, experiment: Experiment, stored: StoredNetwork, facts: Mapping[str, Any]) -> None:
        self._experiment, self.dataset, self._stored = experiment, experiment.dataset, stored
        self._shape = (*facts["image_size"], facts["channels"])
        whole_size = self.dataset.whole_size if self._shape == self.dataset.image_shape else None
        as_read = replace(self.dataset, image_shape=self._shape, reading=stored.reading, whole_size=whole_size)
        self._decoded = tf.function(partial(as_evaluated, as_read), [tf.TensorSpec([None], tf.string)], autograph=False)
        # None unless its classes can be matched with the dataset's, as a teacher's are.
        self.matched: TeacherNetwork | None = None
        with contextlib.suppress(InputError):
            self.matched = None if (own := TeacherNetwork(stored, self.dataset)).classes.objection else own
        if self.dataset.image_shape[2] not in (1, self._shape[2]) and not self.dataset.train.encoded:
            raise InputError(f"{stored.source} takes {self._shape[2]} channel(s). Give data with as many.")

    @cached_property
    def calibration(self) -> np.ndarray:
        return np.concatenate(list(self._batches(self.dataset.train, self._training_rows[0])))

    @cached_property
    def choosing(self) -> Sample:
        """The images that choose the layers that stay in float."""
        return self._sample(self.dataset.train, self._training_rows[1], "training images")

    @cached_property
    def judging(self) -> Sample:
        """Images that have chosen nothing, and if possible are new to the network. Never those of the test split."""
        validation, seen = self._experiment.validation_split, self._stored.seen_images(self.dataset.train)
        # A network that does not record its images has most likely trained on the holdout too.
        if validation and (len(seen) or not len(self._experiment.rows.held_out)):
            is_new = ~are_among(validation.checksums, seen)
            if is_new.any():
                return self._sample(validation, _shuffled(np.flatnonzero(is_new)), "validation images", are_unseen=True)
        return self._sample(self.dataset.train, self._training_rows[2], "training images that chose no layer")

    def _sample(self, split: Split, rows: np.ndarray, title: str, are_unseen: bool = False) -> Sample:
        rows = np.sort(rows[: min(JUDGING_ROWS, max(MAX_VALUES // np.prod(self._shape), 1))])
        labels = split.labels[rows] if self.matched else np.full(len(rows), UNLABELLED)
        return Sample(f"{len(rows):,} {title}", np.concatenate(list(self._batches(split, rows))), labels, are_unseen)

    def top_classes(self, logits: np.ndarray) -> np.ndarray:
        places = self.matched and self.matched.classes.places
        return (logits[:, places] if places else logits).argmax(1)

    def test_accuracy(self, classify: Classify) -> float:
        test, guesses = self._experiment.test_split(), []
        with progress("scoring", len(test), "images") as advance:
            for images in self._batches(test, np.arange(len(test))):
                guesses.append(self.top_classes(classify(images)))
                advance(len(images))
        return float(np.mean(np.concatenate(guesses) == test.labels))

    @cached_property
    def _training_rows(self) -> list[np.ndarray]:
        """Those that calibrate, those that choose, and those that may judge."""
        rows = _shuffled(self._experiment.rows.train)
        if len(rows) < 3:
            raise InputError(
                f"int8 needs images to calibrate on and to check on, and there are {len(rows)}. Give more."
            )
        count = min(CALIBRATION_ROWS, len(rows) // 3)
        return [np.sort(rows[:count]), rows[count : 2 * count], rows[2 * count :][: 2 * count]]

    def _batches(self, split: Split, rows: np.ndarray) -> Iterator[np.ndarray]:
        for batch in np.split(rows, range(IMAGES_AT_ONCE, len(rows), IMAGES_AT_ONCE)):
            yield np.asarray(process_images(split, batch, self._decoded if split.encoded else self._resized))

    def _resized(self, pixels: np.ndarray) -> np.ndarray:
        resized = (
            pixels if pixels.shape[1:3] == self._shape[:2] else tf.image.resize(pixels, self._shape[:2], antialias=True)
        )
        return np.ascontiguousarray(np.broadcast_to(resized, (len(pixels), *self._shape)), np.float32)


def in_batches(classify: Classify, images: np.ndarray) -> np.ndarray:
    return np.concatenate([classify(images[at : at + IMAGES_AT_ONCE]) for at in range(0, len(images), IMAGES_AT_ONCE)])


def pictures(shape: Sequence[int], count: int) -> np.ndarray:
    """Made-up images with detail at several scales."""
    generator = np.random.default_rng(0)
    layers = [tf.image.resize(generator.normal(size=(count, side, side, shape[2])), shape[:2]) for side in (2, 8, 32)]
    return np.clip(127.5 + 40 * np.sum(layers, 0), 0, 255).astype(np.float32)


def _shuffled(rows: np.ndarray) -> np.ndarray:
    return np.random.RandomState(0).permutation(rows)
