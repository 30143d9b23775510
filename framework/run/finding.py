"""Finding the run that a command means: the one in its workdir, an earlier one of the same experiment, or a new one."""

import contextlib
import glob
import itertools
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from ..assembly.experiment import CachedRun, Experiment
from ..base import migrate
from ..base.cache import CacheEntry, cache_root
from ..base.console import log
from ..base.errors import InputError
from ..base.files import digest
from ..base.versions import IDENTITY
from ..config.experiment_files import ExperimentFile
from ..config.resolve import Config, resolve_config
from ..storage.checkpoints import list_checkpoints
from ..storage.decisions import Decisions
from ..storage.identity.record import Identity, StoredRun, automatic_keys
from ..storage.run_folder import RunFolder


class Kind(NamedTuple):
    """What tells runs apart, which differs between training and a search."""

    counted_config: Callable[[Experiment], Config]
    identity: Callable[[Experiment], Identity]


TRAINING = Kind(lambda experiment: experiment.counted_config, lambda experiment: experiment.identity)


class Run(NamedTuple):
    experiment: Experiment
    identity: Identity
    folder: RunFolder
    # None for a run that is still to be created.
    stored: StoredRun | None = None

    @property
    def changes(self) -> list[str]:
        """The parts that compute something else than they did in the stored run."""
        return self.stored.identity.code_changes(self.identity) if self.stored else []


def find_run(kind: Kind, requested: Experiment, workdir: str | Path | None, source: str | None) -> Run:
    """A folder that holds anything else than this experiment's run is refused."""
    if workdir is None:
        name, runs = _default_name(source), default_runs(source)
        run = _among(kind, requested, runs, requested.accept_code_change, lambda key: Path("runs", f"{name}-{key[:8]}"))
    else:
        run = _in_folder(kind, requested, RunFolder(workdir))
    if not run.stored:
        _refuse_strangers(run.folder)
    elif flaws := run.stored.identity.flaws:
        raise InputError(
            f"{run.folder.path} was trained wrongly by an earlier release: {flaws[0]}. It can be evaluated and "
            "exported, but not trained on. Start a run in another --workdir."
        )
    elif run.changes and not requested.accept_code_change:
        raise InputError(
            f"{run.folder.path} was computed by other code. What has changed: {_listed(run.changes)}. "
            "Start afresh in another --workdir, or resume this run by passing --accept_code_change."
        )
    return run


def cached_run(experiment: Experiment, kind: str, *details: object) -> RunFolder:
    """The workdir in the cache for training this experiment, such as a teacher's. It may not exist yet.

    Other `details`, such as a number of snapshots, give another workdir. You may keep files that you make from the
    run in the workdir's parent folder.
    """
    root, ending = cache_root() / kind, digest(details)[:8]
    runs = [
        run
        for run in _runs_in(root.glob("*/run"))
        if not _is_damaged(run.folder)
        and run.folder.config()["keep_every_epochs"] == experiment.settings.keep_every_epochs
        and migrate.ending_of(run.folder.path.parent.name) in (ending, None)
    ]
    # A run keeps the cached run that it took, whatever has changed since.
    kept = [run for name in experiment.decisions.cached_runs for run in runs if run.folder.path.parent.name == name]
    accept = bool(kept) or experiment.accept_code_change

    def path_for(key: str) -> Path:
        entry = CacheEntry(kind, f"{key[:16]}-{ending}")
        if _is_damaged(RunFolder(entry.folder / "run")):
            with entry.locked():
                if _is_damaged(RunFolder(entry.folder / "run")):
                    log.warning("The cached run in %s is damaged, so it is trained again.", entry.folder)
                    entry.remove()
        return entry.folder / "run"

    found = _among(TRAINING, experiment, kept or runs, accept, path_for)
    experiment.cached_runs[found.folder.path.parent.name] = CachedRun(found.identity.code, found.changes)
    return found.folder


def resumed(requested: Experiment, stored: StoredRun, counted_config: Config) -> Experiment:
    """The requested experiment with the stored run's decisions, and with any defaults that it keeps."""
    kept = migrate.kept_class_names(stored.folder.path, requested.config["dataset"])
    config = resolve_config(requested.config, stored.identity.kept_settings(counted_config) | kept)
    experiment = requested.rebuilt(config, Decisions())
    return experiment.rebuilt(config, Decisions.read(stored.folder, experiment.stored_dataset))


def default_runs(source: str | None) -> list[StoredRun]:
    return _runs_in(Path("runs").glob(f"{glob.escape(_default_name(source))}-{'[0-9a-f]' * 8}"))


def has_settings_of(stored: StoredRun, requested: Experiment, counted_config: Config) -> bool:
    """A value that the run stated, and that the request leaves open, must be the one that would be chosen here."""
    chosen = {
        "micro_batch_size": requested.settings.batch_size // requested.cluster.replicas,
        "precision": requested.precision,
    }
    stated = set(automatic_keys(counted_config)) - set(stored.identity.automatic)
    is_as_chosen = all(stored.identity.settings[key] == chosen[key] for key in stated)
    return is_as_chosen and not stored.identity.other_settings(counted_config)


def refuse_differences(folder: RunFolder, lines: Iterable[str]) -> None:
    if text := "\n  ".join(lines):
        raise InputError(
            f"{folder.path} holds a run with other settings:\n  {text}\nRestore them, or choose another --workdir."
        )


