"""Which rows make up each epoch, and in which order."""

from dataclasses import dataclass

import numpy as np

from ..base.errors import InputError
from ..contracts import Plan, Sampler, Split, Stream


@dataclass(frozen=True)
class Order:
    split: Split
    rows: np.ndarray
    plan: Plan
    sampler: Sampler | None
    shuffle: bool
    labels_only: bool

    def __call__(self, epoch: int) -> np.ndarray:
        random, length = np.random.RandomState([self.plan.seed, Stream.ORDER, epoch]), 0
        rows, parts = self._usable(self.rows), []
        is_trained_on = np.bincount(self.rows, minlength=len(self.split)) > 0
        while length < self.plan.steps_per_epoch * self.plan.batch_size:
            if self.sampler:
                parts.append(self._checked(np.asarray(self.sampler(epoch, random)), is_trained_on, epoch))
            else:
                parts.append(random.permutation(rows) if self.shuffle else rows)
            length += len(parts[-1])
        return np.concatenate(parts).astype(np.int64)

    def _usable(self, rows: np.ndarray) -> np.ndarray:
        return self.split.labelled(rows) if self.labels_only else rows

    def _checked(self, rows: np.ndarray, is_trained_on: np.ndarray, epoch: int) -> np.ndarray:
        are_rows = rows.ndim == 1 and rows.dtype.kind in "iu" and np.all((rows >= 0) & (rows < len(self.split)))
        if not are_rows or not is_trained_on[rows].all() or not len(usable := self._usable(rows)):
            also = ", with a labelled one among them" * (len(self._usable(self.rows)) < len(self.rows))
            raise InputError(
                f"for epoch {epoch}, the sampler gives {np.array2string(rows, threshold=6)}. Give one or more "
                f"numbers from rows.train{also}."
            )
        return usable
