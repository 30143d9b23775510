"""The table's numbers, before any format."""

import collections
import math
import re
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ..sweeps.manifest import validates
from .arms import MARKS, Arm
from .intervals import half_width
from .metrics import Metric


@dataclass(frozen=True)
class Row:
    """Accuracies are in percent. A figure that cannot be had, such as the deviation of one seed, is None."""

    arm: str
    settings: str
    seeds: int | None
    last_mean: float | None
    last_deviation: float | None
    best_mean: float | None
    best_deviation: float | None
    is_baseline: bool
    paired_seeds: int
    difference: float | None
    difference_low: float | None
    difference_high: float | None
    parameters: int | None
    macs: int | None
    train_seconds: float | None
    not_counted: str
    marks: str
    validation_mean: float | None = None
    validation_deviation: float | None = None
    # Which images the accuracies are of.
    reported_rows: str = ""
    validation_rows: str = ""
    # The mean and the deviation of each metric that was asked for.
    shown: list[tuple[float | None, float | None]] = field(default_factory=list)


@dataclass(frozen=True)
class Table:
    rows: list[Row]
    caption: str
    metrics: Sequence[Metric] = ()


@dataclass(frozen=True)
class Grid:
    """A table that is text already, with its headings first."""

    cells: list[list[str]]
    caption: str


def make_table(arms: list[Arm], baseline: Arm, metrics: Sequence[Metric] = ()) -> Table:
    summaries = [folder.summary() for arm in arms for folder in arm.finished.values()]
    rows = [replace(_row(arm, baseline), shown=[_last_values(arm, metric) for metric in metrics]) for arm in arms]
    caption = (
        f"Accuracy on {name_splits(summaries, 'test')} in percent, as mean and sample deviation over the finished "
        "seeds. The difference is of last epochs, paired by seed, with Student's 95% interval. "
    )
    if validated := [summary for summary in summaries if validates(summary["final"])]:
        rows.sort(key=lambda row: (row.validation_mean is None, -(row.validation_mean or 0)))
        caption += (
            f"Validation is the last epoch's accuracy on {name_splits(validated, 'validation')}, which ranks the arms "
            "and chooses the best epoch."
        )
    if len(validated) < len(summaries):
        caption += " Without validation rows, the best epoch is the last."
    caption = " ".join(caption.split())
    caption += " A further metric is its last logged value." if metrics else ""
    caption += "".join(f" {meaning}" for mark, meaning in MARKS.items() if any(mark in arm.marks for arm in arms))
    return Table(rows + _teacher_rows(arms, len(metrics)), caption, metrics)


def name_splits(summaries: list[dict[str, Any]], role: str) -> str:
    """The rows that these runs had in a role, "test" or "validation"."""
    stated = (summary.get("splits", {}).get(role) for summary in summaries)
    names = {
        f"the {each['examples']:,} images of the split {re.sub(r'[^A-Za-z0-9]+', ' ', each['name'])}"
        + f" ({each['copies']:,} of them copies of training images)" * bool(each["copies"])
        if each
        else f"the {role} split"
        for each in stated
    }
    return " or ".join(sorted(names)) or f"the {role} split"


def _last_values(arm: Arm, metric: Metric) -> tuple[float | None, float | None]:
    values = [value for folder in arm.finished.values() if (value := metric.last_value(folder)) is not None]
    return _mean(values), statistics.stdev(values) if len(values) > 1 and math.isfinite(sum(values)) else None


def _teacher_rows(arms: list[Arm], columns: int) -> list[Row]:
    """One for each teacher: its test accuracy where the evaluator `agreement` took it, or else its first score."""
    taught: dict[tuple[str, float | None, float | None], list[str]] = {}
    for arm in arms:
        summaries = [folder.summary() for folder in arm.finished.values()]
        on_test = [each["final"]["teacher_accuracy"] for each in summaries if "teacher_accuracy" in each["final"]]
        on_training = [each["teacher_accuracy"][0] for each in summaries if each.get("teacher_accuracy")]
        if values := [100 * accuracy for accuracy in on_test or on_training]:
            # A teacher that follows the student differs from seed to seed.
            deviation = statistics.stdev(values) if len(set(values)) > 1 else None
            where = "" if on_test else ", on training images"
            taught.setdefault((where, statistics.mean(values), deviation), []).append(arm.name)
    blank = replace(_row(Arm({}), Arm({})), seeds=None, shown=[(None, None)] * columns)
    rows = []
    for (where, mean, deviation), names in taught.items():
        whose = f" of {', '.join(names)}" if len(taught) > 1 else ""
        rows.append(replace(blank, arm=f"teacher{whose}{where}", last_mean=mean, last_deviation=deviation))
    return rows


def _row(arm: Arm, baseline: Arm) -> Row:
    summaries = [folder.summary() for folder in arm.finished.values()]
    last, reference = _accuracies(arm), _accuracies(baseline)
    best = [100 * each["best" if validates(each["final"]) else "final"]["accuracy"] for each in summaries]
    validation = [100 * each["final"]["validation_accuracy"] for each in summaries if validates(each["final"])]
    gains = [] if arm is baseline else [last[seed] - reference[seed] for seed in last if seed in reference]
    return Row(
        arm=arm.name,
        settings=" ".join(arm.differences),
        seeds=len(last),
        last_mean=_mean(list(last.values())),
        last_deviation=statistics.stdev(last.values()) if len(last) > 1 else None,
        best_mean=_mean(best),
        best_deviation=statistics.stdev(best) if len(best) > 1 else None,
        is_baseline=arm is baseline,
        paired_seeds=len(gains),
        difference=_mean(gains),
        difference_low=statistics.mean(gains) - half_width(gains) if len(gains) > 1 else None,
        difference_high=statistics.mean(gains) + half_width(gains) if len(gains) > 1 else None,
        parameters=summaries[0]["parameters"] if summaries else None,
        macs=summaries[0]["macs"] if summaries else None,
        train_seconds=_mean([summary["train_seconds"] for summary in summaries]),
        not_counted=", ".join(
            f"{count} {state if state in ('diverged', 'failed') else f'unfinished ({state})'}"
            for state, count in sorted(collections.Counter(arm.others).items())
        ),
        marks=", ".join(f"{count} {mark}" for mark, count in sorted(collections.Counter(arm.marks).items())),
        validation_mean=_mean(validation),
        validation_deviation=statistics.stdev(validation) if len(validation) > 1 else None,
        reported_rows=name_splits(summaries, "test") if summaries else "",
        validation_rows=name_splits(summaries, "validation") if validation else "",
    )


def _accuracies(arm: Arm) -> dict[int, float]:
    return {seed: 100 * folder.summary()["final"]["accuracy"] for seed, folder in arm.finished.items()}


def _mean(values: list[float]) -> float | None:
    return statistics.mean(values) if values else None
