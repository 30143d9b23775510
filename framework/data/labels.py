"""Hiding and changing training labels, for experiments on few or wrong ones."""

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
