"""The modes that train and check. `source` is the experiment file that a config came from."""

from pathlib import Path
from typing import Any, cast

import keras

from ..assembly.experiment import Experiment
from ..assembly.vetting import Sample
from ..base.cache import dry_run
from ..base.console import log
from ..base.errors import InputError, Stopped
from ..base.secrets import without_secrets
from ..contracts import Dataset
from ..hardware.cluster import on_chief
from ..run.finding import TRAINING
from ..run.lifecycle import Job, Runnable, as_experiment, checked_run, command, run_job
from ..run.open_run import OpenRun
from ..storage.stored_network import StoredNetwork
from ..training.loop import Loop
from ..training.profiling import check_profile_steps


@command()
def train(
    config: Runnable,
    workdir: str | Path | None = None,
    *,
    dataset: Dataset | None = None,
    student: keras.Model | StoredNetwork | None = None,
    teacher: keras.Model | StoredNetwork | None = None,
    stop_at_step: int | None = None,
    source: str | None = None,
    accept_code_change: bool = False,
) -> dict[str, Any]:
    """Trains, or resumes what `workdir` holds, and returns the run's summary, which names its `workdir`.

    A `dataset`, a `student` and a `teacher` that are in memory take the place of the config's. The models are copied,
    so the student's own weights stay as they are. After `stop_at_step` the summary has only `steps` and `workdir`. A
    signal or the time limit raises Stopped, with a checkpoint saved. `accept_code_change` resumes a run whose code
    has changed.
    """
    requested = as_experiment(config, accept_code_change, dataset=dataset, student=student, teacher=teacher)
    return run_job(Training, requested, workdir, source, stop_at_step)


@command()
@dry_run()
def check(
    config: Runnable, workdir: str | Path | None = None, *, source: str | None = None, accept_code_change: bool = False
) -> dict[str, Any]:
    """Validates the config, the data and the workdir, writes nothing, and returns the config and the plan."""
    run, _ = checked_run(Training, as_experiment(config, accept_code_change), workdir, source)
    plan = _describe(run.experiment) | {"workdir": str(run.folder.path), "code_changes": run.changes}
    return {"config": run.experiment.config, "plan": plan}


class Training(Job):
    kind = TRAINING

    def __init__(self, experiment: Experiment, checks_inputs: bool) -> None:
        self._experiment, self._checks_inputs, settings = experiment, checks_inputs, experiment.settings
        if checks_inputs:
            experiment.check_inputs()
        experiment.try_parts()
        _ = experiment.trackers  # A tracker that cannot be made stops the run here.
        check_profile_steps(settings.profile_steps, experiment.plan.total_steps)
        self._teacher_scores = self._score_teachers(is_prepared=False)
        # One experiment file serves a search and its fine-tuning, so --mode=prune is easily forgotten.
        initial = experiment.initial_network
        if checks_inputs and settings.pruner and not (initial and initial.stored.cut_from):
            raise InputError(
                "a pruner is set, but init_from has not been pruned. Search first, with --mode=prune, or train it as "
                "it is, with --config.pruner=none."
            )

    def work(self, run: OpenRun, stop_at_step: int | None) -> dict[str, Any]:
        experiment, total = self._experiment, self._experiment.plan.total_steps
        experiment.prepare_teacher()
        with experiment.cluster.together():
            accuracies = self._teacher_scores or self._score_teachers(is_prepared=True)
        models = {"": experiment.student.model} | {
            name: experiment.method.loss.modules[name] for name in experiment.method.loss.classifiers
        }
        architectures = {run.folder.architecture_of(name): model.to_json() for name, model in models.items()}
        checkpoint = run.start(experiment.student_as_stored(), architectures)
        log.info("%s: %s", run.folder.path, ", ".join(f"{key} {value}" for key, value in _describe(experiment).items()))
        if unlabelled := len(experiment.rows.train) - len(experiment.data.labelled_rows):
            is_unused = experiment.method.loss.labels_only
            use = "The loss has no use for them, so the labelled ones fill its epochs." if is_unused else ""
            log.info("%d of the %d training examples are unlabelled. %s", unlabelled, len(experiment.rows.train), use)
        if checkpoint:
            log.info("Resuming from step %d.", checkpoint.progress.step)
        loop, ending, outcome = Loop(experiment, run, checkpoint), "finish", cast(Any, None)
        try:
            loop.run(total if stop_at_step is None else min(stop_at_step, total))
            if not loop.is_done:
                log.info("Stopped at step %d of %d, as asked.", loop.progress.step, total)
                return {"steps": loop.progress.step, "workdir": str(run.folder.path)}
            scores = {"teacher_accuracy": accuracies} if accuracies else {}
            return (outcome := on_chief(lambda: run.finish(loop.finish() | scores)))
        except Exception as error:
            if not isinstance(error, Stopped):
                ending, outcome = "fail", without_secrets(str(error))
            raise
        finally:
            loop.close(ending, outcome)

    def _score_teachers(self, is_prepared: bool) -> list[float]:
        """Those that are trained for this run can be scored only once they are prepared."""
        experiment, teacher = self._experiment, self._experiment.teacher
        if not teacher or not teacher.vetting or teacher.vetting.trusted != is_prepared:
            return []
        sample = Sample.of_teacher(experiment.teacher_inference, experiment.data.labelled_rows, teacher)
        accuracies = sample.report_accuracies(teacher.vetting)
        if self._checks_inputs:
            sample.refuse_wrong_teachers(teacher.vetting, "teacher.scan=false")
        return accuracies


def _describe(experiment: Experiment) -> dict[str, Any]:
    plan, replicas, micro = experiment.plan, experiment.cluster.replicas, experiment.micro_batch_size
    return {
        "steps": plan.total_steps,
        "steps_per_epoch": plan.steps_per_epoch,
        "replicas": replicas,
        "accumulation": plan.batch_size // micro // replicas,
        "micro_batch_size": micro,
        "parameters": experiment.student.parameters,
        "device": "GPU" if experiment.cluster.has_gpus else "CPU",
        "precision": experiment.precision,
        "xla": "on" if experiment.xla else "off",
    }
