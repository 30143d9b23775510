"""Networks and their exports side by side: accuracy, size and measured latency."""

import html
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import framework
from framework import InputError, RunFolder, config_from_flags
from plugins.readers._runtimes import RUNTIMES, Runtime, open_export

from ..exports.examples import Examples, pictures
from ..exports.formats import silenced
from ..exports.networks import facts_of, in_float
from .charts import Curve, chart, stroke
from .formats import html_table
from .table import Grid

HEADINGS = ("Network", "Runtime", "Precision", "Accuracy", "Parameters", "MACs", "Size, MB", "Latency, ms")
ROUNDS, SECONDS_A_TURN = 15, 0.1


@dataclass
class Deployed:
    name: str
    runtime: Runtime
    facts: dict[str, Any]
    size: int
    accuracy: float = 0.0
    milliseconds: Sequence[float] = ()


def measure(sources: Sequence[str], config: str | None, overrides: dict[str, str], threads: int) -> list[Deployed]:
    """A source that is no export is measured as a float one, in the format of the first that is."""
    runs = {each: run for each in sources if (run := RunFolder(Path(each).expanduser())).config_file.is_file()}
    if not config and not runs:
        raise InputError("an export's accuracy needs its data. Give its run too, or an experiment as --config.")
    own = config or str(next(iter(runs.values())).config_file)
    data = config_from_flags(own, overrides, for_training=False)
    ending = next(suffix for each in sources if (suffix := Path(each).suffix.lower()) in RUNTIMES)
    networks = [_opened(source, ending, threads) for source in sources]
    examples = [Examples(data, each.facts) for each in networks]
    for network, own_examples in zip(networks, examples, strict=True):
        if not own_examples.has_its_classes:
            raise InputError(f"{network.name} has other classes than the dataset of {own}. Report on it apart.")
        if network.name in runs:
            _refuse_other_test_images(runs[network.name], own_examples, own)
    for network, own_examples in zip(networks, examples, strict=True):
        network.accuracy = own_examples.test_accuracy(network.runtime)
    _time_in_turns(networks)
    return networks


def deployment_table(networks: Sequence[Deployed], threads: int) -> Grid:
    rows = [list(HEADINGS)]
    for each in networks:
        facts, (low, median, high) = each.facts, statistics.quantiles(each.milliseconds, n=4)
        in_float = f", {facts['float_share']:.1%} of weights in float" if facts.get("float_share") else ""
        counts = ("-" if facts[key] is None else str(facts[key]) for key in ("parameters", "macs"))
        figures = f"{100 * each.accuracy:.2f}", *counts, f"{each.size / 1e6:.3g}"
        latency = f"{median:.3g} ({low:.3g} to {high:.3g})"
        rows.append([each.name, each.runtime.name, facts["precision"] + in_float, *figures, latency])
    processor = framework.describe_processor()
    caption = (
        "Test accuracy in percent, and latency at a batch of one as the median and the quartiles of "
        f"{ROUNDS} turns, with {threads} thread{'s' * (threads > 1)} of this CPU: {processor['name']} "
        f"({', '.join(processor['features'])}). A network that is no export is measured as its float export."
    )
    return Grid(rows, caption)


def render_deployment(networks: Sequence[Deployed], table: Grid) -> str:
    curves, legend = [], ""
    for style, each in enumerate(networks):
        curves.append(Curve(each.name, style, np.array([[np.median(each.milliseconds), *[100 * each.accuracy] * 3]])))
        legend += f'<li><svg><path d="M0 5H28" {stroke(style)}/></svg>{html.escape(each.name)}</li>'
    figure = chart("Test accuracy (%)", curves, "latency in milliseconds")
    return f"<section>{html_table(table)}</section><ul>{legend}</ul><div class=figures>{figure}</div>"


def _opened(source: str, ending: str, threads: int) -> Deployed:
    path = Path(source).expanduser()
    if path.suffix.lower() in RUNTIMES:
        with silenced():
            runtime = open_export(path, threads)
        return Deployed(source, runtime, runtime.facts, path.stat().st_size)
    model = framework.load_network(path if path.exists() else source)
    network = in_float(model, facts := facts_of(model, model.class_names), ending)
    data = network.with_facts(network.data, facts)
    return Deployed(source, network.run(data, threads), facts, len(data))


def _refuse_other_test_images(run: RunFolder, examples: Examples, config: str) -> None:
    """A run may have trained on another's test images."""
    seen = np.isin(examples.dataset.test.checksums, run.trained_on(examples.dataset.train))
    is_its_own = run.identity()["fingerprints"]["test_data"] == examples.dataset.test.fingerprint
    if seen.mean() > 0.01 and not is_its_own:
        raise InputError(f"{run.path} has trained on {seen.sum()} of the test images of {config}. Report on it apart.")


def _time_in_turns(networks: Sequence[Deployed]) -> None:
    """A machine's speed drifts, and short turns share that out evenly."""
    images = [pictures((*each.facts["image_size"], each.facts["channels"]), 1) for each in networks]
    turns = [[_turn(each.runtime, image) for each, image in zip(networks, images, strict=True)] for _ in range(ROUNDS)]
    for each, own in zip(networks, zip(*turns, strict=True), strict=True):
        each.milliseconds = own


def _turn(classify: Callable[[np.ndarray], np.ndarray], image: np.ndarray) -> float:
    time.sleep(0.05)  # The last runtime's threads may still be spinning.
    classify(image)
    times = [time.perf_counter()]
    while len(times) < 4 or times[-1] - times[0] < SECONDS_A_TURN:
        classify(image)
        times.append(time.perf_counter())
    return 1000 * float(np.median(np.diff(times)))
