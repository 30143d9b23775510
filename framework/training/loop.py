"""The outer loop: train until a given step, and log, evaluate and save on the way."""

import contextlib
import math
import time
from typing import Any

import numpy as np
import tensorflow as tf

from ..assembly.experiment import Experiment
from ..base import stopping
from ..base.console import log
from ..base.errors import DivergedError, InputError, StillhouseError, Stopped
from ..base.files import digest, write_json
from ..data.batches import Share
from ..data.leaks import describe_splits
from ..engine.loss_checks import LABELLED_SHARE
from ..hardware.cluster import on_chief
from ..nets.network import Network
from ..run.open_run import OpenRun
from ..storage.checkpoints import Checkpoint, Progress, module_arrays
from ..storage.reporting import Line, Reporter
from ..storage.run_networks import save_network
from ..storage.tracking import Tracking
from .evaluated import EvaluatedArrays
from .input_wait import InputWait
from .profiling import Profiler


class Loop:
    """Every worker runs one, in lockstep. Only the chief's has a reporter and writes."""

    def __init__(self, experiment: Experiment, run: OpenRun, checkpoint: Checkpoint | None) -> None:
        self._experiment, self._run, self._folder = experiment, run, run.folder
        self._settings, self._plan, self._cluster = experiment.settings, experiment.plan, experiment.cluster
        self._step = experiment.make_step()
        self.progress = checkpoint.progress if checkpoint else Progress()
        if checkpoint:
            self._step.store.restore(checkpoint.groups, by_position=not run.changes)
        self._saved_step = checkpoint.progress.step if checkpoint else None
        self._reporter: Reporter | None = None
        self._tracking: Tracking | None = None
        self._input_wait, self._evaluated = InputWait(), EvaluatedArrays(experiment, self._step.store)
        self._votes: tf.Tensor | None = None
        self._timed_from = self._voted_to_save_at = time.monotonic()
        self._last_line = (self.progress.step, self.progress.train_seconds)

    @property
    def is_done(self) -> bool:
        return self.progress.step == self._plan.total_steps or self._is_out_of_patience(self.progress.stale_epochs)

    def _is_out_of_patience(self, stale_epochs: int) -> bool:
        return 0 < self._settings.patience <= stale_epochs

    def run(self, last_step: int) -> None:
        """Ends with a checkpoint at `last_step`, or raises Stopped with one at the step that it reached."""
        try:
            on_chief(self._start_reporting)
            self._save()
            self._cluster.stop_if_asked()
            self._evaluate_if_due()  # A stop may have come between an epoch's last step and its evaluation.
            if not self.is_done:
                self._train(last_step)
            self._save()
            on_chief(self._run.finish_saving)
        except Stopped:
            if self._saved_step != self.progress.step:
                self._save(is_urgent=True)  # Estimating statistics takes time that a job which is ending may not have.
                self._save(again=True)
            on_chief(self._run.finish_saving)
            log.info("Saved step %d in %s.", self.progress.step, self._folder.path)
            raise
        finally:
            # After another error too, the folder must stay locked until nothing writes to it.
            with contextlib.suppress(StillhouseError):
                self._run.finish_saving()
            if self._reporter:
                self._reporter.close()

    def close(self, method: str, outcome: Any) -> None:
        """Tells the trackers, by their `finish` or their `fail`."""
        if self._tracking:
            self._tracking.end(method, outcome)

    def finish(self) -> dict[str, Any]:
        """Writes the model, and returns the summary."""
        experiment, student, state = self._experiment, self._experiment.student, self._checkpoint()
        save_network(student, state.evaluated_arrays, self._folder.model_file, self._folder)
        for evaluator in experiment.evaluation.evaluators.values():
            for name, value in evaluator.files(self.progress.latest or {}).items():
                write_json(self._folder.path / name, value)
        macs = None
        with contextlib.suppress(InputError):
            macs = student.count_macs(experiment.dataset.image_shape)
        return {
            "steps": self.progress.step,
            "final": self.progress.latest,
            "best": self.progress.best,
            "splits": describe_splits(experiment.dataset, experiment.validation_split, experiment.rows),
            "parameters": student.parameters,
            "macs": macs,
            "train_seconds": self.progress.train_seconds,
            "weights_sha256": digest(*state.groups["model"].values()),
        }

    def _start_reporting(self) -> None:
        settings = self._run.identity.settings
        self._reporter = Reporter(self._folder, self.progress, self._plan.total_steps, settings)
        self._tracking = Tracking(self._experiment.trackers, self._folder, settings)

    def _train(self, last_step: int) -> None:
        progress, settings = self.progress, self._settings
        profiler = Profiler(
            settings.profile_steps if self._cluster.is_chief else (), self._folder.path, self._step.diverged_at
        )
        batches = self._experiment.batches.between(progress.step, last_step)
        with contextlib.closing(batches), contextlib.closing(profiler):
            self._timed_from = time.monotonic()
            for shares in self._input_wait.timing(batches):
                stop, save = profiler.run(progress.step + 1, self._take_step, shares)
                progress.step += 1
                if self._reporter:
                    self._reporter.advance()
                if progress.step % settings.log_every_steps == 0 or progress.step == self._plan.total_steps:
                    self._log()
                self._keep_snapshot_if_due()
                if stop and progress.step < last_step:
                    self._cluster.stop_if_asked()
                self._evaluate_if_due()
                if save or (settings.checkpoint_every_steps and progress.step % settings.checkpoint_every_steps == 0):
                    self._save()
                if self.is_done:
                    break

    def _take_step(self, shares: list[Share]) -> tuple[bool, bool]:
        """Returns whether the workers agree to stop, and to save."""
        now, interval = time.monotonic(), self._settings.checkpoint_every_seconds
        # The next save reports the failure of the last one, to all workers.
        is_due = 0 < interval <= now - self._voted_to_save_at or self._run.has_failed_to_save
        wants_save = self._cluster.is_chief and is_due
        if wants_save:
            self._voted_to_save_at = now
        wishes = (bool(stopping.reason()), wants_save) if self._cluster.size > 1 else ()
        with self._cluster.watching_peers():
            earlier, self._votes = self._votes, self._step(shares, self.progress.step, wishes)
            if self._cluster.size == 1:
                return bool(stopping.reason()), wants_save
            # The step before this one has long finished, so reading its votes leaves the device busy.
            stop, save = (False, False) if earlier is None else earlier.numpy() > 0
        return stop, save

    def _catch_up(self) -> None:
        """Waits for the device, books the time since the last call as training, and refuses to go on from a NaN."""
        with self._cluster.watching_peers():
            diverged_at = self._step.diverged_at()
        now = time.monotonic()
        self.progress.train_seconds += now - self._timed_from
        self._timed_from = now
        if diverged_at:
            self._diverge(diverged_at, "loss or the weights")

    def _diverge(self, step: int, what: str) -> None:
        on_chief(self._run.finish_saving)
        on_chief(lambda: write_json(self._folder.divergence_file, {"step": step}))
        raise DivergedError(
            f"the {what} became non-finite at step {step}. The checkpoint of step {self._saved_step} is kept in "
            f"{self._folder.checkpoints}. Try a lower learning rate, a warm-up or clip_norm."
        )

    def _log(self) -> None:
        self._catch_up()
        sums = self._step.store.take_tally()
        updates, skipped = sums.pop("updates"), sums.pop("skipped")
        line: Line = {name: total / updates for name, total in sums.items()}
        if line.get(LABELLED_SHARE):
            line["accuracy"] /= line[LABELLED_SHARE]
        elif LABELLED_SHARE in line:
            del line["accuracy"]
        if not line.get("regularisation"):
            line.pop("regularisation", None)
        if self._plan.precision == "float16":
            line["skipped"] = round(skipped)
        else:
            del line["loss_scale"]
        before, self._last_line = self._last_line, (self.progress.step, self.progress.train_seconds)
        steps, seconds = np.subtract(self._last_line, before).tolist()
        line["examples_per_second"] = steps * self._plan.batch_size / seconds
        line["input_wait"] = self._input_wait.share_of(seconds)
        self._report("train", line | {"replicas": self._cluster.replicas})

    def _report(self, split: str, values: Line) -> None:
        if self._reporter and self._tracking:
            step = self.progress.step
            line = {"step": step, "epoch": step / self._plan.steps_per_epoch, "split": split} | values
            self._reporter.write(line)
            self._tracking.send("write", line)

    def _evaluate_if_due(self) -> None:
        progress = self.progress
        evaluated_step = progress.latest["step"] if progress.latest else 0
        if progress.step % self._plan.steps_per_epoch or progress.step == evaluated_step:
            return
        self._catch_up()
        try:
            is_last = progress.step == self._plan.total_steps
            result = self._evaluate(is_interim=not is_last)
            stale_epochs = self._stale_epochs_after(result)
            if self._is_out_of_patience(stale_epochs) and not is_last:
                log.info("The validation accuracy has not risen for %d epoch(s), so the run ends.", stale_epochs)
                result = self._evaluate(is_interim=False)
        finally:
            self._timed_from = time.monotonic()
        self._record_evaluation(result, stale_epochs)
        self._save(again=True)

    def _evaluate(self, is_interim: bool) -> dict[str, Any]:
        groups, loss = self._checkpoint().evaluated, self._experiment.method.loss
        others = {
            name: self._experiment.inference.classifier(Network(loss.modules[name]), module_arrays(groups, name))
            for name in loss.classifiers
        }
        return self._experiment.evaluate(groups["model"], groups.get("ema"), groups.get("teacher"), others, is_interim)

    def _stale_epochs_after(self, result: dict[str, Any]) -> int:
        """Patience does not run out while an optimizer's average has yet to begin."""
        best = (self.progress.best or {}).get("validation_accuracy", -1)
        awaits_average = self._experiment.optimizer.evaluated and not self._evaluated.are_the_optimizers
        return 0 if result.get("validation_accuracy", 1) > best or awaits_average else self.progress.stale_epochs + 1

    def _record_evaluation(self, result: dict[str, Any], stale_epochs: int) -> None:
        progress = self.progress
        numbers = {key: value for key, value in result.items() if not isinstance(value, list)}
        if not all(map(math.isfinite, numbers.values())):
            self._diverge(progress.step, "evaluation loss")
        if self._is_out_of_patience(stale_epochs) and self._last_line[0] < progress.step:
            self._log()
        self._report("eval", numbers)
        progress.latest, progress.stale_epochs = result | {"step": progress.step}, stale_epochs
        if result.get("validation_accuracy", math.inf) >= (progress.best or {}).get("validation_accuracy", 0):
            progress.best = progress.latest

    def _keep_snapshot_if_due(self) -> None:
        step, interval = self.progress.step, self._settings.keep_every_epochs * self._plan.steps_per_epoch
        # The tolerance keeps a fractional interval from missing the last step by rounding.
        if interval and (step + 1e-6) // interval > (step - 1 + 1e-6) // interval:
            self._catch_up()
            epoch, extra_steps = divmod(step, self._plan.steps_per_epoch)
            name = f"epoch_{epoch:04d}" + (f"_step_{extra_steps:06d}" if extra_steps else "")
            path = self._folder.snapshots / f"{name}.keras"
            student = self._experiment.student
            on_chief(lambda: save_network(student, self._checkpoint().evaluated_arrays, path, self._folder))

    def _checkpoint(self, is_urgent: bool = False) -> Checkpoint:
        groups = self._step.store.to_arrays()
        return Checkpoint(self.progress, groups | ({} if is_urgent else self._evaluated(groups, self.progress.step)))

    def _save(self, again: bool = False, is_urgent: bool = False) -> None:
        if self._saved_step == self.progress.step and not again:
            return
        self._catch_up()

        def write() -> None:
            self._run.finish_saving()  # First, so that the host never holds two copies of the state.
            try:
                checkpoint = self._checkpoint(is_urgent)
            except InputError:  # The estimate has met a bad image, which the next evaluation will name.
                checkpoint = self._checkpoint(is_urgent=True)
            checkpoint.groups["memory"] = self._step.store.memory.to_arrays()
            self._run.begin_saving(checkpoint)

        on_chief(write)
        self._saved_step = self.progress.step
