"""The processes of a sweep, each of which trains one run, or several together."""

import json
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from .manifest import Run


@dataclass(frozen=True)
class Job:
    runs: tuple[Run, ...]

    def command(self) -> list[str]:
        runs = [
            {
                "workdir": str(run.folder.path),
                "flags": run.flags,
                "planned": run.settings_digest,
                "is_trial": run.is_trial,
            }
            for run in self.runs
        ]
        order = {"runs": runs, "stop_at_step": self.runs[0].stop_at_step}
        return [sys.executable, "-m", f"{__package__}.worker", json.dumps(order)]

    def prepare_log(self) -> Path:
        """The first run's, to which those of the others point."""
        first = self.runs[0].log_file
        for run in self.runs:
            run.log_file.parent.mkdir(parents=True, exist_ok=True)
            if run.log_file != first:
                with run.log_file.open("a", errors="surrogateescape") as file:
                    print(f"It trains together with other runs. Their output is in {first}.", file=file)
        return first


def jobs_for(runs: Sequence[Run], together: int) -> list[Job]:
    """The groups are formed before finished runs are left out, so that a run has the same company after a kill."""
    groups: list[list[Run]] = []
    latest: dict[tuple[str, int | None], list[Run]] = {}
    for run in runs:
        key = run.batches_digest, run.stop_at_step
        if key not in latest or len(latest[key]) == together:
            latest[key] = []
            groups.append(latest[key])
        latest[key].append(run)
    return [Job(remaining) for remaining in map(_remaining, groups) if remaining]


def _remaining(group: list[Run]) -> tuple[Run, ...]:
    free = [run for run in group if run.state() != "running"]
    if not (due := [run for run in free if run.needs_work()]):
        return ()
    step = min(run.saved_step() for run in due)
    return tuple(run for run in free if run in due or run.is_company_at(step))