def _in_folder(kind: Kind, requested: Experiment, folder: RunFolder) -> Run:
    config = kind.counted_config(requested)
    if (stored := StoredRun.read(folder)) is None:
        return Run(requested, kind.identity(requested), folder)
    if folder.is_search and not config["pruner"]:
        raise InputError(
            f"{folder.path} holds a search. Resume it with --mode=prune, or fine-tune it by giving it as init_from, "
            "with another --workdir."
        )
    if config["pruner"] and not folder.is_search:
        raise InputError(f"{folder.path} holds a training run. Give it as init_from, and choose another --workdir.")
    refuse_differences(folder, stored.identity.other_settings(config).values())
    experiment = resumed(requested, stored, config)
    # The data comes first, since the other parts may not even fit other data.
    refuse_differences(folder, stored.identity.other_fingerprints(experiment.data.fingerprints))
    identity = kind.identity(experiment)
    refuse_differences(folder, stored.identity.other_fingerprints(identity.fingerprints))
    return Run(experiment, identity, folder, stored)


def _among(
    kind: Kind, requested: Experiment, runs: list[StoredRun], accept: bool, path_for: Callable[[str], Path]
) -> Run:
    """The first of `runs` that computes the same, or to `accept` a change the first with other code, or a new run."""
    config = kind.counted_config(requested)
    runs = [run for run in runs if has_settings_of(run, requested, config)]
    latest = None
    for stored in runs:
        experiment = resumed(requested, stored, config)
        if not stored.identity.other_fingerprints(experiment.data.fingerprints):
            latest = Run(experiment, kind.identity(experiment), stored.folder, stored)
            break
    if latest and (found := _best_match(runs, latest.identity, accept)):
        return latest if found is latest.stored else _in_folder(kind, requested, found.folder)

    identity = kind.identity(requested)
    if found := _best_match(runs, identity, accept):
        return _in_folder(kind, requested, found.folder)
    if earlier := _best_match(runs, identity, accept=True):
        _point_to(earlier, identity)
    for attempt in itertools.count():  # A run keeps its folder's name when its code changes, so the name may be taken.
        folder = RunFolder(path_for(digest(identity.exact_parts, attempt)))
        taken = StoredRun.read(folder)
        if not taken or _best_match([taken], identity, accept=False):  # Another process has just created it.
            break
    return _in_folder(kind, requested, folder) if taken else Run(requested, identity, folder)


def _best_match(runs: list[StoredRun], identity: Identity, accept: bool) -> StoredRun | None:
    on_these_inputs = [run for run in runs if not run.identity.other_fingerprints(identity.fingerprints)]
    unchanged = [run for run in on_these_inputs if not run.identity.code_changes(identity)]
    return next(iter(unchanged or (on_these_inputs if accept else ())), None)


def _point_to(earlier: StoredRun, identity: Identity) -> None:
    path = earlier.folder.path
    log.info(
        "%s has this config, but was computed by other code, so a new run starts. What has changed: %s. To resume "
        "that run, pass %s--accept_code_change.",
        path,
        _listed(earlier.identity.code_changes(identity)),
        "" if path.is_relative_to(cache_root()) else f"--workdir={path} ",
    )


def _is_damaged(folder: RunFolder) -> bool:
    """Whether it has trained, but can no longer say what."""
    try:
        return folder.metrics_file.exists() and not (StoredRun.read(folder) and folder.network_facts())
    except InputError:
        return True


def _runs_in(paths: Iterable[Path]) -> list[StoredRun]:
    """The last to have saved comes first. Another run's damage is no concern of this one."""
    runs = []
    for folder in map(RunFolder, paths):
        with contextlib.suppress(InputError, OSError):
            saves = [each.stat().st_mtime for each in (folder.config_file, *list_checkpoints(folder.checkpoints))]
            runs.append((max(saves), folder.path, StoredRun.read(folder)))
    return [run for *_, run in sorted(runs, reverse=True) if run]


def _default_name(source: str | None) -> str:
    return ExperimentFile.find(source).path.stem if source else "experiment"


def _listed(changes: Sequence[str]) -> str:
    return ", ".join(changes[:8]) + (f" and {len(changes) - 8} more" if len(changes) > 8 else "")


def _refuse_strangers(folder: RunFolder) -> None:
    """Refuses a folder that cannot be made, or that has files of a run's names but is no run."""
    blocker = next((path for path in (folder.path, *folder.path.parents) if path.exists()), None)
    if blocker and not blocker.is_dir():
        raise InputError(f"the workdir {folder.path} cannot be made: {blocker} is a file. Choose a folder.")
    results = [folder.metrics_file, folder.summary_file, folder.model_file, folder.bank_file, folder.log_file]
    results += [folder.divergence_file, *list_checkpoints(folder.checkpoints), *folder.snapshots.glob("*.keras")]
    first = [folder.identity_file, folder.classes_file, folder.provenance_file, folder.diff_file, folder.rows_file]
    first += [folder.decisions_file, folder.network_file, folder.search_file, *folder.path.glob("architecture*.json")]
    if path := next(filter(Path.exists, [*results, *([] if _is_half_made(folder) else first)]), None):
        raise InputError(f"{folder.path} holds {path.name}, but no config.json. Choose another --workdir.")


def _is_half_made(folder: RunFolder) -> bool:
    """A run's identity is the first thing that it writes, so what lies beside it is the run's own."""
    with contextlib.suppress(InputError):
        return bool(IDENTITY.read(folder.identity_file, settings=dict, fingerprints=dict))
    return False
