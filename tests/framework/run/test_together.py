"""Runs that share one step."""

import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import framework
from framework import DivergedError, RunFolder, Stopped
from framework.assembly.sharing import batches_for, sharing_batches
from framework.engine.step import Step
from tests.support import (
    BANK,
    DATA,
    acting_schedule,
    config_flag,
    crd_look_sam,
    finish,
    group,
    kd_sam,
    last_logged_step,
    logged,
    refused,
    saved,
    signal_self,
    small,
    start,
    tiny,
    tool,
    wait_until,
    watched_dataset,
    without_timing,
)


@pytest.fixture
def online():
    framework.Experiment(small(seed=7)).student.model.save("teacher.keras")
    return {"name": "online", "sources": ["teacher.keras"], "scan": False}


def assert_alike(first, second):
    np.testing.assert_allclose(logged(first), logged(second), rtol=1e-4)
    np.testing.assert_allclose(*(group(saved(each), "model", "loss", "memory") for each in (first, second)), atol=1e-4)
    for part in ("settings", "fingerprints", "code"):
        assert RunFolder(first).identity()[part] == RunFolder(second).identity()[part]


def groups_of(*configs):
    return sharing_batches(dict(enumerate(map(framework.Experiment, configs))))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("hardware", "names"),
    [({}, "linear bank kd hints crd"), ({"xla": "on", "replicas": 2, "model": "linear"}, "linear kd dkd")],
)
def test_each_run_equals_itself_alone(online, notes, hardware, names):
    same = {"views": 2, "micro_batch_size": 4} | hardware
    configs = {
        "linear": small(**same | {"model": "linear"}, epochs=1),
        "bank": kd_sam(**same),
        "kd": small(**same, loss="kd", teacher=online),
        "dkd": small(**same, loss="dkd", teacher=online),
        "hints": small(**same, loss={"name": "attention_transfer", "features": ["stage1"]}, teacher=online),
        "crd": crd_look_sam(**same),
    }
    configs = {name: configs[name] for name in names.split()}
    summaries = framework.train_together(configs)
    assert f"These {len(configs)} runs train together" in notes()
    for name, config in configs.items():
        alone = framework.train(config, f"alone/{name}")
        assert_alike(name, f"alone/{name}")
        assert summaries[name].keys() == alone.keys() and summaries[name]["steps"] == alone["steps"]


@pytest.mark.slow
@pytest.mark.parametrize("changes", [{}, {"xla": "on", "micro_batch_size": 4}])
def test_the_teacher_runs_once(online, changes):
    configs = [small(model="linear", loss=loss, teacher=online, **changes) for loss in ("kd", "dkd", "multi_view_kd")]

    def convolutions(experiments):
        first = experiments[0].make_learner()
        step = Step([first, *(each.make_learner(first) for each in experiments[1:])])
        shares = batches_for(experiments).at(0)
        graph = step.function(shares[0]).traced(*map(tf.convert_to_tensor, step.arguments(shares, 0, ()))).graph
        return sum(node.op == "Conv2D" for each in graph.as_graph_def().library.function for node in each.node_def)

    experiments = list(map(framework.Experiment, configs))
    assert convolutions(experiments) == convolutions(experiments[:1]) > 0


@pytest.mark.slow
def test_the_images_are_read_once():
    def reads(count):
        rows = []
        data = watched_dataset(on_train=lambda indices: rows.extend(indices))
        runs = {f"{count}/{n}": framework.Experiment(tiny(epochs=30, weight_decay=n / 100), data) for n in range(count)}
        framework.train_together(runs)
        return len(rows)

    assert 30 * 64 <= reads(3) < 1.5 * reads(1)


@pytest.mark.slow
def test_only_runs_that_see_the_same_batches_share(online):
    np.save("other.npy", np.load(BANK["path"]) + 1)
    taught = {"loss": "kd", "teacher": BANK}
    assert groups_of(small(), small(**taught), small(loss="kd", teacher=online), small(epochs=5)) == [[0, 1, 2, 3]]
    assert groups_of(small(**taught), small(loss="kd", teacher=BANK | {"path": "other.npy"}), small()) == [[0, 2], [1]]
    others = [{"seed": 1}, {"batch_size": 8}, {"micro_batch_size": 8}, {"views": 2}, {"mix": "mixup"}, {"holdout": 8}]
    others += [{"augmentation": "none"}, {"shuffle": False}, {"sampler": "balanced"}, {"label_noise": 0.5}]
    others += [{"tf32": False}, {"xla": "on"}, {"loss": "kd", "teacher": online | {"name": "replay", "count": 2}}]
    assert groups_of(small(), *(small(**each) for each in others)) == [[n] for n in range(1 + len(others))]


