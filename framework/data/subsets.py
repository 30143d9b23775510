"""Which rows of the training split a run trains on, and which it holds out."""

import dataclasses
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ..base.console import log
from ..base.errors import InputError
from ..base.files import digest
from ..contracts.datasets import UNLABELLED, Dataset, NoSplit, Split

# Of a dataset that has no label at all, this share is held out by default, to compare the student with its teacher.
UNLABELLED_HOLDOUT = 0.1


class Rows(NamedTuple):
    """Rows keep their numbers in the whole split, so one bank serves every subset."""

    train: np.ndarray
    held_out: np.ndarray


def choose_rows(split: Split, holdout: float, train_examples: int, has_test_labels: bool = True) -> Rows:
    """Holds out a fraction or a count, the same images for every seed, then takes one share of every class."""
    candidates = np.arange(len(split))
    if split.has_labels or has_test_labels:
        held_out = _held_out_rows(split, split.labelled(candidates), holdout)
    else:
        held_out = _held_out_rows(split, candidates, holdout or UNLABELLED_HOLDOUT)
    rest = np.delete(np.arange(len(split)), held_out)
    if len(held_out):  # A pool of unlabelled images often has the labelled ones again.
        is_copy = np.isin(split.checksums[rest], split.checksums[held_out])
        rest = rest[~is_copy | (split.labels[rest] != UNLABELLED)]
    if train_examples > len(rest):
        raise InputError(f"train_examples is {train_examples}, but there are only {len(rest)}. Lower it, or set 0.")
    labels = split.labels[rest] - UNLABELLED  # The unlabelled count as one more class.
    first = np.argsort(_ranks(labels) / np.bincount(labels)[labels], kind="stable")[: train_examples or None]
    return Rows(rest[np.sort(first)], held_out)


def lacks_test_split(dataset: Dataset) -> bool:
    return isinstance(dataset.test, HeldOut) or not dataset.test.has_labels


def with_test_split(dataset: Dataset, held_out: np.ndarray) -> Dataset:
    """A dataset that has no test split is tested on its held-out rows."""
    if not len(held_out):
        reason = getattr(dataset.test, "reason", NoSplit().reason)
        raise InputError(
            f"{reason} Set holdout, as in --config.holdout=0.1, to evaluate on a part of the training split."
        )
    log.info("There is no test split, so the %d held-out examples are reported.", len(held_out))
    return dataclasses.replace(dataset, test=HeldOut(dataset.train, held_out))


class Subset(Split):
    """Some rows of a split."""

    def __init__(self, whole: Split, rows: np.ndarray) -> None:
        self._whole, self._rows = whole, rows
        self.labels, self.encoded, self.bit_depth = whole.labels[rows], whole.encoded, whole.bit_depth
        self.as_stored = None if whole.as_stored is None else whole.as_stored[rows]

    @property
    def fingerprint(self) -> str:
        return digest(self._whole.fingerprint, self._rows)

    @cached_property
    def checksums(self) -> np.ndarray:
        return self._whole.checksums[self._rows]

    def read(self, indices: np.ndarray) -> np.ndarray:
        return self._whole.read(self._rows[indices])

    def describe(self, index: int) -> str:
        return self._whole.describe(int(self._rows[index]))


class HeldOut(Subset):
    """The held-out rows of the training split."""

    name = "holdout"


def per_class(split: Split, rows: np.ndarray, count: int, last: bool = False) -> np.ndarray:
    """The first or the last `count` of each class among `rows`, in their order."""
    rows, step = split.labelled(rows), -1 if last else 1
    return rows[_ranks(split.labels[rows][::step])[::step] < count]


def _ranks(labels: np.ndarray) -> np.ndarray:
    """Each example's place within its class."""
    order = np.argsort(labels, kind="stable")
    return (np.arange(len(labels)) - np.searchsorted(labels[order], labels[order]))[np.argsort(order)]


def _held_out_rows(split: Split, rows: np.ndarray, holdout: float) -> np.ndarray:
    """An image's own checksum decides, so that adding or moving images takes none from training to the holdout."""
    if not holdout:
        return np.zeros(0, np.int64)
    if holdout >= 1 and holdout % 1:
        raise InputError(f"holdout is {holdout}. Give a fraction below 1, or a whole number of examples.")
    count = int(np.sum(split.checksums[rows] < holdout * 2.0**64) if holdout < 1 else holdout)
    if not 0 < count < len(split) or count > len(rows):
        raise InputError(
            f"holdout={holdout:g} is {count} of the {len(rows)} training examples that can be held out. Set a holdout "
            "that leaves some on each side."
        )
    return np.sort(rows[np.argsort(split.checksums[rows], kind="stable")[:count]])


def fixed_sample(rows: np.ndarray, count: int) -> np.ndarray:
    """A fixed sample, since stored order may be by class. Unlike `Generator`, `RandomState` never changes."""
    return np.random.RandomState(0).permutation(rows)[:count]
