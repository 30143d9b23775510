"""The time that runs have spent on training steps."""

import contextlib
import time
from collections.abc import Iterator


class Stopwatch:
    """Runs that train together each get an equal share of the time."""

    def __init__(self) -> None:
        self._seconds, self._since, self._runs = 0.0, time.monotonic(), 0

    def read(self) -> float:
        now = time.monotonic()
        self._seconds += (now - self._since) / self._runs if self._runs else 0.0
        self._since = now
        return self._seconds

    @contextlib.contextmanager
    def shared_by(self, runs: int) -> Iterator[None]:
        """With 0 it stands still."""
        self.read()
        before, self._runs = self._runs, runs
        try:
            yield
        finally:
            self.read()
            self._runs = before
