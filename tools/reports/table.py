"""The table's numbers, before any format."""

import collections
import statistics
from dataclasses import dataclass

from .arms import Arm
from .intervals import half_width


@dataclass(frozen=True)
class Row:
    """Accuracies are in percent. A figure that cannot be had, such as the deviation of one seed, is None."""

    arm: str
    settings: str
    seeds: int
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


@dataclass(frozen=True)
class Table:
    rows: list[Row]
    caption: str


def make_table(arms: list[Arm], baseline: Arm) -> Table:
    choosers = sorted({"held-out data" if arm.identity["holdout"] else "the test set" for arm in arms if arm.identity})
    caption = (
        "Test accuracy in percent, as mean and sample deviation over the finished seeds. "
        f"The best epoch is chosen on {' or, without a holdout, on '.join(choosers) or 'the test set'}. "
        "The difference is of last epochs, paired by seed, with Student's 95% interval."
    )
    return Table([_row(arm, baseline) for arm in arms], caption)


def _row(arm: Arm, baseline: Arm) -> Row:
    summaries = [folder.summary() for folder in arm.finished.values()]
    last, reference = _accuracies(arm, "final"), _accuracies(baseline, "final")
    best = list(_accuracies(arm, "best").values())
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
    )


def _accuracies(arm: Arm, which: str) -> dict[int, float]:
    return {seed: 100 * folder.summary()[which]["accuracy"] for seed, folder in arm.finished.items()}


def _mean(values: list[float]) -> float | None:
    return statistics.mean(values) if values else None
