"""The layout of a run's folder, and reading it. Nothing here needs TensorFlow."""

import contextlib
import json
import mmap
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from ..base import migrate
from ..base.checksums import NO_IMAGES, unpack_checksums
from ..base.errors import InputError
from ..base.files import local_path, read_json
from ..base.locks import is_locked
from ..base.text import class_name
from ..base.versions import NETWORK, SUMMARY

if TYPE_CHECKING:
    from ..contracts import Split

Status = Literal["new", "running", "stopped", "diverged", "finished"]


@dataclass(frozen=True)
class _Within:
    """A path within the folder."""

    name: str

    def __get__(self, folder: "RunFolder | None", _: type) -> Path:
        return folder.path / self.name if folder else Path(self.name)


@dataclass(frozen=True)
class RunFolder:
    """A folder that holds a run, or will."""

    path: Path

    def __init__(self, path: str | Path) -> None:
        object.__setattr__(self, "path", local_path(path))

    config_file = _Within("config.json")
    identity_file = _Within("identity.json")
    decisions_file = _Within("decisions.json")
    architecture_file = _Within("architecture.json")
    classes_file = _Within("classes.json")
    network_file = _Within("network.json")
    rows_file = _Within("rows.npz")
    provenance_file = _Within("provenance.json")
    diff_file = _Within("git.diff")
    log_file = _Within("train.log")
    tracking_file = _Within("tracking_id")
    metrics_file = _Within("metrics.jsonl")
    summary_file = _Within("summary.json")
    divergence_file = _Within("diverged.json")
    model_file = _Within("model.keras")
    search_file = _Within("search.jsonl")
    bank_file = _Within("bank.npy")
    lock_file = _Within(".lock")
    checkpoints = _Within("checkpoints")
    snapshots = _Within("snapshots")

    @property
    def is_search(self) -> bool:
        """Whether it holds a search for a pruned network, and no training."""
        return (
            self.search_file.is_file() and self.config_file.is_file() and "pruner.name" in self.identity()["settings"]
        )

    def architecture_of(self, classifier: str) -> Path:
        """Of one of the loss's classifiers, such as a peer, or with "" of the student."""
        return self.path / f"architecture.{classifier}.json" if classifier else self.architecture_file

    def classifier_names(self) -> list[str]:
        return sorted(file.stem.partition(".")[2] for file in self.path.glob("architecture.*.json"))

    def status(self) -> Status:
        if self.summary_file.is_file():
            return "finished"
        if is_locked(self.lock_file):
            return "running"
        if self.divergence_file.is_file():
            return "diverged"
        return "stopped" if self.config_file.is_file() else "new"

    def config(self) -> dict[str, Any]:
        """Every setting, nested as in an experiment file."""
        return migrate.read_config(self.config_file)

    def identity(self) -> dict[str, Any]:
        """What identity.json holds, in today's format: `settings` by dotted key, `fingerprints`, `code` and more."""
        return migrate.read_identity(self.identity_file)

    def rows(self, examples: int) -> tuple[np.ndarray, np.ndarray] | None:
        """Those that the run trains on and those that it holds out, unless its training split had another length."""
        if not self.rows_file.is_file():
            return migrate.unrecorded_rows(self.config(), examples)
        try:
            with np.load(self.rows_file) as stored:
                return (stored["train"], stored["held_out"]) if stored["examples"] == examples else None
        except Exception as error:  # A damaged zip can raise nearly anything.
            raise InputError(f"{self.rows_file} is damaged ({error}). Restore it from a copy.") from None

    def trained_on(self, split: "Split") -> np.ndarray:
        """The checksums of the images that the run is known to have learned from, in `split` or anywhere else."""
        if (recorded := self.network_facts().get("trained_on")) is not None:
            try:
                return unpack_checksums(recorded)
            except ValueError as error:
                raise InputError(f"{self.network_file} is damaged ({error}). Restore it from a copy.") from None
        is_its_own = (
            self.config_file.is_file() and self.identity()["fingerprints"]["training_data"] == split.fingerprint
        )
        rows = self.rows(len(split)) if is_its_own else None
        return split.checksums[rows[0]] if rows else NO_IMAGES

    def class_names(self) -> list[str]:
        names = read_json(self.classes_file)
        if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
            raise InputError(f'{self.classes_file} must hold a list of class names, like ["cat", "dog"]. Correct it.')
        return list(map(class_name, names))

    def network_facts(self) -> dict[str, Any]:
        """The record of its networks, as `StoredNetwork.facts` gives it. The names in classes.json may be edited."""
        if self.network_file.is_file():
            facts = NETWORK.read(self.network_file)
        else:
            facts = migrate.unrecorded_network(self.path) if self.config_file.is_file() else {}
        return facts | ({"class_names": self.class_names()} if self.classes_file.is_file() else {})

    def summary(self) -> dict[str, Any]:
        parts = ("before", "after") if self.is_search else ("final", "best")
        stored = SUMMARY.read(self.summary_file, **dict.fromkeys(parts, dict))
        del stored["format_version"]
        return stored | {"workdir": str(self.path)}

    def metrics(self) -> list[dict[str, Any]]:
        """The lines of metrics.jsonl, without a last one that is still being written or was cut off."""
        return list(self.stream_metrics())

    def rounds(self) -> list[dict[str, Any]]:
        """The lines of a search's search.jsonl."""
        try:
            return [json.loads(line) for line in self.search_file.read_bytes().splitlines()]
        except ValueError as error:
            raise InputError(f"{self.search_file} is not JSON lines ({error}). Restore it from a copy.") from None

    def stream_metrics(self) -> Iterator[dict[str, Any]]:
        """The same lines, read one at a time."""
        if self.metrics_file.is_file():
            with self.metrics_file.open("rb") as file:
                for number, line in enumerate(file, 1):
                    if line.endswith(b"\n") and line.strip():
                        yield self._parsed(line, f"line {number}")

    def last_metrics(self, wanted: Callable[[dict[str, Any]], bool] = bool) -> tuple[dict[str, Any] | None, int]:
        """The last line that is `wanted`, and the offset of its end. The lines before it are not read."""
        if self.metrics_file.is_file() and self.metrics_file.stat().st_size:
            with self.metrics_file.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as text:
                end = text.rfind(b"\n") + 1
                while end:
                    start = text.rfind(b"\n", 0, end - 1) + 1
                    if text[start:end].strip() and wanted(line := self._parsed(text[start:end], f"byte {start}")):
                        return line, end
                    end = start
        return None, 0

    def _parsed(self, text: bytes, place: str) -> dict[str, Any]:
        with contextlib.suppress(ValueError, LookupError, TypeError):
            line = json.loads(text)
            if isinstance(line["step"], int) and isinstance(line["epoch"], int | float) and line["split"]:
                return line
        raise InputError(f"{self.metrics_file} has a line that is not JSON metrics, at {place}. Repair or remove it.")
