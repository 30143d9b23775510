"""Which rows make up each epoch, and in which order."""

from dataclasses import dataclass

import numpy as np

from ..base.errors import InputError
from ..contracts import Plan, Sampler, Split, Stream

# A sampler that draws unlabelled examples too may miss a few labelled ones many times in a row.
MAX_CALLS_WITHOUT_A_LABEL = 1000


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
                parts.append(self._sampled(self.sampler, epoch, random, is_trained_on))
            else:
                parts.append(random.permutation(rows) if self.shuffle else rows)
            length += len(parts[-1])
        return np.concatenate(parts).astype(np.int64)

    def _usable(self, rows: np.ndarray) -> np.ndarray:
        return self.split.labelled(rows) if self.labels_only else rows

    def _sampled(
        self, sampler: Sampler, epoch: int, random: np.random.RandomState, is_trained_on: np.ndarray
    ) -> np.ndarray:
        for _ in range(MAX_CALLS_WITHOUT_A_LABEL):
            rows = np.asarray(sampler(epoch, random))
            are_rows = rows.ndim == 1 and rows.dtype.kind in "iu" and np.all((rows >= 0) & (rows < len(self.split)))
            if not are_rows or not len(rows) or not is_trained_on[rows].all():
                break
            if len(usable := self._usable(rows)):
                return usable
        also = ", with a labelled one among them" if len(self._usable(self.rows)) < len(self.rows) else ""
        raise InputError(
            f"for epoch {epoch}, the sampler gives {np.array2string(rows, threshold=6)}. Give one or more numbers "
            f"from rows.train{also}."
        )
