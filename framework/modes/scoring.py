"""The mode that evaluates. A run's networks come from its own files, so the code that trained them plays no part."""

import contextlib
import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import keras

from ..assembly.checks import check_inputs
from ..assembly.experiment import Experiment
from ..base.console import log
from ..base.errors import InputError
from ..base.files import digest
from ..config.registry import find
from ..config.resolve import resolve_config
from ..data.labels import with_classes
from ..data.subsets import lacks_test_split
from ..nets.class_names import places_by_name
from ..nets.network import Network
from ..run.finding import TRAINING, default_runs, find_run, has_settings_of, refuse_differences, resumed
from ..run.lifecycle import Runnable, as_experiment, command, refuse_disagreement
from ..storage.checkpoints import list_checkpoints
from ..storage.fitting import InitialNetwork
from ..storage.identity.record import StoredRun, contents_of_paths
from ..storage.loading import load_stored
from ..storage.run_folder import RunFolder
from ..storage.run_networks import Which, last_checkpoint, model_at
from ..storage.stored_network import StoredNetwork
from .pruning import search_config

# The options of a dataset of image files that a network's record can fill in.
READING_OPTIONS = ("image_size", "crop", "crop_mode", "antialias", "interpolation", "bit_depth")


@command()
def evaluate(config: Runnable, workdir: str | Path | None = None, *, source: str | None = None) -> dict[str, Any]:
    """The test metrics of the run's latest checkpoint. Without a workdir or a run, they are those of `init_from`.

    A run in `workdir` may be evaluated on another dataset than its own.
    """
    requested = as_experiment(config if isinstance(config, Experiment) else resolve_config(config, for_training=False))
    with requested.cluster.together():
        stored = _default_run(requested, source) if workdir is None else _run_in(RunFolder(workdir))
        experiment, scored = _trained(requested, stored) if stored else _untrained(requested)
    refuse_disagreement(requested.cluster, experiment.data.fingerprints | {"the weights": digest(*scored[0].values())})
    result = experiment.evaluate(*scored)
    is_other = stored and stored.identity.other_fingerprints({"test_data": experiment.dataset.test.fingerprint})
    return result | ({"other_test_split": True} if is_other else {})


def _reading_as(requested: Experiment, reading: Mapping[str, Any]) -> Experiment:
    """With the dataset's options that the config leaves open set as a network was trained."""
    section = requested.config["dataset"]
    if "crop" not in section:
        return requested
    unstated = getattr(section, "unstated", ())
    is_open = [key for key in READING_OPTIONS if key in section and (section[key] is None or key in unstated)]
    options = {f"dataset.{key}": reading[key] for key in is_open if reading.get(key) is not None}
    return Experiment(resolve_config(requested.config, options))


def _on_its_classes(experiment: Experiment, names: Sequence[str]) -> Experiment:
    """If classes have been added since a network was trained, the data has only the images of the network's own."""
    dataset = experiment.stored_dataset
    known = [number for number, place in enumerate(places_by_name(names, dataset.class_names)) if place is not None]
    # If the data also lacks one of the network's classes, a folder may only have been renamed.
    if len(known) in (1, dataset.classes) or len(known) < max(len(names), 1):
        return experiment
    added = [name for number, name in enumerate(dataset.class_names) if number not in known]
    log.warning(
        "The network lacks %d of the classes, such as '%s', so their images are left out.", len(added), added[0]
    )
    return Experiment(experiment.config, with_classes(dataset, known))


def _untrained(requested: Experiment) -> tuple[Experiment, tuple[Any, ...]]:
    if not requested.settings.init_from:
        raise InputError(
            "there is nothing to evaluate: no run of this config has a checkpoint, and init_from is not set. "
            "Train first, or give --workdir or --config.init_from."
        )
    if requested.settings.new_head:
        raise InputError(
            "there is nothing to evaluate: no run of this config has a checkpoint, and with new_head=true the "
            "classifier of init_from would be random. Give the run's --workdir, or set new_head=false."
        )
    stored = load_stored(requested.settings.init_from)
    requested = _on_its_classes(_reading_as(requested, stored.facts()), stored.class_names)
    student, networks = requested.student, requested.stored_networks()
    seen = {each.title: each.stored.seen_images(requested.dataset.train) for each in networks}
    check_inputs(requested.data, requested.inference, networks, seen)
    log.info("Evaluating init_from, %s.", requested.settings.init_from)
    return requested, (student.arrays(),)


def experiment_of(config: Mapping[str, Any], workdir: str | Path) -> Experiment:
    """The experiment of the run in `workdir`, with the examples and splits that it chose, as it is evaluated."""
    return _with_decisions_of(Experiment(config), _run_in(RunFolder(workdir)))[0]


