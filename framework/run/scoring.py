"""The mode that evaluates. A run's networks come from its own files, so the code that trained them plays no part."""

import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import keras

from ..base.console import log
from ..base.errors import InputError
from ..base.files import digest
from ..config.registry import find
from ..config.resolve import resolve_config
from ..contracts import Reading
from ..data.leaks import refuse_seen
from ..data.subsets import lacks_test_split
from ..nets.network import Network
from ..storage.checkpoints import list_checkpoints
from ..storage.fitting import Start
from ..storage.identity.record import StoredRun, contents_of_paths
from ..storage.model_files import Which, last_checkpoint, load_network, network_of
from ..storage.run_folder import RunFolder
from .experiment import Experiment
from .finding import default_runs, find_run, refuse_differences
from .lifecycle import Runnable, as_experiment, command, refuse_disagreement
from .pruning import search_config


@command()
def evaluate(config: Runnable, workdir: str | Path | None = None, *, source: str | None = None) -> dict[str, Any]:
    """The test metrics of the run's latest checkpoint. Without a workdir or a run, they are those of `init_from`.

    A run in `workdir` may be evaluated on another dataset than its own.
    """
    asked = as_experiment(config if isinstance(config, Experiment) else resolve_config(config, for_training=False))
    with asked.cluster.together():
        stored = _default_run(asked, source) if workdir is None else _run_in(RunFolder(Path(workdir).expanduser()))
        experiment, scored = _trained(asked, stored) if stored else _untrained(asked)
    refuse_disagreement(asked.cluster, experiment.data_fingerprints | {"the weights": digest(*scored[0].values())})
    result = experiment.evaluate(*scored)
    is_other = stored and stored.identity.other_fingerprints({"test_data": experiment.dataset.test.fingerprint})
    return result | ({"other_test_split": True} if is_other else {})


class _Trained(Experiment):
    """An experiment whose student is a run's stored network."""

    def __init__(self, like: Experiment, network: keras.Model) -> None:
        super().__init__(like.config, like.stored_dataset, begun=like.begun)
        self.student = Network(network)


def _reading_as(asked: Experiment, reading: Mapping[str, Any]) -> Experiment:
    """With the dataset's options that the config leaves open set as a network was trained."""
    section = asked.config["dataset"]
    is_of_files = section.keys() >= {"image_size", *Reading._fields}
    is_open = {key for key in section if section[key] is None or key in getattr(section, "unstated", ())}
    options = {f"dataset.{key}": reading[key] for key in is_open if reading.get(key) is not None}
    return Experiment(resolve_config(asked.config, options)) if is_of_files and not asked.given_dataset else asked


def _untrained(asked: Experiment) -> tuple[Experiment, tuple[Any, ...]]:
    if not asked.settings.init_from:
        raise InputError(
            "there is nothing to evaluate: no run of this config has a checkpoint, and init_from is not set. "
            "Train first, or give --workdir or --config.init_from."
        )
    asked = _reading_as(asked, load_network(asked.settings.init_from).reading)
    asked.refuse_objections(is_trained=False)
    log.info("Evaluating init_from, %s.", asked.settings.init_from)
    return asked, (asked.student.arrays(),)


def experiment_of(config: Mapping[str, Any], workdir: str | Path) -> Experiment:
    """The experiment of the run in `workdir`, with the rows and splits that it began with, as it is evaluated."""
    return _as_begun(Experiment(config), _run_in(RunFolder(Path(workdir))))[0]


def _as_begun(asked: Experiment, stored: StoredRun) -> tuple[Experiment, bool]:
    """And whether the dataset's options are others than the run's."""
    folder, identity = stored
    kept, differences = identity.compare_settings(
        search_config(asked.config) if folder.is_search else asked.counted_config
    )
    refuse_differences(folder, (line for key, line in differences.items() if not key.startswith("dataset.")))
    if asked.settings.init_from not in ("", folder.config()["init_from"]) and asked.start:
        refuse_differences(folder, identity.other_fingerprints({"init_from": asked.start.fingerprint()}))
    asked = _reading_as(asked, folder.reading())
    like = asked.continuing(stored, kept)
    if identity.other_fingerprints({"training_data": like.stored_dataset.train.fingerprint}):
        # The run has held out none of these rows.
        like = asked.replace(train_examples=0, holdout=asked.settings.holdout * lacks_test_split(asked.stored_dataset))
    return like, bool(differences)


