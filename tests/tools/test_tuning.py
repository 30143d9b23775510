"""Searches for each arm's best setting. Most run their jobs in this process."""

import csv
import io
import json
import re
import shlex
from pathlib import Path

import numpy as np
import pytest

from framework import RunFolder, internal
from tests.support import DATA, ROOT, command, config_flag, refused, tiny, tool
from tools.sweeps import choosing, local
from tools.sweeps.manifest import read_manifest
from tools.sweeps.spaces import Choices, Range, spaces_of

RATE = "--tune=schedule.learning_rate=log:0.00001:0.1"


class KilledError(Exception):
    pass


@pytest.fixture
def started(monkeypatch):
    """Each job's runs. A None in it kills the sweep after its next job."""
    jobs_done = []

    def run_all(jobs, *_):
        for job in jobs:
            tool("tools.sweeps.worker", job.command()[-1])
            jobs_done.append(job.runs)
            if None in jobs_done:
                raise KilledError
        return [0] * len(jobs)

    monkeypatch.setattr(local, "run_all", run_all)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    return jobs_done


def sweep(*flags, workdir="sweep", **changes):
    config = tiny(dataset="digits", train_examples=256, holdout=128, batch_size=64, epochs=3) | changes
    return tool("sweep", config_flag(config), f"--workdir={workdir}", "--together=8", *flags)


def trials(workdir="sweep"):
    return [run for run in read_manifest(Path(workdir)) if run.is_trial]


@pytest.mark.slow
def test_every_arm_gets_its_trials_and_the_best_by_validation_gets_the_seeds(started):
    printed = sweep(RATE, "--vary=optimizer.name=nesterov,sgd", "--trials=8", "--seeds=2")
    rows = {row["arm"]: row for row in csv.DictReader(io.StringIO(tool("report", "sweep", "--format=csv")))}
    for arm, row in rows.items():
        own = [run for run in trials() if run.arm == arm]
        finals = {run.setting: run.folder.summary()["final"] for run in own if run.state() == "finished"}
        best = max(finals, key=lambda each: (finals[each]["validation_accuracy"], -finals[each]["validation_loss"]))
        assert (row["best_setting"], row["trials"], row["seeds"]) == ("=".join(best[0]), "8", "2")
        assert len({run.setting for run in own}) == 8 and f"| {arm} | {row['best_setting']} | 8 | 2 |" in printed
    assert len(rows) == 2 and len(read_manifest(Path("sweep"))) == 18


@pytest.mark.slow
def test_a_killed_search_ends_as_an_unbroken_one_and_repeats_no_trial(started):
    flags = RATE, "--trials=6", "--seeds=2"
    sweep(*flags, workdir="whole")
    jobs = len(started)
    started[:] = [None]
    for _ in range(jobs):
        with pytest.raises(KilledError):
            sweep(*flags)
    sweep(*flags)
    assert len(started) == 1 + jobs
    assert Path("sweep/sweep.json").read_text() == Path("whole/sweep.json").read_text()


@pytest.mark.slow
def test_the_test_split_takes_no_part(started):
    for name, labels in (("first", DATA["y_test"]), ("second", np.roll(DATA["y_test"], 1))):
        np.savez(f"{name}.npz", **DATA | {"y_test": labels})
        data = {"name": "npz", "path": f"{name}.npz"}
        sweep(RATE, "--trials=5", "--seeds=2", workdir=name, dataset=data, train_examples=0, holdout=16, batch_size=16)
    first, second = (
        [(run.setting, run.seed, run.state()) for run in read_manifest(Path(each))] for each in ("first", "second")
    )
    assert first == second


@pytest.mark.slow
def test_a_poor_trial_stops_early_and_one_that_diverges_is_a_result(started, monkeypatch):
    rates = iter([["0.02", "0.03", "0.04", "1e38"], ["1e-09"]])
    monkeypatch.setattr(
        choosing, "next_settings", lambda *_: [(("schedule.learning_rate", each),) for each in next(rates)]
    )
    flags = "--tune=schedule.learning_rate=log:1e-9:1e38", "--trials=5"
    sweep(*flags)
    assert [run.state() for run in trials()] == [*["finished"] * 3, "diverged", "stopped early"]
    assert trials()[-1].steps_done() == trials()[0].steps_done() // 3
    jobs = len(started)
    sweep(*flags)
    assert len(started) == jobs
    with refused("can be widened, but not changed"):
        sweep("--tune=schedule.learning_rate=0.5:1")


