"""Each arm's metrics over the epochs, for the page and as files."""

import csv
import io
import math
import re
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from framework import RunFolder

from .arms import Arm
from .charts import Curve, chart_file, over_seeds, thinned
from .formats import plain
from .metrics import Metric

CHARTS = {
    "Test accuracy (%)": Metric("eval", "accuracy"),
    "Validation accuracy (%)": Metric("eval", "validation_accuracy"),
    "Agreement with the teacher (%)": Metric("eval", "agreement"),
    "Test cross-entropy": Metric("eval", "loss"),
    "Training loss (each arm has its own objective)": Metric("train", "loss"),
    "Teachers kept": Metric("train", "teachers_kept"),
}
CSV_START = "arm,epoch,mean,lowest,highest"


def curves_of(
    arms: list[Arm], metrics: Sequence[Metric], reduce: Callable[[np.ndarray], np.ndarray] = thinned
) -> dict[str, list[Curve]]:
    """By the heading of each chart that has any."""
    charts = _charts(metrics)
    curves: dict[str, list[Curve]] = {heading: [] for heading in charts}
    for style, arm in enumerate(arms):
        seeds = [_values_by_epoch(folder, charts) for folder in arm.finished.values()]
        for heading, drawn in curves.items():
            if any(values := [each[heading] for each in seeds]):
                drawn.append(Curve(arm.name, style, reduce(over_seeds(values))))
    return {heading: drawn for heading, drawn in curves.items() if drawn}


def curve_files(arms: list[Arm], metrics: Sequence[Metric]) -> Iterator[tuple[str, str]]:
    """The name and the text of each. The CSV files have every logged point."""
    for heading, curves in curves_of(arms, metrics, reduce=np.asarray).items():
        metric, table = _charts(metrics)[heading], io.StringIO()
        name = re.sub(r"[^\w.@-]", "_", f"{metric.split}_{metric.key}")
        writer = csv.writer(table)
        writer.writerow(CSV_START.split(","))
        writer.writerows(
            [plain(curve.name), *(f"{each:.6g}" for each in row)] for curve in curves for row in curve.points
        )
        yield f"{name}.csv", table.getvalue()
        yield (
            f"{name}.svg",
            chart_file(heading, [Curve(each.name, each.style, thinned(each.points)) for each in curves]),
        )


def _charts(metrics: Sequence[Metric]) -> dict[str, Metric]:
    return CHARTS | {metric.title: metric for metric in metrics if metric not in CHARTS.values()}


def _values_by_epoch(folder: RunFolder, charts: dict[str, Metric]) -> dict[str, dict[float, float]]:
    """For each chart. Only one arm's are in memory at a time."""
    values: dict[str, dict[float, float]] = {heading: {} for heading in charts}
    for line in folder.stream_metrics():
        for heading, metric in charts.items():
            if (value := metric.value_in(line)) is not None and math.isfinite(value):
                values[heading][line["epoch"]] = value
    return values
