"""The mode that prunes: what a search needs, its warm-up, and the loop over its rounds."""

import dataclasses
import json
import shutil
import time
from pathlib import Path
from typing import Any

import numpy as np

from ..assembly.computation import file_digests, source_code
from ..assembly.experiment import Experiment
from ..base.console import log, progress
from ..base.errors import InputError
from ..base.files import PARTIAL_PREFIX, Arrays, atomic
from ..config.registry import find
from ..config.resolve import Config, plugins_in, resolve_config
from ..config.settings import OF_THE_ROWS
from ..config.sources import INSTALL_ROOT, syntax_digest
from ..contracts import Pruner
from ..data.subsets import Subset, fixed_sample, per_class
from ..nets.network import Network
from ..pruning.cutting import shapes_digest, with_channels
from ..pruning.groups import Groups
from ..pruning.search import SearchState
from ..run.finding import Kind
from ..run.lifecycle import Job, Runnable, command, opened_job
from ..run.open_run import OpenRun
from ..storage.checkpoints import Checkpoint, Progress
from ..storage.identity.code import Code
from ..storage.identity.networks import network_digest
from ..storage.identity.record import Identity, automatic_keys, settings_of
from ..storage.loading import load_stored
from ..storage.run_folder import RunFolder
from .search_results import write_results
from .training import train_alone

WARM_UP = f"{PARTIAL_PREFIX}warmup"
# The keys that a search reads. The others belong to the fine-tuning, and may change without making it another search.
SEARCH_KEYS = (
    *("pruner", "init_from", "model", "dataset", *OF_THE_ROWS, "seed", "xla", "deterministic"),
    *("plugins", "max_examples_per_pass", "eval_batch_size", "keep_checkpoints", "time_limit_seconds"),
)


@command()
def prune(
    config: Runnable,
    workdir: str | Path | None = None,
    *,
    stop_at_step: int | None = None,
    source: str | None = None,
    accept_code_change: bool = False,
) -> dict[str, Any]:
    """Prunes `init_from` with the config's `pruner`, or resumes the search in `workdir`, and returns its summary.

    After `stop_at_step` rounds the summary has only `rounds` and `workdir`. A signal or the time limit raises Stopped.
    """
    whole, dataset = (
        (config.config, config.given.dataset) if isinstance(config, Experiment) else (resolve_config(config), None)
    )
    if not whole["pruner"]:
        raise InputError("a search needs a pruner, and none is set. Set pruner.name, or use experiments/ekg_prune.py.")
    if not whole["init_from"] or whole["new_head"]:
        raise InputError("a search starts from a network that is trained on this data. Set init_from, and no new_head.")
    requested = Experiment(search_config(whole), dataset, accept_code_change=accept_code_change)
    if requested.cluster.size > 1:
        raise InputError("a search runs in one process, on one device. Start it as one task; fine-tuning may use more.")
    with opened_job(Pruning, requested, workdir, source, stop_at_step) as opened:
        return opened if isinstance(opened, dict) else opened[0].work(opened[1], stop_at_step)


def search_config(whole: Config) -> Config:
    """A search is in strict float32, like the evaluation that judges its cuts."""
    return resolve_config(type(whole)({key: whole[key] for key in SEARCH_KEYS}, replicas=1, tf32=False))


def build_pruner(experiment: Experiment) -> Pruner:
    pruner = experiment.plugins.build("pruner")
    if not isinstance(pruner, Pruner):
        raise InputError(f"the pruner's factory returned a {type(pruner).__name__}. Return a Pruner(choose).")
    if (
        pruner.batch_size < 2
        or min(pruner.validation_per_class, pruner.multiple) < 1
        or min(pruner.teachers, pruner.warmup_per_class) < 0
    ):
        raise InputError(
            "a pruner needs validation examples in batches of 2 or more, and no count below 0. Correct it."
        )
    return pruner


def identity_of_search(experiment: Experiment) -> Identity:
    """A search runs in Python, so its source counts, and the pruner's. Its warm-up is a training of its own."""
    config, pruner = experiment.config, build_pruner(experiment)
    search = [syntax_digest(file.read_bytes()) for file in sorted(INSTALL_ROOT.glob("framework/pruning/*.py"))]
    code = {"the search": Code.of(search)} | source_code([find("pruner", config["pruner"]["name"])])
    code["the model"] = Code.of(network_digest(experiment.student.model))
    if pruner.warmup_per_class and len(experiment.data.labelled_rows):
        code |= {f"in the warm-up, {name}": each for name, each in _warm_up(experiment, pruner).identity.code.items()}
    (settings, at_default), inputs = settings_of(config), experiment.fingerprints_of_start(config)
    return Identity(settings, at_default, automatic_keys(config), inputs, code, files=file_digests(plugins_in(config)))