def test_without_a_validation_split_it_is_refused(started):
    with refused("needs a validation split", "holdout"):
        sweep(RATE, holdout=0)
    assert not Path("sweep").exists()


def spaces(*tuned, fixed=()):
    arms = {name: {"optimizer.name": name} for name in ("nesterov", "sam")}
    return spaces_of(config_flag(tiny()).removeprefix("--config="), arms, list(tuned), fixed)


def test_an_option_is_tuned_in_the_arms_that_have_it_and_its_type_decides_the_range():
    found = spaces("optimizer.rho=0:1", "optimizer.momentum=0.8,0.9", "epochs=1:9")
    momenta, epochs = Choices(("0.8", "0.9")), Range(1, 9, False, is_whole=True)
    assert found["nesterov"] == {"optimizer.momentum": momenta, "epochs": epochs}
    assert found["sam"] == {"optimizer.rho": Range(0, 1, False), "optimizer.base.momentum": momenta, "epochs": epochs}


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("optimizer.roh=0:1", "optimizer.roh is not an option"),
        ("weight_decay=log:0:1", "above 0"),
        ("weight_decay=2:1", "LOW below HIGH"),
        ("weight_decay=0.1", "neither a range nor a list"),
        ("holdout=0.1,0.2", "cannot be tuned"),
        ("epochs=1:3", "set twice"),
    ],
)
def test_a_wrong_space_is_refused(flag, message):
    with refused(message):
        spaces(flag, fixed=["epochs"])


def test_the_first_trials_span_the_range():
    first = choosing.next_settings({"rate": Range(1e-4, 1, is_log=True)}, [], [], 4)
    assert sorted(float(value) for ((_, value),) in first) == [0.000316, 0.00316, 0.0316, 0.316]


def test_a_list_is_tried_once_each_and_a_narrow_range_keeps_its_digits():
    space = {"a": Choices(("x", "y", "z")), "b": Range(1, 2, False, is_whole=True)}
    first = choosing.next_settings(space, [], [], 4)
    rest = choosing.next_settings(space, [choosing.Result(each, None, 0.5) for each in first], first, 4)
    assert len({*first, *rest}) == len(first) + len(rest) == 6
    assert (Range(0.01, 1, True).text(0.123456), Range(0.99, 0.999, False).text(0.9912345)) == ("0.123", "0.99123")


@pytest.mark.slow
def test_a_short_form_of_the_manuals_example():
    text = (ROOT / "docs" / "ablations.md").read_text().replace("\\\n", " ")
    words = shlex.split(re.search(r"python -m tools.sweep (--config=experiments/digits_table.py.*)", text)[1])
    short = "--trials=2", "--seeds=1", "--config.epochs=3", "--config.teacher.experiment.epochs=3"
    printed = command(f"--config={ROOT}/{words[0][9:]}", *words[1:], *short, module="tools.sweep").stdout
    assert sorted(re.findall(r"^\| (\w+) \| schedule.learning_rate=\S+ \| 2 \| 1 \|", printed, re.M)) == [
        "ce",
        "dkd",
        "kd",
    ]
    (teacher,) = map(RunFolder, internal.cache_root().glob("teachers/*/run"))
    accuracy = json.loads(teacher.summary_file.read_text())["final"]["accuracy"]
    assert f"| teacher |  | - | - | {100 * accuracy:.2f} |" in printed


@pytest.mark.slow
def test_two_searches_that_share_a_trial_each_keep_their_own_best(started):
    for name, rates in (("first", "0.05,0.02"), ("second", "0.05,1e38")):
        sweep(f"--tune=schedule.learning_rate={rates}", workdir=f"runs/{name}", epochs=1)
    rows = {row["arm"]: row for row in csv.DictReader(io.StringIO(tool("report", "runs", "--format=csv")))}
    assert {arm: row["trials"] for arm, row in rows.items()} == {"first/default": "2", "second/default": "2"}
    alone = next(csv.DictReader(io.StringIO(tool("report", "runs/second", "--format=csv"))))
    assert rows["second/default"]["best_setting"] == alone["best_setting"] == "schedule.learning_rate=0.05"
    with refused("have the seed 0"):
        sweep("--tune=schedule.learning_rate=0.05,0.02", "--config.seed=1", workdir="runs/first", epochs=1)