def teacher_of(config: Mapping[str, Any], workdir: str | Path) -> StoredNetwork:
    """The teacher of the run in `workdir` as a classifier, with the probe or the prompts that it had there."""
    experiment, (folder, identity) = experiment_of(config, workdir), _run_in(RunFolder(workdir))
    teacher = experiment.teacher_as_stored()
    assert experiment.teacher
    inputs = experiment.data.fingerprints if experiment.teacher.is_fitted else {}
    own = {"teacher": experiment.teacher.fingerprint} if experiment.training_teacher else {}
    refuse_differences(folder, identity.other_fingerprints(inputs | own))
    return teacher


def _with_decisions_of(requested: Experiment, stored: StoredRun) -> tuple[Experiment, bool]:
    """And whether the dataset's options are others than the run's."""
    folder, identity = stored
    counted = search_config(requested.config) if folder.is_search else requested.counted_config
    differences = identity.other_settings(counted)
    refuse_differences(folder, (line for key, line in differences.items() if not key.startswith("dataset.")))
    if requested.settings.init_from not in ("", folder.config()["init_from"]) and requested.initial_network:
        refuse_differences(folder, identity.other_fingerprints({"init_from": requested.initial_network.fingerprint()}))
    requested = _reading_as(requested, folder.network_facts())
    experiment = resumed(requested, stored, counted)
    if experiment.decisions.rows is None:  # It is other data, of which the run has held out nothing.
        holdout = requested.settings.holdout if lacks_test_split(requested.stored_dataset) else 0
        experiment = requested.replace(train_examples=0, holdout=holdout)
    return experiment, bool(differences)


def _with_student(experiment: Experiment, network: keras.Model, **changes: Any) -> Experiment:
    """The network is as the run left it, so nothing is loaded into it or frozen."""
    config = experiment.config | {"init_from": "", "new_head": False, "freeze": ()} | changes
    objects = {"student": network, "teacher": experiment.given.teacher}
    return Experiment(config, experiment.stored_dataset, **objects, decisions=experiment.decisions)


def _trained(requested: Experiment, stored: StoredRun) -> tuple[Experiment, tuple[Any, ...]]:
    """The experiment, and the arguments of its `evaluate`."""
    (folder, identity), (like, differences) = stored, _with_decisions_of(requested, stored)
    if is_other := bool(differences or identity.other_fingerprints(like.data.fingerprints)):
        log.info("This is not the dataset that %s was trained and tested with.", folder.path)
        like = _on_its_classes(like, folder.class_names())
    checkpoint = last_checkpoint(folder)
    log.info("Evaluating step %d of %s.", checkpoint.progress.step, folder.path)

    def fitted(which: Which, classifier: str = "") -> InitialNetwork:
        model = load_stored(folder.path).model if folder.is_search else model_at(folder, checkpoint, which, classifier)
        network = StoredNetwork.from_facts(model, folder.network_facts(), folder.path).with_changes(run=folder)
        return InitialNetwork(network, like.dataset, f"the run {folder.path}")

    last = fitted("last")
    if identity.other_fingerprints({"test_data": like.dataset.test.fingerprint}):
        seen = {last.title: last.stored.seen_images(like.dataset.train)}
        check_inputs(dataclasses.replace(like.data, validation=None), like.inference, [last], seen)
    elif last.objection:
        raise InputError(last.objection)
    experiment = _with_student(like, last.model)
    if like.decisions.rows is None and (teacher := experiment.evaluation.teacher) and teacher.is_fitted:
        log.info("The run's teacher was fitted to other data, so the evaluators that compare with it are left out.")
        own = {
            key: each
            for key, each in like.config["evaluators"].items()
            if "teacher" not in find("evaluator", key).needs
        }
        experiment = _with_student(like, experiment.student.model, evaluators=own)
    ema = Network(fitted("ema").model).arrays() if "ema" in checkpoint.groups else None
    others = {
        name: experiment.inference.classifier(Network(fitted("last", name).model)) for name in folder.classifier_names()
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


def _default_run(requested: Experiment, source: str | None) -> StoredRun | None:
    """The run of this config, by whatever code. If there are several, it must be by today's."""
    runs = [
        run
        for run in default_runs(source)
        if list_checkpoints(run.folder.checkpoints) and has_settings_of(run, requested, requested.counted_config)
    ]
    if runs:
        known = {"init_from": requested.initial_network.fingerprint() if requested.initial_network else ""}
        with contextlib.suppress(InputError):  # Evaluating needs neither the teacher nor the files of a loss.
            known |= contents_of_paths(requested.counted_config)
            known |= {"teacher": requested.training_teacher.fingerprint} if requested.training_teacher else {}
        runs = [
            run
            for run in runs
            if not run.identity.other_fingerprints(
                known | resumed(requested, run, requested.counted_config).data.fingerprints
            )
        ]
    if len(runs) > 1:
        with contextlib.suppress(InputError):
            if (own := find_run(TRAINING, requested, None, source).stored) in runs:
                return own
        raise InputError(f"{', '.join(str(run.folder.path) for run in runs)} all have this config. Give --workdir.")
    return runs[0] if runs else None
