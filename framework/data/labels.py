"""Changing a dataset's labels: hiding some, making some wrong, or leaving classes out."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..base.console import log
from ..contracts import UNLABELLED, Dataset, Stream
from .subsets import Subset, per_class


class Relabelled(Subset):
    """The training split with other labels on some `rows`. It keeps its fingerprint, so that its banks still serve."""

    def __init__(self, dataset: Dataset, rows: np.ndarray, keep: int, noise: float, seed: int) -> None:
        super().__init__(dataset.train, np.arange(len(dataset.train)))
        self.labels = self.labels.astype(np.int64)
        if keep:
            kept = per_class(self, np.random.RandomState([seed, Stream.KEPT_LABELS]).permutation(rows), keep)
            self.labels[np.setdiff1d(rows, kept)] = UNLABELLED
            if short := np.sum(np.bincount(self.labels[kept], minlength=dataset.classes) < keep):
                log.info("%d of the classes have fewer than %d labels, and keep all that they have.", short, keep)
        random, labelled = np.random.RandomState([seed, Stream.LABEL_NOISE]), self.labelled(rows)
        changed = random.permutation(labelled)[: round(noise * len(labelled))]
        self.labels[changed] = (
            self.labels[changed] + random.randint(1, dataset.classes, len(changed))
        ) % dataset.classes

    @property
    def fingerprint(self) -> str:
        return self._whole.fingerprint


def with_classes(dataset: Dataset, kept: Sequence[int]) -> Dataset:
    """Without the images of the other classes."""
    numbers = np.full(dataset.classes + 1, UNLABELLED)  # The last is for the unlabelled.
    numbers[list(kept)] = np.arange(len(kept))

    def rest_of(split: Any) -> Any:
        if not split:
            return split
        rest = Subset(split, np.flatnonzero(np.isin(split.labels, [*kept, UNLABELLED])))
        rest.name, rest.labels = split.name, numbers[rest.labels]
        return rest

    splits = {role: rest_of(getattr(dataset, role)) for role in ("train", "test", "validation")}
    return dataclasses.replace(dataset, **splits, class_names=tuple(dataset.class_names[each] for each in kept))