def _trained(asked: Experiment, stored: StoredRun) -> tuple[Experiment, tuple[Any, ...]]:
    """The experiment, and the arguments of its `evaluate`."""
    (folder, identity), (like, differences) = stored, _as_begun(asked, stored)
    if is_other := bool(differences or identity.other_fingerprints(like.data_fingerprints)):
        log.info("This is not the dataset that %s was trained and tested with.", folder.path)
    if identity.other_fingerprints({"test_data": like.dataset.test.fingerprint}):
        for objection in like.dataset.objections:
            raise InputError(objection)
        refuse_seen(f"the run {folder.path}", folder.trained_on(like.dataset.train), like.dataset, None, like.rows)
    checkpoint = last_checkpoint(folder)
    log.info("Evaluating step %d of %s.", checkpoint.progress.step, folder.path)

    def fitted(which: Which, classifier: str = "") -> keras.Model:
        model = load_network(folder.path) if folder.is_search else network_of(folder, checkpoint, which, classifier)
        model.class_names = tuple(folder.class_names())
        start = Start(model, like.dataset, f"the run {folder.path}")
        if start.objection:
            raise InputError(start.objection)
        return start.model

    experiment = _Trained(like, fitted("last"))
    if not like.begun and (teacher := experiment.evaluation.teacher) and teacher.is_fitted:
        log.info("The run's teacher was fitted to other data, so the evaluators that compare with it are left out.")
        own = {
            key: each
            for key, each in like.config["evaluators"].items()
            if "teacher" not in find("evaluator", key).needs
        }
        experiment = _Trained(like.replace(evaluators=own), experiment.student.model)
    ema = Network(fitted("ema")).arrays() if "ema" in checkpoint.groups else None
    others = {
        name: experiment.inference.classifier(Network(fitted("last", name))) for name in folder.classifier_names()
    }
    return experiment, (
        experiment.student.arrays(),
        ema,
        None if is_other else checkpoint.groups.get("teacher"),
        others,
    )


def _run_in(folder: RunFolder) -> StoredRun:
    if (stored := StoredRun.read(folder)) is None or not list_checkpoints(folder.checkpoints):
        raise InputError(
            f"there is nothing to evaluate: {folder.path} holds no run with a checkpoint. Correct --workdir, or leave "
            "it out to evaluate init_from."
        )
    return stored


def _default_run(asked: Experiment, source: str | None) -> StoredRun | None:
    """The run of this config, by whatever code. If there are several, it must be by today's."""
    runs = [
        run
        for run in default_runs(source)
        if list_checkpoints(run.folder.checkpoints)
        and not run.identity.compare_settings(asked.counted_config, asked.cluster.replicas)[1]
    ]
    if runs:
        known = {"init_from": asked.start.fingerprint() if asked.start else ""}
        with contextlib.suppress(InputError):  # Evaluating needs neither the teacher nor the files of a loss.
            known |= contents_of_paths(asked.counted_config)
            known |= {"teacher": asked.training_teacher.fingerprint} if asked.training_teacher else {}
        runs = [
            run
            for run in runs
            if not run.identity.other_fingerprints(known | asked.continuing(run, {}).data_fingerprints)
        ]
    if len(runs) > 1:
        with contextlib.suppress(InputError):
            if (own := find_run(asked, None, source).stored) in runs:
                return own
        raise InputError(f"{', '.join(str(run.folder.path) for run in runs)} all have this config. Give --workdir.")
    return runs[0] if runs else None
