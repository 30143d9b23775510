"""The images on which an export is calibrated, checked and scored."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

import framework
from framework import UNLABELLED, InputError, RunFolder, Split

CALIBRATION_ROWS, JUDGING_ROWS = 256, 2000
# The judging images are held in memory, as 1 GiB at most.
MAX_VALUES, IMAGES_AT_ONCE = 1 << 28, 16

Classify = Callable[[np.ndarray], np.ndarray]


class Judging(NamedTuple):
    title: str
    images: np.ndarray
    labels: np.ndarray


class Examples:
    """The dataset of `config`, read as a network with these `facts` reads images. A `run` keeps its own rows."""

    def __init__(self, config: Mapping[str, Any], facts: Mapping[str, Any], run: RunFolder | None = None) -> None:
        section, self._run = config["dataset"], run
        reading = {key: facts[key] for key in ("image_size", "crop", "antialias") if "crop" in section and not run}
        self._experiment = framework.Experiment(dict(config) | {"dataset": dict(section) | reading})
        self.dataset, shape = self._experiment.dataset, (*facts["image_size"], facts["channels"])
        if self.dataset.image_shape != shape:
            raise InputError(
                f"the network takes images of shape {shape}, but the dataset's are {self.dataset.image_shape}. Give "
                "the --config of its own data."
            )
        names, classes = tuple(facts["class_names"]), self.dataset.class_names
        self.has_its_classes = names == tuple(classes) or (not names and max(facts["outputs"], 2) == len(classes))

    @cached_property
    def calibration(self) -> np.ndarray:
        return np.concatenate(list(self._batches(self.dataset.train, self._training_rows[0])))

    @cached_property
    def judging(self) -> Judging:
        """Never of the test split, since they choose the layers that stay in float."""
        split, rows, title = self.dataset.train, self._training_rows[1], "training images that did not calibrate it"
        if validation := self._experiment.validation_split:
            split, rows = (split, self._rows[1]) if len(self._rows[1]) else (validation, np.arange(len(validation)))
            rows, title = _shuffled(rows), "validation images"
        rows = np.sort(rows[: min(JUDGING_ROWS, max(MAX_VALUES // np.prod(self.dataset.image_shape), 1))])
        labels = split.labels[rows] if self.has_its_classes else np.full(len(rows), UNLABELLED)
        return Judging(f"{len(rows):,} {title}", np.concatenate(list(self._batches(split, rows))), labels)

    def test_accuracy(self, classify: Classify) -> float:
        test, guesses = self.dataset.test, []
        with framework.progress("scoring", len(test), "images") as advance:
            for images in self._batches(test, np.arange(len(test))):
                guesses.append(top_classes(classify(images)))
                advance(len(images))
        return float(np.mean(np.concatenate(guesses) == test.labels))

    @cached_property
    def _rows(self) -> Sequence[np.ndarray]:
        return (self._run and self._run.rows(len(self.dataset.train))) or self._experiment.rows

    @cached_property
    def _training_rows(self) -> list[np.ndarray]:
        """Those that calibrate, and the others."""
        rows = _shuffled(self._rows[0])
        if len(rows) < 2:
            raise InputError("int8 needs images to calibrate on and to check on, and there is only one. Give more.")
        count = min(CALIBRATION_ROWS, len(rows) if self._experiment.validation_split else len(rows) // 2)
        return [np.sort(rows[:count]), rows[count:]]

    def _batches(self, split: Split, rows: np.ndarray) -> Iterator[np.ndarray]:
        for batch in np.split(rows, range(IMAGES_AT_ONCE, len(rows), IMAGES_AT_ONCE)):
            yield self._experiment.inference.images(split, batch).numpy()


def in_batches(classify: Classify, images: np.ndarray) -> np.ndarray:
    return np.concatenate([classify(images[at : at + IMAGES_AT_ONCE]) for at in range(0, len(images), IMAGES_AT_ONCE)])


def top_classes(logits: np.ndarray) -> np.ndarray:
    """A single logit is the second class's lead."""
    return logits.argmax(1) if logits.shape[1] > 1 else (logits[:, 0] > 0).astype(np.int64)


def pictures(shape: Sequence[int], count: int) -> np.ndarray:
    """Made-up images with detail at several scales."""
    generator = np.random.default_rng(0)
    layers = [tf.image.resize(generator.normal(size=(count, side, side, shape[2])), shape[:2]) for side in (2, 8, 32)]
    return np.clip(127.5 + 40 * np.sum(layers, 0), 0, 255).astype(np.float32)


def _shuffled(rows: np.ndarray) -> np.ndarray:
    return np.random.RandomState(0).permutation(rows)
