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
from framework import Experiment, InputError, RunFolder, StoredNetwork, internal
from framework.internal import config_from_flags

from ..exports.examples import Examples, pictures
from ..exports.networks import facts_of, in_float, keras_logits
from ..runtimes import RUNTIMES, Runtime, open_export
from .charts import Curve, chart, stroke
from .formats import html_table
from .table import Grid

HEADINGS = (
    "Network",
    "Runtime",
    "Precision",
    "Accuracy",
    "Parameters",
    "MACs",
    "Size, MB",
    "Latency, ms",
    "Latency quartiles",
)
ROUNDS, SECONDS_A_TURN = 15, 0.1


@dataclass
class Deployed:
    name: str
    stored: StoredNetwork
    runtime: Runtime
    facts: dict[str, Any]
    size: int
    # None without a classifier.
    accuracy: float | None = None
    # Without labels, the accuracy is the agreement with the run's teacher.
    has_labels: bool = True
    milliseconds: Sequence[float] = ()


def measure(sources: Sequence[str], config: str | None, overrides: dict[str, str], threads: int) -> list[Deployed]:
    """A source that is not an export is exported in float, in the format of the first export."""
    experiment = _experiment(sources, config, overrides)
    ending = next(suffix for each in sources if (suffix := Path(each).suffix.lower()) in RUNTIMES)
    networks = [_opened(source, ending, threads) for source in sources]
    networks += _teachers_with_heads(sources, overrides, networks, ending, threads)
    classifiers = [(each, _checked_examples(experiment, each)) for each in networks if each.stored.has_head]
    for network, examples in classifiers:
        network.accuracy, network.has_labels = (
            examples.test_accuracy(network.runtime),
            experiment.dataset.test.has_labels,
        )
    _time_in_turns(networks)
    return networks


def deployment_table(networks: Sequence[Deployed], threads: int, has_caption: bool = True) -> Grid:
    processor = internal.describe_processor()
    machine = {"CPU": f"{processor['name']} ({', '.join(processor['features'])})", "Threads": str(threads)}
    columns = {} if has_caption else machine
    has_labels = all(each.has_labels for each in networks)
    rows = [[*(each if has_labels else each.replace("Accuracy", "Agreement") for each in HEADINGS), *columns]]
    for each in networks:
        facts, (low, median, high) = each.facts, statistics.quantiles(each.milliseconds, n=4)
        in_float = f", {facts['float_share']:.1%} of weights in float" if facts.get("float_share") else ""
        counts = ("-" if facts[key] is None else str(facts[key]) for key in ("parameters", "macs"))
        figures = "-" if each.accuracy is None else f"{100 * each.accuracy:.2f}", *counts, f"{each.size / 1e6:.3g}"
        latency = f"{median:.3g}", f"{low:.3g} to {high:.3g}"
        rows.append(
            [each.name, each.runtime.name, facts["precision"] + in_float, *figures, *latency, *columns.values()]
        )
    caption = (
        f"{'Test accuracy' if has_labels else 'Agreement with the teacher'} in percent, and latency at a batch of one "
        f"as the median of {ROUNDS} timings, with {threads} thread{'s' * (threads > 1)} of this CPU: "
        f"{machine['CPU']}. Runs and Keras files are first exported in float32."
    )
    return Grid(rows, caption)


def render_deployment(networks: Sequence[Deployed], table: Grid) -> str:
    curves, legend = [], ""
    for style, each in enumerate(networks):
        if each.accuracy is None:
            continue
        curves.append(Curve(each.name, style, np.array([[np.median(each.milliseconds), *[100 * each.accuracy] * 3]])))
        legend += f'<li><svg><path d="M0 5H28" {stroke(style)}/></svg>{html.escape(each.name)}</li>'
    figure = chart(f"{table.cells[0][3]} (%)", curves, "latency in milliseconds") if curves else ""
    return f"<section>{html_table(table)}</section><ul>{legend}</ul><div class=figures>{figure}</div>"


def _experiment(sources: Sequence[str], config: str | None, overrides: dict[str, str]) -> Experiment:
    """A run keeps the splits that it began with."""
    runs = _runs_among(sources)
    if not config and not runs:
        raise InputError("an export's accuracy needs its data. Give its run too, or an experiment as --config.")
    run = RunFolder(Path(config).parent) if config else runs[0]
    resolved = config_from_flags(config or str(run.config_file), overrides, for_training=False)
    is_of_the_run = not config or (Path(config) == run.config_file and run.identity_file.is_file())
    return internal.experiment_of(resolved, run.path) if is_of_the_run else framework.Experiment(resolved)


def _runs_among(sources: Sequence[str]) -> list[RunFolder]:
    return [run for each in sources if "://" not in each and (run := RunFolder(each)).identity_file.is_file()]


def _opened(source: str, ending: str, threads: int) -> Deployed:
    path = Path(source).expanduser()
    stored = framework.load_stored(path if path.exists() else source)
    if path.suffix.lower() in RUNTIMES:
        runtime = open_export(path, threads)
        return Deployed(source, stored, runtime, runtime.facts, path.stat().st_size)
    return _as_export(source, stored, ending, threads)


def _as_export(name: str, stored: StoredNetwork, ending: str, threads: int) -> Deployed:
    network = in_float(stored.model, facts := facts_of(stored), ending)
    data = network.with_facts(network.data, facts)
    return Deployed(name, stored, network.run(data, threads), facts, len(data))


def _teachers_with_heads(
    sources: Sequence[str], overrides: dict[str, str], listed: Sequence[Deployed], ending: str, threads: int
) -> list[Deployed]:
    """The first run's teacher, with its probe or its prompts, unless it is `listed` already."""
    run = next(iter(_runs_among(sources)), None)
    if not run or not (run.config()["teacher"] or {}).get("sources"):
        return []
    try:
        teacher = internal.teacher_of(config_from_flags(str(run.config_file), overrides, for_training=False), run.path)
        if any(_computes_the_same(each, teacher) for each in listed):
            return []
        return [_as_export(f"the teacher of {run.path}", teacher, ending, threads)]
    except InputError as error:
        framework.log.warning("The teacher of %s gets no row: %s", run.path, error)
        return []


def _computes_the_same(network: Deployed, teacher: StoredNetwork) -> bool:
    facts, keys = facts_of(teacher), ("image_size", "channels", "outputs", "parameters")
    if any(network.facts[key] != facts[key] for key in keys):
        return False
    pixels = pictures((*facts["image_size"], facts["channels"]), 2)
    return np.allclose(network.runtime(pixels), keras_logits(teacher.model, pixels), rtol=1e-3, atol=1e-3)


def _checked_examples(experiment: Experiment, network: Deployed) -> Examples:
    examples = Examples(experiment, network.stored, network.facts)
    if not examples.matched:
        raise InputError(f"the classes of {network.name} do not match the dataset's. Report on it apart.")
    seen, dataset = examples.matched.trained_on, experiment.dataset
    # An earlier release's export has fingerprints of its splits, and may have seen any of their training images.
    own = network.facts.get("data", {})
    if own.get("training_data") == dataset.train.fingerprint and own["test_data"] != dataset.test.fingerprint:
        seen = dataset.train.checksums
    experiment.refuse_seen(network.name, seen)
    return examples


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
