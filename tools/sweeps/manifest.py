"""A sweep's list of runs, kept in its folder as sweep.json."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from framework import InputError, RunFolder
from framework.internal import locked, read_json, without_secrets, write_json

from .scores import accuracy_in, ranking_evaluation, validates

# The values that tuning has chosen, by key, as the text of flags.
Setting = tuple[tuple[str, str], ...]
STOPPED_EARLY = "stopped early"


@dataclass(frozen=True)
class Run:
    arm: str
    seed: int
    folder: RunFolder
    # The flags of framework.main, apart from --workdir.
    flags: tuple[str, ...]
    setting: Setting = ()
    is_trial: bool = False
    is_stopped_early: bool = False

    # The rest is known only to the command that has planned the run.
    # Such a run is started even if it has finished, to record that its change of code is accepted.
    has_other_code: bool = False
    steps: int = 0
    steps_per_epoch: int = 0
    stop_at_step: int | None = None
    # Digests of all its settings, and of those that decide its batches.
    settings_digest: str = ""
    batches_digest: str = ""

    @property
    def title(self) -> str:
        return " ".join([self.arm, *map("=".join, self.setting)])

    @property
    def log_file(self) -> Path:
        return self.folder.path.with_suffix(".log")

    @property
    def failure_file(self) -> Path:
        """It exists while the last attempt is one that failed."""
        return self.folder.path.with_suffix(".failed")

    def state(self) -> str:
        status = self.folder.status()
        if status == "stopped" and self.is_stopped_early:
            return STOPPED_EARLY
        if status in ("new", "stopped") and self.failure_file.exists():
            return "failed"
        return "pending" if status == "new" else status

    def needs_work(self) -> bool:
        state = self.state()
        if state == "finished":
            return self.has_other_code
        if self.is_trial and state in ("diverged", STOPPED_EARLY):
            return False
        return not (
            self.stop_at_step and self.saved_step() >= self.stop_at_step and self.evaluation_at(self.stop_at_step)
        )

    def is_company_at(self, step: int) -> bool:
        """Whether, without a kill, it would still be in a shared step there."""
        if (state := self.state()) == "diverged":
            last_epoch = math.ceil(read_json(self.folder.divergence_file)["step"] / self.steps_per_epoch)
            return step < last_epoch * self.steps_per_epoch
        return state not in ("finished", STOPPED_EARLY)

    def saved_step(self) -> int:
        return max((int(file.stem[5:]) for file in self.folder.checkpoints.glob("step_[0-9]*.npz")), default=0)

    def evaluation_at(self, step: int) -> dict[str, Any] | None:
        return self.folder.last_metrics(lambda line: line["split"] == "eval" and line["step"] == step)[0]

    def steps_done(self) -> int:
        line, _ = self.folder.last_metrics()
        return line["step"] if line else 0

    def detail(self) -> str:
        state = self.state()
        if state == "finished":
            ranking, final = ranking_evaluation(self.folder), self.folder.summary()["final"]
            scores = [f"validation accuracy {ranking['validation_accuracy']:.2%}"] if validates(final) else []
            kind = "test accuracy" if "accuracy" in final else "agreement with the teacher"
            return ", ".join(scores if self.is_trial else [*scores, f"{kind} {accuracy_in(final):.2%}"])
        if state in ("failed", "diverged"):
            return f"see {self.log_file}"
        return f"step {step}" if (step := self.steps_done()) else ""


def read_manifest(root: Path) -> list[Run]:
    file = root / "sweep.json"
    try:
        stored: Any = read_json(file) if file.is_file() else {"format_version": 1, "runs": []}
        entries, _ = stored["runs"], stored["format_version"]
        return [_as_run(entry, root) for entry in entries]
    except (LookupError, TypeError, AttributeError):
        raise InputError(
            f"{file} does not list a sweep's runs. Remove it, and run the sweep's command again."
        ) from None


def record_runs(root: Path, runs: list[Run]) -> None:
    """Adds to the list. Folders are stored relative to the sweep's, so that it can be moved."""
    with locked(root / ".sweep.lock", wait=True):
        by_folder = {run.folder: run for run in [*read_manifest(root), *runs]}
        entries = [_as_entry(run, root) for run in by_folder.values()]
        write_json(root / "sweep.json", without_secrets({"format_version": 1, "runs": entries}))


def _as_run(entry: dict[str, Any], root: Path) -> Run:
    tuning = tuple(entry.get("setting", {}).items()), entry.get("is_trial", False), entry.get("is_stopped_early", False)
    return Run(entry["arm"], entry["seed"], RunFolder(root / entry["folder"]), tuple(entry["flags"]), *tuning)


def _as_entry(run: Run, root: Path) -> dict[str, Any]:
    entry = {"arm": run.arm, "seed": run.seed, "folder": str(run.folder.path.relative_to(root)), "flags": run.flags}
    tuning = {"setting": dict(run.setting), "is_trial": run.is_trial, "is_stopped_early": run.is_stopped_early}
    return entry | (tuning if run.setting else {})
