"""The table's numbers, before any format."""

import collections
import math
import re
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from framework import RunFolder

from ..sweeps.scores import accuracy_in, ranking_evaluation, validates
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
    # For the best of several settings.
    best_setting: str = ""
    trials: int | None = None
    has_other_test_images: bool = False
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


def make_table(arms: list[Arm], baseline: Arm, metrics: Sequence[Metric] = (), is_ranked: bool = True) -> Table:
    summaries = [folder.summary() for arm in arms for folder in arm.finished.values()]
    rows = [replace(_row(arm, baseline), shown=[_last_values(arm, metric) for metric in metrics]) for arm in arms]
    kinds = {"accuracy" if "accuracy" in each["final"] else "agreement with the teacher" for each in summaries}
    caption = (
        f"{' or '.join(sorted(kinds)).capitalize() or 'Accuracy'} on {name_splits(summaries, 'test')} in percent, as "
        "mean and standard deviation over the finished seeds. The difference is of last epochs, paired by seed, with "
        "Student's 95% interval. "
    )
    if any(row.has_other_test_images for row in rows):
        caption += "An arm with other test images than the baseline's is not comparable, so it has no difference. "
    if validated := [summary for summary in summaries if validates(summary["final"])]:
        if is_ranked:
            rows.sort(key=lambda row: (row.validation_mean is None, -(row.validation_mean or 0)))
        has_patience = any(arm.identity.get("patience") for arm in arms)
        caption += (
            f"Validation is the accuracy on {name_splits(validated, 'validation')}, at the last epoch"
            f"{' or under patience at the best' if has_patience else ''}. It "
            f"{'ranks the arms and ' if is_ranked else ''}chooses the best epoch"
            f"{' and the best setting' if any(row.trials for row in rows) else ''}."
        )
    if len(validated) < len(summaries):
        caption += " Without a validation split, the best epoch is the last."
    caption = " ".join(caption.split())
    caption += " A further metric is its last logged value." if metrics else ""
    caption += "".join(f" {meaning}" for mark, meaning in MARKS.items() if any(mark in arm.marks for arm in arms))
    return Table(rows + _teacher_rows(arms, len(metrics)), caption, metrics)


def name_splits(summaries: list[dict[str, Any]], role: str) -> str:
    """The rows that these runs had in a role, "test" or "validation"."""
    stated = (summary.get("splits", {}).get(role) for summary in summaries)
    names = {
        f"the {each['examples']:,} images of the {re.sub(r'[^A-Za-z0-9]+', ' ', each['name'])} split"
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
    """One for each teacher: its test accuracy, or for a bank its score on training images."""
    taught: dict[tuple[str, float | None, float | None], list[str]] = {}
    for arm in arms:
        summaries = [folder.summary() for folder in arm.finished.values()]
        known = (each.get("teacher_test_accuracy", each["final"].get("teacher_accuracy")) for each in summaries)
        on_test = [each for each in known if each is not None]
        on_training = [each["teacher_accuracy"][0] for each in summaries if each.get("teacher_accuracy")]
        if values := [100 * accuracy for accuracy in on_test or on_training]:
            # A teacher that follows the student differs from seed to seed.
            deviation = statistics.stdev(values) if len(set(values)) > 1 else None
            where = "" if on_test else ", on training images"
            taught.setdefault((where, statistics.mean(values), deviation), []).append(arm.name)
    blank = replace(_row(Arm({}), Arm({})), seeds=None, shown=[(None, None)] * columns)
    rows = []
    for (where, mean, deviation), names in taught.items():
        whose = f" of {', '.join(names)}" if len(taught) > 1 or any(arm.name == "teacher" for arm in arms) else ""
        rows.append(replace(blank, arm=f"teacher{whose}{where}", last_mean=mean, last_deviation=deviation))
    return rows


def _row(arm: Arm, baseline: Arm) -> Row:
    summaries = [folder.summary() for folder in arm.finished.values()]
    last, reference = _accuracies(arm), _accuracies(baseline)
    best = [100 * accuracy_in(each["best" if validates(each["final"]) else "final"]) for each in summaries]
    ranking = [
        ranking_evaluation(arm.finished[seed])
        for seed, each in zip(last, summaries, strict=True)
        if validates(each["final"])
    ]
    validation = [100 * each["validation_accuracy"] for each in ranking]
    is_other = bool(last and reference) and _test_images(arm) != _test_images(baseline)
    gains = [] if arm is baseline or is_other else [last[seed] - reference[seed] for seed in last if seed in reference]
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
        parameters=_all_parameters(next(iter(arm.finished.values()))) if summaries else None,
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
        best_setting=" ".join(arm.setting),
        trials=arm.trials,
        has_other_test_images=is_other,
    )


def _test_images(arm: Arm) -> tuple[object, ...]:
    """Without labels, they have the classes of a teacher."""
    has_labels = "accuracy" in next(iter(arm.finished.values())).summary()["final"]
    return arm.identity.get("test_data"), has_labels or arm.identity.get("teacher")


def _all_parameters(folder: RunFolder) -> int:
    """The summaries of earlier releases count only the trainable ones."""
    summary, checkpoints = folder.summary(), sorted(folder.checkpoints.glob("step_*.npz"))
    if "all_parameters" in summary or not checkpoints:
        return summary.get("all_parameters", summary["parameters"])
    with np.load(checkpoints[-1]) as arrays:
        return sum(arrays[key].size for key in arrays.files if key.startswith("model/") and "/moving_" not in key)


def _accuracies(arm: Arm) -> dict[int, float]:
    return {seed: 100 * accuracy_in(folder.summary()["final"]) for seed, folder in arm.finished.items()}


def _mean(values: list[float]) -> float | None:
    return statistics.mean(values) if values else None
