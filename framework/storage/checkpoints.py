"""Checkpoints: one file a step, atomic, and verified when written and when read.

The file is a NumPy `.npz` (so a zip, with a CRC for each member) of named arrays and a `progress` JSON.
"""

import contextlib
import dataclasses
import json
import re
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ..base.console import log
from ..base.errors import InputError, StillhouseError
from ..base.files import Arrays, atomic
from ..base.migrate import without_marks
from ..base.versions import CHECKPOINT


@dataclass
class Progress:
    """What a run knows beyond its arrays."""

    step: int = 0
    train_seconds: float = 0.0
    # Evaluations, each with its step.
    latest: dict[str, Any] | None = None
    best: dict[str, Any] | None = None
    # Since the validation accuracy last rose.
    stale_epochs: int = 0


@dataclass
class Checkpoint:
    """Named arrays in groups, such as model, ema, loss and optimizer. An empty group is not stored."""

    progress: Progress
    groups: dict[str, Arrays]

    @property
    def evaluated(self) -> dict[str, Arrays]:
        """The groups as they are evaluated and exported. A group `evaluated_NAME` has the arrays that differ."""
        return {name: arrays | self.groups.get(f"evaluated_{name}", {}) for name, arrays in self.groups.items()}

    @property
    def evaluated_arrays(self) -> Arrays:
        """The model as it is evaluated and exported: its average, if the run keeps one."""
        return self.evaluated.get("ema") or self.evaluated["model"]


def module_arrays(groups: dict[str, Arrays], module: str) -> Arrays:
    """Those of one of the loss's modules, in the order of `Network.arrays`."""
    arrays = groups.get("loss", {}) | groups.get("loss_statistics", {})
    return {name: array for name, array in arrays.items() if name.startswith(f"{module}/")}


class DamagedCheckpointError(InputError):
    """A checkpoint that is cut off or altered."""


def checkpoint_path(folder: Path, step: int) -> Path:
    return folder / f"step_{step:09d}.npz"


def list_checkpoints(folder: Path) -> list[Path]:
    """Oldest first."""
    return sorted(path for path in folder.glob("step_*.npz") if re.fullmatch(r"step_\d+\.npz", path.name))


def save_checkpoint(folder: Path, checkpoint: Checkpoint, keep: int) -> None:
    """Writes it, and only then removes all but the last `keep` and the best that each of those names."""
    members: dict[str, Any] = {
        f"{group}/{name}": array for group, arrays in checkpoint.groups.items() for name, array in arrays.items()
    }
    header = CHECKPOINT.stamp({"arrays": len(members), **dataclasses.asdict(checkpoint.progress)})
    path = checkpoint_path(folder, checkpoint.progress.step)
    with atomic(path) as partial:
        np.savez(partial, progress=np.array(json.dumps(header)), **members)
        with zipfile.ZipFile(partial) as written:
            if written.testzip():
                raise StillhouseError(f"{path} reads back differently from how it was written. Check the disk.")
    paths = list_checkpoints(folder)
    kept = set(paths[-keep:])
    for recent in paths[-keep:]:
        with contextlib.suppress(DamagedCheckpointError):
            if best := read_checkpoint(recent, arrays=False).progress.best:
                kept.add(checkpoint_path(folder, best["step"]))
    for old in set(paths) - kept:
        old.unlink()


def read_checkpoint(path: Path, arrays: bool = True) -> Checkpoint:
    groups: dict[str, Arrays] = {}
    try:
        with path.open("rb") as file, np.load(file) as stored:
            header = json.loads(stored["progress"].item())
            if header.pop("arrays") != len(stored.files) - 1 or (arrays and stored.zip.testzip()):
                raise ValueError("its contents fail their checksum")
            for key in stored.files[1:] if arrays else ():
                group, _, name = key.partition("/")
                groups.setdefault(group, {})[without_marks(name)] = stored[key]
    except Exception as error:  # A damaged zip can raise nearly anything.
        raise DamagedCheckpointError(f"the checkpoint {path} is damaged or missing ({error}).") from None
    CHECKPOINT.version_of(header, path)
    del header["format_version"]
    return Checkpoint(Progress(**header), groups)


def read_latest(folder: Path) -> Checkpoint | None:
    """The newest checkpoint that is whole. None only if there are no checkpoints at all."""
    paths = list_checkpoints(folder)
    for path in reversed(paths):
        try:
            return read_checkpoint(path)
        except DamagedCheckpointError as error:
            log.warning("%s Falling back to the one before.", error)
    if paths:
        raise InputError(f"every checkpoint in {folder} is damaged. Restore one, or start again in another workdir.")
    return None


def set_aside_after(folder: Path, step: int) -> None:
    """Renames the damaged checkpoints that a resume has passed over, so they do not count among the last few."""
    for path in list_checkpoints(folder):
        if path > checkpoint_path(folder, step):
            path.replace(path.with_suffix(".damaged"))
