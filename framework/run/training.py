"""The modes that train and check. `source` is the experiment file that a config came from."""

import json
from pathlib import Path
from typing import Any

from ..base.cache import dry_run
from ..base.console import log
from ..hardware.cluster import on_chief
from ..storage.run_folder import RunFolder
from .experiment import Experiment
from .lifecycle import Job, Runnable, as_experiment, checked_run, command, conduct
from .loop import Loop
from .open_run import OpenRun
from .vetting import Verdict, vet_teacher


@command()
def train(
    config: Runnable,
    workdir: str | Path | None = None,
    *,
    stop_at_step: int | None = None,
    source: str | None = None,
    accept_code_change: bool = False,
) -> dict[str, Any]:
    """Trains, or resumes what `workdir` holds, and returns the run's summary.

    After `stop_at_step` the summary has only `steps`. A signal or the time limit raises Stopped, with a checkpoint
    saved. `accept_code_change` goes on with a run that other code began.
    """
    return conduct(Training, as_experiment(config, accept_code_change), workdir, source, stop_at_step)


@command()
@dry_run()
def check(
    config: Runnable, workdir: str | Path | None = None, *, source: str | None = None, accept_code_change: bool = False
) -> dict[str, Any]:
    """Validates the config, the data and the workdir, writes nothing, and returns the config and the plan."""
    run, _ = checked_run(Training, as_experiment(config, accept_code_change), workdir, source)
    plan = _describe(run.experiment) | {"workdir": str(run.folder.path), "code_changes": list(run.changes)}
    return {"config": run.experiment.config, "plan": plan}


class Training(Job):
    def __init__(self, experiment: Experiment) -> None:
        self._experiment, self._verdict = experiment, None
        experiment.validate()
        teacher = experiment.training_teacher
        if teacher and teacher.vetting and not teacher.vetting.trusted:
            self._verdict = self._vet()
            self._verdict.refuse_if_wrong("teacher.scan=false")
        pruner, start = experiment.settings.pruner, RunFolder(Path(experiment.settings.init_from))
        # One experiment file serves a search and its fine-tuning, so a forgotten --mode=prune is no error.
        if pruner and not (start.is_search and start.config()["pruner"] == json.loads(json.dumps(pruner, default=str))):
            log.warning("This run trains init_from as it is. The pruner's settings count only with --mode=prune.")

    def work(self, run: OpenRun, stop_at_step: int | None) -> dict[str, Any]:
        experiment, total = self._experiment, self._experiment.plan.total_steps
        if experiment.teacher:
            experiment.teacher.prepare()
        with experiment.cluster.together():
            verdict = self._verdict or self._vet()
        for objection in verdict.objections:  # To a teacher that only an evaluator asks for.
            log.warning("%s", objection)
        models = {"": experiment.student.model} | {
            name: experiment.loss.modules[name] for name in experiment.loss.classifiers
        }
        checkpoint = run.start({run.folder.architecture_of(name): model.to_json() for name, model in models.items()})
        log.info("%s: %s", run.folder.path, ", ".join(f"{key} {value}" for key, value in _describe(experiment).items()))
        if checkpoint:
            log.info("Resuming from step %d.", checkpoint.progress.step)
        loop, summary = Loop(experiment, run, checkpoint), None
        try:
            loop.run(total if stop_at_step is None else min(stop_at_step, total))
            if loop.progress.step < total:
                log.info("Stopped at step %d of %d, as asked.", loop.progress.step, total)
                return {"steps": loop.progress.step}
            scores = {"teacher_accuracy": verdict.accuracies} if verdict.accuracies else {}
            summary = on_chief(lambda: run.finish(loop.finish() | scores))
            return summary
        finally:
            loop.close(summary)

    def _vet(self) -> Verdict:
        experiment = self._experiment
        return vet_teacher(experiment.inference, experiment.rows.train, experiment.teacher, bool(experiment.begun))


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
        "xla": "on" if experiment.xla else "off",
    }
