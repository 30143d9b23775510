"""The outer loop: it takes steps for a list of runs that see the same batches. An ordinary run is a list of one.

A compiler may round one run's arithmetic differently in other company. So who is in the step depends on the step's
number alone, and not on where the runs were killed: a run that is ahead is carried along until the others reach its
checkpoint, and one that has ended leaves at the end of an epoch, once the others have saved.
"""

import contextlib
import time
from collections.abc import Callable, Iterable, Sequence

import tensorflow as tf

from ..base import stopping
from ..base.errors import DivergedError, Stopped
from ..data.batches import Batches, ReplicaBatch
from ..engine.step import Step
from .profiling import Profiler
from .stopwatch import Stopwatch
from .trainee import Trainee


class Loop:
    """Every worker runs one, in lockstep."""

    def __init__(self, runs: Sequence[Trainee], batches: Batches) -> None:
        self._runs, self._batches, self._cluster = list(runs), batches, batches.cluster
        self._step, self._stopwatch = Step([run.learner for run in runs]), Stopwatch()
        self._votes: tf.Tensor | None = None
        self._voted_to_save_at = time.monotonic()

    def run(self) -> None:
        """Takes each run to its end, or raises Stopped with each one's checkpoint at the step that it has reached."""
        try:
            while self._runs:
                self._admit(step := min(run.progress.step for run in self._runs))
                if not any(run.has_ended for run in self._runs):
                    self._train(step)
                self._dismiss_those_that_have_ended()
        except Stopped:
            self._for_each(Trainee.save_on_stopping)
            if not all(run.divergence for run in self._runs):
                raise

    def _admit(self, step: int) -> None:
        if newcomers := [run for run in self._runs if not run.has_joined and run.progress.step == step]:
            with self._stopwatch.shared_by(0):
                for run in newcomers:
                    run.join(self._stopwatch)
                self._for_each(Trainee.save, newcomers)
                self._cluster.stop_if_asked()
                # A stop may have come between an epoch's last step and its evaluation.
                self._for_each(Trainee.evaluate_if_due, newcomers)

    def _dismiss_those_that_have_ended(self) -> None:
        if any(run.has_ended for run in self._runs):
            self._for_each(Trainee.save_and_wait)
            for run in [run for run in self._runs if run.has_ended]:
                run.conclude()
                self._runs.remove(run)
            if self._runs:
                self._step = Step([run.learner for run in self._runs])

    def _train(self, step: int) -> None:
        """Until a run can leave, or until the sampler needs the memory."""
        runs, steps_per_epoch = self._runs, self._batches.plan.steps_per_epoch
        until = last_step = max(run.last_step for run in runs)
        if self._batches.order.reads_memory:
            runs[0].begin_epoch_if_due()
            until = min(last_step, (step // steps_per_epoch + 1) * steps_per_epoch)
        traced = runs[0].settings.profile_steps if self._cluster.is_chief else ()
        profiler = Profiler(traced, runs[0].folder.path, self._step.wait)
        batches = self._batches.between(step, until)
        timed: Iterable[list[ReplicaBatch]] = batches
        for run in runs:
            timed = run.input_wait.timing(timed, len(runs))
        with contextlib.closing(batches), contextlib.closing(profiler), self._stopwatch.shared_by(len(runs)):
            for shares in timed:
                stop, save = profiler.run(step + 1, self._take_step, shares, step)
                step += 1
                self._for_each(Trainee.count_step)
                self._for_each(Trainee.log_if_due)
                if stop and step < last_step:
                    self._cluster.stop_if_asked()
                self._for_each(Trainee.evaluate_if_due)
                self._for_each(Trainee.save if save else Trainee.save_if_due)
                self._admit(step)
                ended = [run.has_ended for run in runs]
                if all(ended) or (any(ended) and step % steps_per_epoch == 0):
                    break
            self._for_each(Trainee.catch_up)

    def _take_step(self, shares: list[ReplicaBatch], step: int) -> tuple[bool, bool]:
        """Returns whether the workers agree to stop, and to save."""
        now = time.monotonic()
        wants_save = self._cluster.is_chief and any(run.wants_save(now - self._voted_to_save_at) for run in self._runs)
        if wants_save:
            self._voted_to_save_at = now
        wishes = (bool(stopping.reason()), wants_save) if self._cluster.size > 1 else ()
        with self._cluster.watching_peers():
            earlier, self._votes = self._votes, self._step(shares, step, wishes)
            if self._cluster.size == 1:
                return bool(stopping.reason()), wants_save
            # The step before this one has long finished, so reading its votes leaves the device busy.
            stop, save = (False, False) if earlier is None else earlier.numpy() > 0
        return stop, save

    def _for_each(self, act: Callable[[Trainee], None], among: Sequence[Trainee] | None = None) -> None:
        """For the runs that are training. One that diverges leaves the others going."""
        for run in among or self._runs:
            if run.has_joined and not run.divergence:
                try:
                    act(run)
                except DivergedError as error:
                    run.divergence = error
