"""The contracts of evaluators and trackers. Neither can change what a run trains."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np


class Classify(Protocol):
    def __call__(self, images: np.ndarray, by: str = "student") -> np.ndarray:
        """Logits [images, classes]. `by="teacher"` gives the teachers' mean, to a plugin that asks for `teacher`."""


def _the_means(means: Mapping[str, np.ndarray]) -> Mapping[str, Any]:
    return means


@dataclass(frozen=True)
class Evaluator:
    """Adds keys to every evaluation on the test split.

    `measure(classify, images, labels)` gets a batch as NumPy arrays, and returns named values [images, ...]. It may
    run on several threads at once. `finish` turns their means over the whole split into the numbers to report.
    A costly one may set `skips_interim`, and is then left out of a training's evaluations before the last.
    """

    measure: Callable[[Classify, np.ndarray, np.ndarray], Mapping[str, np.ndarray]]
    finish: Callable[[Mapping[str, np.ndarray]], Mapping[str, Any]] = _the_means
    skips_interim: bool = False


@dataclass(frozen=True)
class TrackedRun:
    # Random, and the same on every resume.
    id: str
    folder: Path
    # Every setting that affects the result, by dotted key.
    settings: Mapping[str, Any]


class Tracker(ABC):
    """Watches a run from a thread of the chief. A `start` or a `write` that raises is tried again later."""

    @abstractmethod
    def start(self, run: TrackedRun) -> None:
        """Called at the start and on every resume."""

    @abstractmethod
    def write(self, line: Mapping[str, Any]) -> None:
        """Gets each line of metrics.jsonl. After a kill, those since the last checkpoint come again."""

    def finish(self, summary: Mapping[str, Any] | None) -> None:  # noqa: B027
        """Called when the process is done with the run. A run that has not finished has no summary."""

    def fail(self, error: str) -> None:
        """Called in place of `finish` when the run has diverged or crashed."""
        self.finish(None)
