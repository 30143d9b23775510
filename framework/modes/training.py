"""The modes that train and check. `source` is the experiment file that a config came from."""

import contextlib
import sys
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import keras

from ..assembly.experiment import Experiment
from ..assembly.sharing import batches_for, have_one_teacher, sharing_batches
from ..assembly.vetting import Sample
from ..base.cache import dry_run
from ..base.console import log
from ..base.errors import DivergedError, InputError
from ..contracts import Dataset
from ..engine.learner import Learner
from ..run.finding import TRAINING
from ..run.lifecycle import Job, Runnable, as_experiment, checked_run, command, opened_job
from ..run.open_run import OpenRun
from ..storage.run_folder import RunFolder
from ..storage.stored_network import StoredNetwork
from ..training.loop import Loop
from ..training.profiling import check_profile_steps
from ..training.trainee import Trainee

Outcome = dict[str, Any] | DivergedError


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
    return train_alone(requested, workdir, source, stop_at_step)


def train_alone(
    requested: Experiment,
    workdir: str | Path | None,
    source: str | None = None,
    stop_at_step: int | None = None,
    checks_inputs: bool = True,
) -> dict[str, Any]:
    (outcome,) = _train_all([(requested, workdir)], source, stop_at_step, checks_inputs)
    if isinstance(outcome, DivergedError):
        raise outcome
    return outcome


@command()
def train_together(
    runs: Mapping[Any, Runnable],
    *,
    stop_at_step: int | None = None,
    source: str | None = None,
    accept_code_change: bool = False,
) -> dict[Any, Outcome]:
    """Trains the config of each workdir, and returns by workdir its summary, or its DivergedError.

    Runs that see the same batches share one step, so their input and their teacher are paid once. Each equals the
    same run alone up to rounding, and `train` can resume it. The others are trained one after another.
    """
    if len({RunFolder(each).path.resolve() for each in runs}) < len(runs):
        raise InputError("two of the runs have the same folder. Give each its own workdir.")
    experiments: list[Experiment] = []
    for config in runs.values():
        own = as_experiment(config, accept_code_change)
        twins = (each for each in experiments if each.config["dataset"] == own.config["dataset"])
        if own.given.dataset is None and (twin := next(twins, None)):
            own.stored_dataset = twin.stored_dataset
        experiments.append(own)
    return dict(zip(runs, _train_all(list(zip(experiments, runs, strict=True)), source, stop_at_step), strict=True))


def _train_all(
    requested: Sequence[tuple[Experiment, str | Path | None]],
    source: str | None,
    stop_at_step: int | None,
    checks_inputs: bool = True,
) -> list[Outcome]:
    with contextlib.ExitStack() as locks:
        opened = [
            locks.enter_context(opened_job(Training, experiment, workdir, source, stop_at_step, checks_inputs))
            for experiment, workdir in requested
        ]
        outcomes: dict[int, Outcome] = {place: each for place, each in enumerate(opened) if isinstance(each, dict)}
        waiting = {place: each for place, each in enumerate(opened) if not isinstance(each, dict)}
        for job, _ in waiting.values():
            job.experiment.prepare_teacher()
        for places in sharing_batches({place: job.experiment for place, (job, _) in waiting.items()}):
            outcomes |= zip(places, _in_one_loop([waiting[place] for place in places], stop_at_step), strict=True)
        return [outcomes[place] for place in range(len(requested))]


def _in_one_loop(jobs: Sequence[tuple["Training", OpenRun]], stop_at_step: int | None) -> list[Outcome]:
    trainings, trainees = [job for job, _ in jobs], list[Trainee]()
    try:
        for job, run in jobs:
            title = str(run.folder.path) if len(jobs) > 1 else ""
            trainees.append(job.start(run, stop_at_step, trainings[: len(trainees)], title))
        if len(jobs) > 1:
            log.info("These %d runs train together, in one step.", len(jobs))
        Loop(trainees, batches_for([job.experiment for job in trainings])).run()
    finally:
        for trainee in trainees:
            trainee.close(trainee.divergence or sys.exception())
    return [each.divergence or each.summary or {} for each in trainees]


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
        self.experiment, self._checks_inputs, settings = experiment, checks_inputs, experiment.settings
        if checks_inputs:
            experiment.check_inputs()
            if objections := experiment.computation.objections:
                raise InputError(objections[0])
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

    def start(self, run: OpenRun, stop_at_step: int | None, classmates: Sequence["Training"], title: str) -> Trainee:
        """Creates the run, or reads its checkpoint. `classmates` have started before it, and will share its step."""
        experiment = self.experiment
        with experiment.cluster.together():
            self._teacher_scores = self._teacher_scores or self._score_teachers(is_prepared=True)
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
        self._taught_like: Training = next(
            (each for each in classmates if have_one_teacher(each.experiment, experiment)), self
        )
        self._learner: Learner = experiment.make_learner(
            None if self._taught_like is self else self._taught_like._learner
        )
        return Trainee(experiment, run, self._learner, checkpoint, stop_at_step, self._about_teacher, title)

    def _about_teacher(self, final: dict[str, Any]) -> dict[str, Any]:
        first, own = self._taught_like.experiment, self.experiment
        has_its_data = first.stored_dataset is own.stored_dataset and first.data.fingerprints == own.data.fingerprints
        on_test = final.get("teacher_accuracy") or (self._taught_like if has_its_data else self)._teacher_test_accuracy
        entries = {"teacher_accuracy": self._teacher_scores or None, "teacher_test_accuracy": on_test}
        return {name: value for name, value in entries.items() if value is not None}

    @cached_property
    def _teacher_test_accuracy(self) -> float | None:
        return self.experiment.teacher_test_accuracy()

    def _score_teachers(self, is_prepared: bool) -> list[float]:
        """Those that are trained for this run can be scored only once they are prepared."""
        experiment, teacher = self.experiment, self.experiment.teacher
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
