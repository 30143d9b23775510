"""Which rows of the training split a run trains on, and which it holds out."""

import dataclasses
from typing import NamedTuple

import numpy as np

from ..base.console import log
from ..base.errors import InputError
from ..base.files import digest
from ..contracts.datasets import Dataset, NoSplit, Split


class Rows(NamedTuple):
    """Rows keep their numbers in the whole split, so one bank serves every subset."""

    train: np.ndarray
    held_out: np.ndarray


def choose_rows(split: Split, holdout: float, train_examples: int) -> Rows:
    """Holds out a fraction or a count, the same rows for every seed, then takes the first of the rest."""
    held_out = _held_out_rows(split, holdout)
    rest = np.delete(np.arange(len(split)), held_out)
    if train_examples > len(rest):
        raise InputError(f"train_examples is {train_examples}, but there are only {len(rest)}. Lower it, or set 0.")
    train = rest[: train_examples or None]
    seen, present = len(np.unique(split.labels[train])), len(np.unique(split.labels))
    if seen < present:
        log.warning("The %d examples to train on cover only %d of the %d classes.", len(train), seen, present)
    return Rows(train, held_out)


def lacks_test_split(dataset: Dataset) -> bool:
    return isinstance(dataset.test, NoSplit | HeldOut)


def with_test_split(dataset: Dataset, held_out: np.ndarray) -> Dataset:
    """A dataset that has no test split is tested on its held-out rows."""
    if not len(held_out):
        reason = getattr(dataset.test, "reason", NoSplit().reason)
        raise InputError(
            f"{reason} Set holdout, as in --config.holdout=0.1, to evaluate on a part of the training split."
        )
    log.info(
        "There is no test split, so the %d held-out examples are reported and choose the best epoch.", len(held_out)
    )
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

    def read(self, indices: np.ndarray) -> np.ndarray:
        return self._whole.read(self._rows[indices])

    def describe(self, index: int) -> str:
        return self._whole.describe(int(self._rows[index]))


class HeldOut(Subset):
    """The held-out rows, where they stand in for a test split."""


def per_class(split: Split, rows: np.ndarray, count: int, last: bool = False) -> np.ndarray:
    """The first or the last `count` of each class among `rows`, in their order."""
    order = np.argsort(split.labels[rows], kind="stable")
    labels, places = split.labels[rows][order], np.arange(len(rows))
    ranks = np.searchsorted(labels, labels, "right") - 1 - places if last else places - np.searchsorted(labels, labels)
    return rows[np.sort(order[ranks < count])]


def _held_out_rows(split: Split, holdout: float) -> np.ndarray:
    if holdout >= 1 and holdout % 1:
        raise InputError(f"holdout is {holdout}. Give a fraction below 1, or a whole number of examples.")
    count = round(holdout * len(split)) if holdout < 1 else int(holdout)
    if holdout and not 0 < count < len(split):
        raise InputError(
            f"holdout={holdout:g} is {count} of the {len(split)} training examples. Leave some on each side."
        )
    return np.sort(spread(np.arange(len(split)), count))


def spread(rows: np.ndarray, count: int) -> np.ndarray:
    """A fixed sample, since stored order may be by class. Unlike `Generator`, `RandomState` never changes."""
    return np.random.RandomState(0).permutation(rows)[:count]
