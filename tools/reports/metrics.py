"""The logged names that a report can show."""

from dataclasses import dataclass
from typing import Any

from framework import InputError, RunFolder
from framework.internal import suggest

from .arms import Arm


@dataclass(frozen=True)
class Metric:
    split: str
    key: str

    @property
    def name(self) -> str:
        return self.key if self.split == "eval" else f"{self.split}/{self.key}"

    @property
    def title(self) -> str:
        return f"{self.name} (%)" if self.key.endswith(("accuracy", "agreement")) else self.name

    def value_in(self, line: dict[str, Any]) -> float | None:
        if line["split"] != self.split or self.key not in line:
            return None
        return line[self.key] * (100 if self.key.endswith(("accuracy", "agreement")) else 1)

    def last_value(self, folder: RunFolder) -> float | None:
        line = _last_line(folder, self.split)
        return self.value_in(line) if line else None


def find_metrics(arms: list[Arm], names: list[str]) -> list[Metric]:
    """A name is an evaluation's, or else a training term's. `eval/NAME` and `train/NAME` say which."""
    known: dict[str, Metric] = {}
    for split in ("train", "eval") if names else ():
        for folder in (folder for arm in arms for folder in arm.finished.values()):
            for key in (_last_line(folder, split) or {}).keys() - {"step", "epoch", "split"}:
                known[key] = known[f"{split}/{key}"] = Metric(split, key)
    for name in names:
        if name not in known:
            raise InputError(
                f"--show: no finished run logged '{name}'. {suggest(name, {each.name for each in known.values()})}"
            )
    return list(dict.fromkeys(known[name] for name in names))


def _last_line(folder: RunFolder, split: str) -> dict[str, Any] | None:
    return folder.last_metrics(lambda line: line["split"] == split)[0]
