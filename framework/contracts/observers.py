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


class Probe(Protocol):
    """The evaluated network's mean cross-entropy on labelled `rows` of the training split, as a function of weights.

    It is taken on un-augmented images, in evaluation mode and float32, without weight decay. A vector has all the
    trainable weights, flattened in the model's order. `at` is another such vector to use in place of `weights`.
    """

    weights: np.ndarray

    def loss(self, rows: np.ndarray, at: np.ndarray | None = None) -> float:
        """The mean over the rows."""

    def gradient(self, rows: np.ndarray, at: np.ndarray | None = None) -> np.ndarray:
        """The gradient of that loss."""

    def hessian_times(self, rows: np.ndarray, vector: np.ndarray, at: np.ndarray | None = None) -> np.ndarray:
        """The product of its Hessian and `vector`."""


def _nothing(*_: Any) -> Mapping[str, Any]:
    return {}


def _the_means(means: Mapping[str, np.ndarray]) -> Mapping[str, Any]:
    return means


@dataclass(frozen=True)
class Evaluator:
    """Adds keys to every evaluation.

    `measure(classify, images, labels)` gets a batch of the test split as NumPy arrays, and returns named values
    [images, ...]. It may run on several threads at once. `finish` turns their means over the whole split, or with
    `keeps_rows` all their rows, into the numbers to report. A list among those goes to the summary only.
    `probe` gives further numbers, of the loss's landscape.
    A costly one may set `skips_interim`, and is then left out of a training's evaluations before the last.
    """

    measure: Callable[[Classify, np.ndarray, np.ndarray], Mapping[str, np.ndarray]] = _nothing
    finish: Callable[[Mapping[str, np.ndarray]], Mapping[str, Any]] = _the_means
    skips_interim: bool = False
    keeps_rows: bool = False
    probe: Callable[[Probe], Mapping[str, float]] = _nothing
    # From a training's last evaluation to further files for its folder, as JSON by their names.
    files: Callable[[Mapping[str, Any]], Mapping[str, Any]] = _nothing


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