class Pruning(Job):
    kind = Kind(lambda experiment: experiment.config, identity_of_search)

    def __init__(self, experiment: Experiment, checks_inputs: bool) -> None:
        self._experiment, pruner = experiment, build_pruner(experiment)
        self._pruner = pruner
        if checks_inputs:
            experiment.check_inputs()
        if not len(experiment.data.labelled_rows):
            raise InputError("a search scores its cuts on labelled training examples, and there are none. Label some.")
        self._groups = groups = Groups(experiment.student.model, experiment.dataset.image_shape)
        if uncut := groups.uncut_layers:
            log.warning("These layers cannot be cut through, and keep their channels: %s.", ", ".join(uncut))
        if not groups.all:
            raise InputError(
                "init_from has no channels that can be cut. docs/pruning.md lists the layers that allow it."
            )
        narrowest = {
            name: np.arange(group.channels) < group.widths(pruner.multiple, group.channels + 1)[-1]
            for name, group in groups.all.items()
        }
        least, whole = groups.macs(narrowest), groups.macs(groups.whole())
        if not least <= int(pruner.keep * whole) < whole:
            raise InputError(
                f"pruner.keep is {pruner.keep:g}, which cannot be reached. At the least width in each of its "
                f"{len(groups.all)} groups, the network has {100 * least / whole:.3g}% of its MACs. "
                f"Choose a share between that and 1{', or lower pruner.multiple' * (pruner.multiple > 1)}."
            )
        with_channels(groups, narrowest)  # A network that cannot be rebuilt must not wait for the end to say so.

    def work(self, run: OpenRun, stop_at_step: int | None) -> dict[str, Any]:
        experiment, pruner, groups, folder = self._experiment, self._pruner, self._groups, run.folder
        student = experiment.student_as_stored()
        cut_from = student.cut_from or shapes_digest([each.shape for each in student.model.weights])
        checkpoint, original = (
            run.start(student.with_changes(cut_from=cut_from), {folder.search_file: ""}),
            experiment.student.arrays(),
        )
        started = time.monotonic() - (checkpoint.progress.train_seconds if checkpoint else 0)
        judging = _judging_rows(experiment, pruner)
        if checkpoint:
            log.info("Resuming after round %d.", checkpoint.progress.step)
        arrays = checkpoint.groups["whole"] if checkpoint else _warmed_up(experiment, pruner, folder)
        experiment.student.assign(arrays)
        search = SearchState(
            experiment.inference,
            pruner,
            groups,
            judging,
            experiment.settings.seed,
            checkpoint.groups if checkpoint else {},
        )
        lines = [search.line(number + 1) for number in range(len(search.cuts))]

        def save() -> None:
            run.save(
                Checkpoint(Progress(len(lines), time.monotonic() - started), {"whole": arrays} | search.to_arrays())
            )
            with atomic(folder.search_file) as partial:
                partial.write_text("".join(json.dumps(line) + "\n" for line in lines), encoding="utf-8")

        save()
        whole, target = search.whole_macs, search.target_macs
        shutil.rmtree(folder.path / WARM_UP, ignore_errors=True)
        log.info("%s: %d groups, from %s MACs to %s.", folder.path, len(groups.all), f"{whole:,}", f"{target:,}")
        with progress("pruning", whole - target, "MACs") as advance:
            advance(whole - max(search.macs, target))
            while (before := search.macs) > target:
                if stop_at_step is not None and len(lines) >= stop_at_step:
                    log.info("Stopped after round %d, as asked.", len(lines))
                    return {"rounds": len(lines), "workdir": str(folder.path)}
                search.advance()
                lines.append(search.line(len(search.cuts)))
                save()
                log.info("round %(round)d  %(group)s keeps %(channels)d  loss %(loss).5g  macs %(macs)d", lines[-1])
                advance(before - max(search.macs, target))
        return run.finish(
            write_results(experiment, pruner, groups, search, folder, original, time.monotonic() - started)
        )


def _judging_rows(experiment: Experiment, pruner: Pruner) -> np.ndarray:
    """Shuffled, since stored examples may be in the order of their classes, which would spoil batch statistics."""
    rows = per_class(experiment.dataset.train, experiment.rows.train, pruner.validation_per_class, last=True)
    return fixed_sample(rows, len(rows))


def _warm_up(experiment: Experiment, pruner: Pruner) -> Experiment:
    """It is evaluated on the judging examples."""
    train, rows = (
        experiment.dataset.train,
        per_class(experiment.dataset.train, experiment.rows.train, pruner.warmup_per_class),
    )
    splits = {"train": Subset(train, rows), "test": Subset(train, _judging_rows(experiment, pruner))}
    dataset = dataclasses.replace(experiment.dataset, **splits, validation=None)  # type: ignore[arg-type]
    keys = {"epochs": 1, "batch_size": min(pruner.batch_size, len(rows))} | dict.fromkeys(OF_THE_ROWS, 0)
    config = experiment.config | keys | {"pruner": None} | dict(pruner.warmup)
    return Experiment(config, dataset, student=experiment.given.student, accept_code_change=True)


def _warmed_up(experiment: Experiment, pruner: Pruner, folder: RunFolder) -> Arrays:
    """The warm-up is a run of its own within the folder. The search has checked its inputs and its code."""
    if not pruner.warmup_per_class:
        return experiment.student.arrays()
    train_alone(_warm_up(experiment, pruner), folder.path / WARM_UP, checks_inputs=False)
    warmed = Network(load_stored(folder.path / WARM_UP).model).arrays()
    return dict(zip(experiment.student.arrays(), warmed.values(), strict=True))
