"""How much of training's time goes into waiting for the next batch."""

import math
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

from ..base.console import log

Batch = TypeVar("Batch")

LARGE_SHARE = 0.25
# The share is judged over this much training, so a slow start or one slow read does not count as a slow input.
SECONDS_TO_JUDGE = 60.0


class InputWait:
    def __init__(self) -> None:
        self._since_line = 0.0
        self._waited, self._trained, self._seconds_to_judge = 0.0, 0.0, SECONDS_TO_JUDGE

    def timing(self, batches: Iterable[Batch], runs: int = 1) -> Iterator[Batch]:
        """Like the time of training, that of waiting is divided among the `runs` that train together."""
        requested = time.monotonic()
        for batch in batches:
            self._since_line += (time.monotonic() - requested) / runs
            yield batch
            requested = time.monotonic()

    def forget(self) -> None:
        self._since_line = 0.0

    def share_of(self, seconds: float) -> float:
        """Of the `seconds` of training since the last call. It warns once if the share stays large."""
        waited, self._since_line = self._since_line, 0.0
        self._waited, self._trained = self._waited + waited, self._trained + seconds
        if self._trained >= self._seconds_to_judge:
            if self._waited > LARGE_SHARE * self._trained:
                self._seconds_to_judge = math.inf
                log.warning(
                    "Training has waited for its input %.0f%% of the time. Give it more CPU cores, as with Slurm's "
                    "--cpus-per-task, or put the data on a faster disk.",
                    100 * self._waited / self._trained,
                )
            self._waited = self._trained = 0.0
        return waited / seconds