@pytest.mark.slow
def test_runs_that_cannot_share_are_trained_apart():
    summaries = framework.train_together({seed: tiny(seed=int(seed)) for seed in "01"})
    assert summaries["1"]["weights_sha256"] == framework.train(tiny(seed=1), "alone")["weights_sha256"]
    with refused("the same folder"):
        framework.train_together({"a": tiny(), "./a": tiny(epochs=3)})


@pytest.mark.slow
def test_a_run_that_diverges_or_runs_out_of_patience_leaves_the_others_going():
    same = {"holdout": 16, "epochs": 4}
    still = {"patience": 1, "schedule": {"name": "constant", "learning_rate": 0}}
    outcomes = framework.train_together(
        {"nan": tiny(**same, weight_decay=1e38), "still": tiny(**same, **still), "good": tiny(**same)}
    )
    assert isinstance(outcomes["nan"], DivergedError) and RunFolder("nan").status() == "diverged"
    assert (outcomes["still"]["steps"], outcomes["good"]["steps"]) == (6, 12)
    assert outcomes["good"]["weights_sha256"] == framework.train(tiny(**same), "alone")["weights_sha256"]


def runs_in(folder, **changes):
    configs = {"crd": crd_look_sam(epochs=3), "short": kd_sam(model="linear", epochs=2), "kd": kd_sam(model="linear")}
    return {f"{folder}/{name}": config | changes for name, config in configs.items()}


def assert_the_very_same(first, second):
    for one, other in zip(first, second, strict=True):
        assert without_timing(one) == without_timing(other)
        np.testing.assert_equal(saved(one), saved(other))


@pytest.mark.slow
def test_runs_that_were_saved_at_different_steps_resume_exactly():
    framework.train_together(whole := runs_in("whole", checkpoint_every_steps=1, keep_checkpoints=99))
    shutil.copytree("whole", "broken")
    broken = runs_in("broken", checkpoint_every_steps=1, keep_checkpoints=99)
    for workdir, step in zip(broken, (3, 8, 6), strict=True):
        Path(workdir, "summary.json").unlink()
        for file in Path(workdir, "checkpoints").iterdir():
            if int(file.stem[5:]) > step:
                file.unlink()
    framework.train_together(broken)
    assert_the_very_same(whole, broken)


@pytest.mark.slow
def test_a_signal_saves_every_run_and_each_can_be_resumed_alone():
    stops = [5]
    acting_schedule("stopping", lambda step: step in stops and signal_self())
    runs = {"a": small(schedule="stopping"), "b": small(optimizer="sam")}
    with pytest.raises(Stopped):
        framework.train_together(runs)
    assert [max(Path(each, "checkpoints").iterdir()).stem[-1] for each in runs] == ["6", "6"]
    framework.train(runs["b"], "b")
    framework.train(runs["b"], "alone")
    assert_alike("b", "alone")


@pytest.mark.slow
def test_a_killed_sweep_of_runs_that_train_together_resumes_exactly():
    flags = (
        config_flag(small(epochs=40, checkpoint_every_steps=7)),
        "--vary=optimizer.name=nesterov,sam",
        "--together=2",
    )
    with Path("log").open("w") as log:
        sweep = start(*flags, "--workdir=broken", module="tools.sweep", prefix=["setsid"], stderr=log)
        wait_until(lambda: last_logged_step("broken/optimizer.name=sam/seed0") > 20, sweep)
        os.killpg(sweep.pid, signal.SIGKILL)
        finish(sweep, -signal.SIGKILL)
    wait_until(lambda: all(RunFolder(each).status() == "stopped" for each in Path("broken").glob("*/seed0")))
    for workdir in ("broken", "whole"):
        tool("sweep", *flags, f"--workdir={workdir}")
    assert_the_very_same(*(sorted(Path(each).glob("*/seed0")) for each in ("whole", "broken")))
    assert "These 2 runs train together" in Path("whole/optimizer.name=nesterov/seed0.log").read_text()


@pytest.mark.slow
def test_a_shared_teacher_is_scored_on_each_runs_own_test_images(online):
    np.savez("other.npz", **DATA | {"x_test": DATA["x_test"][:7], "y_test": DATA["y_test"][:7]})
    configs = {"a": tiny(), "b": tiny(dataset={"name": "npz", "path": "other.npz"})}
    summaries = framework.train_together(
        {name: each | {"loss": "kd", "teacher": online} for name, each in configs.items()}
    )
    is_right = np.argmax(framework.load_network("teacher.keras")(DATA["x_test"]), 1) == DATA["y_test"]
    assert [each["teacher_test_accuracy"] for each in summaries.values()] == [is_right.mean(), is_right[:7].mean()]
