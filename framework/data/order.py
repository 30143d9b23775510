"""Which rows make up each epoch, and in which order."""

import functools
import inspect
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from ..base.errors import InputError, suggest
from ..contracts import Plan, Sampler, Split, Stream

# A sampler that draws unlabelled examples too may miss a few labelled ones many times in a row.
MAX_CALLS_WITHOUT_A_LABEL = 1000


class _Memory(dict[str, np.ndarray]):
    def __missing__(self, name: str) -> np.ndarray:
        raise InputError(f"it reads '{name}', which is not in the loss's memory. {suggest(name, self)}")


@dataclass(eq=False)
class Order:
    split: Split
    rows: np.ndarray
    plan: Plan
    sampler: Sampler | None
    shuffle: bool
    labels_only: bool
    # The loss's tables before training.
    initial_memory: Mapping[str, np.ndarray]

    def __post_init__(self) -> None:
        self.reads_memory = self.sampler is not None and "memory" in inspect.signature(self.sampler).parameters
        self._without_training = functools.lru_cache(maxsize=2)(lambda epoch: self._drawn(epoch, self.initial_memory))
        self._current: dict[int, np.ndarray] = {}

    def __call__(self, epoch: int) -> np.ndarray:
        """Where the sampler reads the memory, a training must first `begin` or `resume` the epoch."""
        return self._current[epoch] if epoch in self._current else self._without_training(epoch)

    def begin(self, epoch: int, memory: Mapping[str, np.ndarray]) -> None:
        self.resume(epoch, self._drawn(epoch, memory))

    def resume(self, epoch: int, rows: np.ndarray) -> None:
        """The epoch before stays known, for a checkpoint between the two."""
        self._current = {each: own for each, own in self._current.items() if each == epoch - 1} | {epoch: rows}

    def _drawn(self, epoch: int, memory: Mapping[str, np.ndarray]) -> np.ndarray:
        random, length = np.random.RandomState([self.plan.seed, Stream.ORDER, epoch]), 0
        rows, parts = self._usable(self.rows), []
        is_trained_on = np.bincount(self.rows, minlength=len(self.split)) > 0
        sampler = self.sampler
        if sampler and self.reads_memory:
            sampler = functools.partial(
                sampler, memory=_Memory({name: np.array(each) for name, each in memory.items()})
            )
        while length < self.plan.steps_per_epoch * self.plan.batch_size:
            if sampler:
                parts.append(self._sampled(sampler, epoch, random, is_trained_on))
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
