"""A sweep's list of runs, kept in its folder as sweep.json."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from framework import InputError, RunFolder, locked, read_json, without_secrets, write_json


@dataclass(frozen=True)
class Run:
    arm: str
    seed: int
    folder: RunFolder
    # The flags of framework.main, apart from --workdir.
    flags: tuple[str, ...]
    # Such a run is started even if it has finished, to record that its change of code is accepted.
    has_other_code: bool = False
    # How many it takes in all.
    steps: int = 0

    @property
    def log_file(self) -> Path:
        return self.folder.path.with_suffix(".log")

    @property
    def failure_file(self) -> Path:
        """It exists while the last attempt is one that failed."""
        return self.folder.path.with_suffix(".failed")

    def command(self, python: str) -> list[str]:
        return [python, "-m", "framework.main", *self.flags, f"--workdir={self.folder.path}"]

    def state(self) -> str:
        status = self.folder.status()
        if status in ("new", "stopped") and self.failure_file.exists():
            return "failed"
        return "pending" if status == "new" else status

    def steps_done(self) -> int:
        line, _ = self.folder.last_metrics()
        return line["step"] if line else 0

    def detail(self) -> str:
        state = self.state()
        if state == "finished":
            final = self.folder.summary()["final"]
            chosen_on = f"validation accuracy {final['validation_accuracy']:.2%}, " if validates(final) else ""
            return f"{chosen_on}test accuracy {final['accuracy']:.2%}"
        if state in ("failed", "diverged"):
            return f"see {self.log_file}"
        return f"step {step}" if (step := self.steps_done()) else ""


def validates(evaluation: dict[str, Any]) -> bool:
    """Whether it has validation metrics of other rows than those that it reports."""
    return "validation_loss" in evaluation and evaluation["validation_loss"] != evaluation["loss"]


def read_manifest(root: Path) -> list[Run]:
    file = root / "sweep.json"
    try:
        stored: Any = read_json(file) if file.is_file() else {"format_version": 1, "runs": []}
        entries, _ = stored["runs"], stored["format_version"]
        return [Run(run["arm"], run["seed"], RunFolder(root / run["folder"]), tuple(run["flags"])) for run in entries]
    except (LookupError, TypeError):
        raise InputError(
            f"{file} does not list a sweep's runs. Remove it, and run the sweep's command again."
        ) from None


def record_runs(root: Path, runs: list[Run]) -> None:
    """Adds to the list. Folders are stored relative to the sweep's, so that it can be moved."""
    with locked(root / ".sweep.lock", wait=True):
        by_folder = {run.folder: run for run in [*read_manifest(root), *runs]}
        entries = [
            {"arm": run.arm, "seed": run.seed, "folder": str(run.folder.path.relative_to(root)), "flags": run.flags}
            for run in by_folder.values()
        ]
        write_json(root / "sweep.json", without_secrets({"format_version": 1, "runs": entries}))
