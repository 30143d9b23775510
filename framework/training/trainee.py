"""One run in the loop, which logs, evaluates and saves itself. Only the chief's has a reporter and writes."""

import contextlib
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ..assembly.experiment import Experiment
from ..base.console import log
from ..base.errors import DivergedError, InputError, StillhouseError, Stopped, within
from ..base.files import digest, write_json
from ..base.secrets import without_secrets
from ..data.leaks import describe_splits
from ..engine.learner import Learner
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
from .stopwatch import Stopwatch


class Trainee:
    """`about_teacher` gives further entries of the summary. A `title` tells the run from others on the console."""

    def __init__(
        self,
        experiment: Experiment,
        run: OpenRun,
        learner: Learner,
        checkpoint: Checkpoint | None,
        stop_at_step: int | None,
        about_teacher: Callable[[dict[str, Any]], dict[str, Any]],
        title: str = "",
    ) -> None:
        self._experiment, self._run, self.folder, self.learner = experiment, run, run.folder, learner
        self.settings, self._plan, self._cluster = experiment.settings, experiment.plan, experiment.cluster
        self._about_teacher, self._title, self._to_restore = about_teacher, title, checkpoint
        self.progress = checkpoint.progress if checkpoint else Progress()
        self.last_step = self._plan.total_steps if stop_at_step is None else min(stop_at_step, self._plan.total_steps)
        self._saved_step = checkpoint.progress.step if checkpoint else None
        self._last_line = (self.progress.step, self.progress.train_seconds)
        self._reporter: Reporter | None = None
        self._tracking: Tracking | None = None
        self.input_wait, self._evaluated = InputWait(), EvaluatedArrays(experiment, learner.store)
        self.has_joined = False
        # Once it has ended, it has one of these.
        self.summary: dict[str, Any] | None = None
        self.divergence: DivergedError | None = None

    # Its life

    def join(self, stopwatch: Stopwatch) -> None:
        """The loop has reached this run's step."""
        if checkpoint := self._to_restore:
            self.learner.store.restore(checkpoint.groups, by_position=not self._run.changes)
            self.learner.forget_divergence()
            if self._experiment.order.reads_memory and "sampler" in checkpoint.groups:
                self._experiment.order.resume(self._epoch_of_last_step, checkpoint.groups["sampler"]["rows"])
        self._stopwatch, self._timed_until, self._to_restore = stopwatch, stopwatch.read(), None
        self.input_wait.forget()
        on_chief(self._start_reporting)
        self.has_joined = True

    @property
    def has_ended(self) -> bool:
        return self.has_joined and (bool(self.divergence) or self._is_done or self.progress.step >= self.last_step)

    def conclude(self) -> None:
        if self.divergence:
            self.close(self.divergence)
            return
        if self._is_done:
            about_teacher = self._about_teacher(self.progress.latest or {})
            self.summary = on_chief(lambda: self._run.finish(self._write_results() | about_teacher))
        else:
            log.info("Stopped at step %d of %d, as asked.", self.progress.step, self._plan.total_steps)
            self.summary = {"steps": self.progress.step, "workdir": str(self.folder.path)}
        self.close(None)

    def close(self, error: BaseException | None) -> None:
        """The folder must stay locked until this has returned, since a checkpoint may still be under way."""
        with contextlib.suppress(StillhouseError):
            self._run.finish_saving()
        reporter, tracking, self._reporter, self._tracking = self._reporter, self._tracking, None, None
        if reporter:
            reporter.close()
        if tracking and isinstance(error, Exception) and not isinstance(error, Stopped):
            tracking.end("fail", without_secrets(str(error)))
        elif tracking:
            tracking.end("finish", self.summary if self._is_done else None)

    @property
    def _is_done(self) -> bool:
        return self.progress.step == self._plan.total_steps or self._is_out_of_patience(self.progress.stale_epochs)

    def _is_out_of_patience(self, stale_epochs: int) -> bool:
        return 0 < self.settings.patience <= stale_epochs

    @property
    def _epoch_of_last_step(self) -> int:
        return (self.progress.step - 1) // self._plan.steps_per_epoch

    def _write_results(self) -> dict[str, Any]:
        """Writes the model, and returns the summary."""
        experiment, student, state = self._experiment, self._experiment.student, self._checkpoint()
        save_network(student, state.evaluated_arrays, self.folder.model_file, self.folder)
        for evaluator in experiment.evaluation.evaluators.values():
            for name, value in evaluator.files(self.progress.latest or {}).items():
                write_json(self.folder.path / name, value)
        macs = None
        with contextlib.suppress(InputError):
            macs = student.count_macs(experiment.dataset.image_shape)
        return {
            "steps": self.progress.step,
            "final": self.progress.latest,
            "best": self.progress.best,
            "splits": describe_splits(experiment.dataset, experiment.validation_split, experiment.rows),
            "parameters": student.parameters,
            "all_parameters": student.all_parameters,
            "macs": macs,
            "train_seconds": self.progress.train_seconds,
            "weights_sha256": digest(*state.groups["model"].values()),
        }

    def _start_reporting(self) -> None:
        settings = self._run.identity.settings
        self._reporter = Reporter(self.folder, self.progress, self._plan.total_steps, settings, self._title)
        self._tracking = Tracking(self._experiment.trackers, self.folder, settings)

    # Between steps

    def begin_epoch_if_due(self) -> None:
        """For a sampler that reads the loss's memory."""
        epoch, steps_done = divmod(self.progress.step, self._plan.steps_per_epoch)
        if not steps_done:
            with within(f"the sampler {self.settings.sampler and self.settings.sampler['name']}"):
                self._experiment.order.begin(epoch, self.learner.store.memory.to_arrays())

    def count_step(self) -> None:
        self.progress.step += 1
        if self._reporter:
            self._reporter.advance()

    def log_if_due(self) -> None:
        if self.progress.step % self.settings.log_every_steps == 0 or self.progress.step == self._plan.total_steps:
            self._log()
        self._keep_snapshot_if_due()

    def wants_save(self, seconds_since_last: float) -> bool:
        """The next save reports the failure of the last one, to all workers."""
        return 0 < self.settings.checkpoint_every_seconds <= seconds_since_last or self._run.has_failed_to_save

    def save_if_due(self) -> None:
        if (interval := self.settings.checkpoint_every_steps) and self.progress.step % interval == 0:
            self.save()

    def save_and_wait(self) -> None:
        self.save()
        on_chief(self._run.finish_saving)

    def save_on_stopping(self) -> None:
        if self._saved_step != self.progress.step:
            self.save(is_urgent=True)  # Estimating statistics takes time that a job which is ending may not have.
            self.save(again=True)
        on_chief(self._run.finish_saving)
        log.info("Saved step %d in %s.", self.progress.step, self.folder.path)

    def catch_up(self) -> None:
        """Waits for the device, books the time since the last call as training, and refuses to continue from a NaN."""
        with self._cluster.watching_peers():
            diverged_at = self.learner.diverged_at()
        before, self._timed_until = self._timed_until, self._stopwatch.read()
        self.progress.train_seconds += self._timed_until - before
        if diverged_at:
            self._diverge(diverged_at, "loss or the weights")

    def _diverge(self, step: int, what: str) -> None:
        on_chief(self._run.finish_saving)
        on_chief(lambda: write_json(self.folder.divergence_file, {"step": step}))
        raise DivergedError(
            f"the {what} became non-finite at step {step}. The checkpoint of step {self._saved_step} is kept in "
            f"{self.folder.checkpoints}. Try a lower learning rate, a warm-up or clip_norm."
        )

    def _log(self) -> None:
        self.catch_up()
        sums = self.learner.store.take_metric_sums()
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
        line["input_wait"] = self.input_wait.share_of(seconds)
        self._report("train", line | {"replicas": self._cluster.replicas})

    def _report(self, split: str, values: Line) -> None:
        if self._reporter and self._tracking:
            step = self.progress.step
            line = {"step": step, "epoch": step / self._plan.steps_per_epoch, "split": split} | values
            self._reporter.write(line)
            self._tracking.send("write", line)

    def evaluate_if_due(self) -> None:
        progress = self.progress
        evaluated_step = progress.latest["step"] if progress.latest else 0
        if progress.step % self._plan.steps_per_epoch or progress.step == evaluated_step:
            return
        self.catch_up()
        with self._stopwatch.shared_by(0):
            is_last = progress.step == self._plan.total_steps
            result = self._evaluate(is_interim=not is_last)
            stale_epochs = self._stale_epochs_after(result)
            if self._is_out_of_patience(stale_epochs) and not is_last:
                log.info("The validation accuracy has not risen for %d epoch(s), so the run ends.", stale_epochs)
                result = self._evaluate(is_interim=False)
        self._record_evaluation(result, stale_epochs)
        self.save(again=True)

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
        step, interval = self.progress.step, self.settings.keep_every_epochs * self._plan.steps_per_epoch
        # The tolerance keeps a fractional interval from missing the last step by rounding.
        if interval and (step + 1e-6) // interval > (step - 1 + 1e-6) // interval:
            self.catch_up()
            epoch, extra_steps = divmod(step, self._plan.steps_per_epoch)
            name = f"epoch_{epoch:04d}" + (f"_step_{extra_steps:06d}" if extra_steps else "")
            path = self.folder.snapshots / f"{name}.keras"
            student = self._experiment.student
            on_chief(lambda: save_network(student, self._checkpoint().evaluated_arrays, path, self.folder))

    def _checkpoint(self, is_urgent: bool = False) -> Checkpoint:
        groups = self.learner.store.to_arrays()
        return Checkpoint(self.progress, groups | ({} if is_urgent else self._evaluated(groups, self.progress.step)))

    def save(self, again: bool = False, is_urgent: bool = False) -> None:
        if self._saved_step == self.progress.step and not again:
            return
        self.catch_up()

        def write() -> None:
            self._run.finish_saving()  # First, so that the host never holds two copies of the state.
            try:
                checkpoint = self._checkpoint(is_urgent)
            except InputError:  # The estimate has met a bad image, which the next evaluation will name.
                checkpoint = self._checkpoint(is_urgent=True)
            checkpoint.groups["memory"] = self.learner.store.memory.to_arrays()
            if self._experiment.order.reads_memory and self.progress.step:
                checkpoint.groups["sampler"] = {"rows": self._experiment.order(self._epoch_of_last_step)}
            self._run.begin_saving(checkpoint)

        on_chief(write)
        self._saved_step = self.progress.step
