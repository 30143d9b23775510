"""A locked run's folder, through which a job starts, saves and finishes."""

import copy
import dataclasses
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from ..base.console import log
from ..base.errors import InputError
from ..base.files import PARTIAL_PREFIX, atomic, sync, write_json, writing
from ..base.secrets import without_secrets
from ..base.versions import CONFIG
from ..config.discovery import plugin_folders
from ..config.experiment_files import ExperimentFile
from ..config.resolve import plugins_in
from ..config.settings import AUTOMATIC
from ..config.sources import Source, sources_within
from ..hardware.cluster import on_chief
from ..hardware.processor import describe_processor
from ..nets.convolutions import uses_winograd
from ..storage import checkpoints
from ..storage.checkpoints import Checkpoint
from ..storage.identity.networks import custom_sources
from ..storage.provenance import copy_sources, record_provenance
from ..storage.stored_network import StoredNetwork
from .finding import Run


class OpenRun:
    """An accepted change of code is recorded with the first thing that the new code saves, and not before."""

    def __init__(self, run: Run, source: str | None) -> None:
        self._run, self._experiment, self.folder, self._source = run, run.experiment, run.folder, source
        self.identity, self.changes = run.identity, run.changes
        self._recorded = run.stored.identity if run.stored else None
        self._student: StoredNetwork | None = None
        self._descriptions: dict[Path, str] = {}
        self._writer = ThreadPoolExecutor(1, "checkpoints")
        self._saving: Future[None] | None = None

    def start(self, student: StoredNetwork, descriptions: Mapping[Path, str]) -> Checkpoint | None:
        """Creates the run with the job's own files, or returns the checkpoint to resume. Every worker calls it."""
        self._student, self._descriptions = student, dict(descriptions)
        latest: Checkpoint | None = None

        def on_disk() -> Path | None:
            nonlocal latest
            latest = self._resume() if self._run.stored else self._create()
            return (
                checkpoints.checkpoint_path(self.folder.checkpoints.absolute(), latest.progress.step)
                if latest
                else None
            )

        path = on_chief(on_disk)
        with self._experiment.cluster.together():
            if path and not path.is_file():
                raise InputError(f"{path} is not visible here. Put the workdir on a file system that workers share.")
            return latest or (checkpoints.read_checkpoint(path) if path else None)

    def save(self, checkpoint: Checkpoint) -> None:
        self.begin_saving(checkpoint)
        self.finish_saving()

    def begin_saving(self, checkpoint: Checkpoint) -> None:
        """Writes on another thread, after any earlier checkpoint. The caller must not change the arrays."""
        self.finish_saving()
        self._record()
        checkpoint = Checkpoint(copy.deepcopy(checkpoint.progress), checkpoint.groups)
        self._saving = self._writer.submit(self._write, checkpoint)

    def finish_saving(self) -> None:
        """Waits until the last checkpoint is on the disk, or raises what went wrong with it."""
        saving, self._saving = self._saving, None
        if saving:
            saving.result()

    @property
    def has_failed_to_save(self) -> bool:
        return bool(self._saving and self._saving.done() and self._saving.exception())

    def _write(self, checkpoint: Checkpoint) -> None:
        if self.folder.metrics_file.exists():  # A checkpoint must never be ahead of the metrics on the disk.
            with writing(self.folder.metrics_file):
                sync(self.folder.metrics_file)
        checkpoints.save_checkpoint(self.folder.checkpoints, checkpoint, self._experiment.settings.keep_checkpoints)

    def finish(self, summary: dict[str, Any]) -> dict[str, Any]:
        """Writes the summary, which marks the run as finished."""
        self._record()
        return self._write_summary(summary)

    def accept_as_finished(self) -> dict[str, Any]:
        summary = self.folder.summary()
        self._resume_from(summary.get("steps", summary.get("rounds", 0)))
        summary = self._write_summary(summary)  # First, so that a kill cannot leave it accepted and unmarked.
        self._record()
        return summary

    def _write_summary(self, summary: dict[str, Any]) -> dict[str, Any]:
        summary = {key: value for key, value in summary.items() if key != "workdir"}  # The folder may move.
        if self.identity.accepted_code_changes:
            summary["accepted_code_changes"] = self.identity.accepted_code_changes
        write_json(self.folder.summary_file, summary)
        return summary | {"workdir": str(self.folder.path)}

    def _create(self) -> Checkpoint | None:
        experiment = self._experiment
        if changed := sorted({name for each in experiment.cached_runs.values() for name in each.changes}):
            self.identity = dataclasses.replace(self.identity, accepted_code_changes=[{"step": 0, "changed": changed}])
        self.identity.write(self.folder)
        record_provenance(self.folder, describe_processor() | {"winograd": uses_winograd()}, self._sources())
        write_json(self.folder.classes_file, experiment.dataset.class_names)
        self._record()
        chosen = {key: self.identity.settings[key] for key in AUTOMATIC}
        # Last, since it is what makes the folder a run.
        write_json(self.folder.config_file, without_secrets(CONFIG.stamp(experiment.config | chosen)))
        return None

    def _resume(self) -> Checkpoint | None:
        folder, checkpoint = self.folder, checkpoints.read_latest(self.folder.checkpoints)
        if checkpoint is None and folder.last_metrics()[0]:
            raise InputError(
                f"{folder.path} has metrics but no checkpoint. Restore one, or start again in another workdir."
            )
        with writing(folder.path):
            if checkpoint:
                checkpoints.set_aside_after(folder.checkpoints, checkpoint.progress.step)
            for leftover in folder.checkpoints.glob(f"{PARTIAL_PREFIX}*"):
                leftover.unlink()
            folder.divergence_file.unlink(missing_ok=True)
        self._resume_from(checkpoint.progress.step if checkpoint else 0)
        return checkpoint

    def _resume_from(self, step: int) -> None:
        assert self._recorded
        self.identity = self._recorded.resumed_as(self.identity, step, self.changes)
        if self.changes:
            log.info("%s resumes with changed code, as asked.", self.folder.path)

    def _record(self) -> None:
        """Writes what describes the run, if it is new or has changed. This comes before everything that is saved."""
        if self.identity == self._recorded:
            return
        experiment = self._experiment
        copy_sources(self.folder.path, self._sources())
        for path, text in self._descriptions.items():
            with atomic(path) as partial:
                partial.write_text(text, encoding="utf-8")
        if self._student:  # A finished run keeps its record.
            write_json(self.folder.network_file, self._student.facts())
        experiment.decided().write(self.folder, experiment.stored_dataset)
        self.identity.write(self.folder)
        self._recorded = self.identity

    def _sources(self) -> list[Source]:
        """The experiment file, the files of the plugins and layers in use, and the user's modules beside them."""
        config = self._experiment.config
        files = [ExperimentFile.find(self._source).path.resolve()] if self._source else []
        used = [plugin.source for plugin in plugins_in(config) if plugin.source]
        layers = custom_sources(self._experiment.student.model)
        beside = sources_within(plugin_folders(config["plugins"]))
        return [*(Source(file, file.read_bytes()) for file in files), *used, *beside, *layers]
