"""What a sweep on this machine says of its progress."""

import collections
import datetime
import time
from collections.abc import Sequence

from framework import log

from .manifest import Run

SECONDS_BETWEEN_LINES, NAMED_RUNS = 60, 2


class Status:
    """The time that is left follows from the steps that all runs together have made since it began."""

    def __init__(self, runs: Sequence[Run], finished: int) -> None:
        self._finished = finished
        self._runs, self._began, self._steps_at_start = runs, time.monotonic(), {run: run.steps_done() for run in runs}
        self._shown_at, self._shown, self._ended = 0.0, list[Run](), dict[Run, int]()

    def show(self, running: list[Run], waiting: list[Run]) -> None:
        """Writes a line when a run has started or ended, and otherwise once a minute."""
        now = time.monotonic()
        if running == self._shown and now - self._shown_at < SECONDS_BETWEEN_LINES:
            return
        self._shown_at, self._shown = now, running
        for run in set(self._runs) - {*running, *waiting, *self._ended}:
            self._ended[run] = run.steps_done()
            log.info("%s, seed %d, %s: %s", run.title, run.seed, run.state(), run.detail())
        steps = {run: run.steps_done() for run in running}
        made = sum(done - self._steps_at_start[run] for run, done in (steps | self._ended).items())
        left = sum(
            (run.stop_at_step or run.steps) - steps.get(run, self._steps_at_start[run]) for run in (*running, *waiting)
        )
        names = "".join(
            f"; {run.title}, seed {run.seed}, at step {steps[run]} of {run.steps}" for run in running[:NAMED_RUNS]
        )
        states = collections.Counter(run.state() for run in self._ended)
        others = "".join(f"{count} {state}, " for state, count in states.items() if state != "finished")
        line = f"{self._finished + states['finished']} done, {others}{len(running)} running, {len(waiting)} left"
        if left and made > 0:
            line += f", about {datetime.timedelta(seconds=round((now - self._began) * left / made))} to go"
        log.info("%s%s.", line, names)
