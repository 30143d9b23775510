"""Guarantee 2, and checkpoints that survive what disks do."""

import errno
import json
import signal
import time
from pathlib import Path

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import framework
from framework import StillhouseError, Stopped
from framework.storage import checkpoints
from tests.support import (
    BANK,
    acting_schedule,
    kd_sam,
    logged,
    mutations,
    refused,
    signal_self,
    small,
    snapshot,
    tiny,
    watched_dataset,
    without_timing,
)


def steps_saved(workdir="run"):
    return [int(path.stem[5:]) for path in checkpoints.list_checkpoints(Path(workdir, "checkpoints"))]


def assert_same_run(config, workdir="run"):
    resumed, whole = framework.train(config, workdir), framework.train(config, "whole")
    assert resumed | {"train_seconds": 0} == whole | {"train_seconds": 0, "workdir": str(workdir)}
    assert without_timing(workdir) == without_timing("whole")


@pytest.mark.slow
def test_stops_in_mid_epoch_at_an_epochs_end_and_around_a_rate_drop():
    schedule = {"name": "step", "learning_rate": 0.05, "decay_points": [2]}
    config = kd_sam(schedule=schedule, log_every_steps=3, ema_decay=0.5, precision="float16")
    for step in (2, 4, 7, 9):
        assert framework.train(config, "run", stop_at_step=step) == {"steps": step, "workdir": "run"}
    assert_same_run(config)
    assert logged("run", key="step") == [3, 6, 9, 12] and logged("run", "eval", "step") == [4, 8, 12]
    assert logged("run", key="learning_rate") == pytest.approx([0.05, 0.05, 0.035, 0.005])


@pytest.mark.slow
@pytest.mark.parametrize(("moment", "stopped_at"), [("start-up", 0), ("a step", 1), ("evaluation", 4)])
def test_a_signal_at_any_moment_saves_and_loses_nothing(moment, stopped_at):
    handler = signal.getsignal(signal.SIGINT)

    def reach(place):
        if place == moment and not Path("signalled").exists():
            Path("signalled").touch()
            signal_self()

    acting_schedule("signalling", lambda _: reach("a step"))
    config, dataset = (
        small(schedule="signalling"),
        watched_dataset(lambda _: reach("start-up"), lambda _: reach("evaluation")),
    )
    with pytest.raises(Stopped):
        framework.train(framework.Experiment(config, dataset), "run")
    assert steps_saved()[-1] == stopped_at and logged("run", "eval") == []
    assert signal.getsignal(signal.SIGINT) is handler
    assert_same_run(config)


def test_the_time_limit_stops_and_elapsed_time_saves():
    with pytest.raises(Stopped, match="time limit"):
        framework.train(tiny(time_limit_seconds=1, epochs=100_000), "limited")
    assert steps_saved("limited")[-1] == len(logged("limited"))
    framework.train(tiny(checkpoint_every_seconds=1e-9, keep_checkpoints=99), "run")
    assert steps_saved() == list(range(9))


def test_the_last_few_and_the_best_are_kept():
    # The last epochs climb the loss, so they are not the best on any CPU.
    framework.register("schedule", "turning")(lambda: lambda step: 0.05 if step < 81 else -0.5)
    summary = framework.train(small(epochs=30, holdout=16, keep_checkpoints=2, schedule="turning"), "run")
    scores = logged("run", "eval", "validation_accuracy")
    assert summary["best"]["step"] == max(zip(scores, range(3, 91, 3), strict=True))[1]
    assert summary["best"]["step"] < 87 and steps_saved() == [summary["best"]["step"], 87, 90]


@pytest.mark.slow
def test_a_damaged_checkpoint_falls_back_and_no_step_is_logged_twice(notes):
    framework.train(small(), "run", stop_at_step=6)
    newest = Path("run/checkpoints/step_000000006.npz")
    newest.write_bytes(newest.read_bytes()[:-30])
    with Path("run/metrics.jsonl").open("a") as file:
        file.write('{"step": 7, "spl')
    assert_same_run(small())
    assert "step_000000006.npz is damaged" in notes() and "Resuming from step 4" in notes()
    events = EventAccumulator("run").Reload().Scalars("train/loss")
    assert [event.step for event in events] == list(range(1, 9))
    assert [event.value for event in events] == pytest.approx(logged("run"))


@pytest.mark.slow
def test_tensorboard_shows_a_run_that_resumed_on_a_node_with_a_slower_clock():
    framework.train(small(), "run", stop_at_step=6)
    (first,) = Path("run").glob("events.*")
    first.rename(f"run/events.out.tfevents.{int(time.time()) + 3600}.999999999")
    framework.train(small(), "run")
    events = EventAccumulator("run").Reload().Scalars("train/loss")
    assert [event.step for event in events] == list(range(1, 9))


def test_a_run_never_starts_over_silently():
    framework.train(tiny(), "run", stop_at_step=6)
    for path in Path("run/checkpoints").iterdir():
        path.write_bytes(b"")
    before = snapshot("run")
    with refused("every checkpoint"):
        framework.train(tiny(), "run")
    assert snapshot("run") == before
    for path in Path("run/checkpoints").iterdir():
        path.unlink()
    with refused("no checkpoint"):
        framework.train(tiny(), "run")


def test_a_mutated_checkpoint_is_read_right_or_refused():
    framework.train(tiny(), "run", stop_at_step=4)
    path = Path("run/checkpoints/step_000000004.npz")
    whole, refusals = checkpoints.read_checkpoint(path), 0
    for data in mutations(path.read_bytes(), seed=0, count=300):
        path.write_bytes(data)
        try:
            read = checkpoints.read_checkpoint(path)
        except checkpoints.DamagedCheckpointError:
            refusals += 1
        else:
            assert read.progress == whole.progress
            np.testing.assert_equal(read.groups, whole.groups)
    assert refusals > 200


@pytest.mark.slow
def test_a_full_disk_is_named_and_harms_no_checkpoint(monkeypatch):
    framework.train(tiny(keep_checkpoints=1), "run", stop_at_step=2)
    before = snapshot("run/checkpoints")

    def full(path, **_):
        path.write_bytes(b"PK")
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patched, pytest.raises(StillhouseError, match=r"step_000000004\.npz: No space"):
        patched.setattr(np, "savez", full)
        framework.train(tiny(keep_checkpoints=1), "run")
    assert snapshot("run/checkpoints") == before
    assert_same_run(tiny())


def test_another_runs_folder_is_refused_with_the_difference_and_untouched():
    framework.train(tiny(), "run", stop_at_step=1)
    before = snapshot("run")
    for mode in (framework.train, framework.evaluate, framework.check):
        with refused("epochs: 2 in the run, 3 now", "optimizer.name: nesterov in the run, sam now"):
            mode(tiny(epochs=3, optimizer="sam"), "run")
    assert snapshot("run") == before
    Path("run/config.json").unlink()
    with refused("no config.json"):
        framework.train(tiny(), "run")


@pytest.mark.slow
def test_a_finished_run_can_go_on_as_the_start_of_a_longer_one():
    summary = framework.train(small(), "run")
    assert framework.evaluate(small(init_from="run", seed=5)) | {"step": 8} == summary["final"]
    framework.train(small(init_from="run"), "longer")
    assert logged("longer")[0] < logged("run")[0]
    with refused("init_from: changed"):
        framework.train(small(), "longer")


@pytest.mark.slow
def test_an_experiment_can_be_trained_again_and_resumed_after_it_was_built():
    experiment = framework.Experiment(small(keep_every_epochs=1))
    assert len({framework.train(experiment, name)["weights_sha256"] for name in ("one", "two")}) == 1
    framework.train(small(replicas=2), "run", stop_at_step=1)
    framework.train(experiment, "run")
    framework.train(small(micro_batch_size=8), "whole")
    assert logged("run") == pytest.approx(logged("whole"), abs=1e-5)
    framework.train(experiment, "three")
    assert logged("three") == logged("one") != logged("run") and experiment.micro_batch_size == 16


def rewrite_tally(path, change):
    with np.load(path) as stored:
        members = change(dict(stored))
    header = json.loads(members.pop("progress").item()) | {"arrays": len(members)}
    np.savez(path, progress=np.array(json.dumps(header)), **members)


@pytest.mark.slow
def test_a_release_may_log_more_names_or_fewer_than_a_stopped_run_did():
    config = tiny(loss="kd", teacher=BANK, log_every_steps=4)
    framework.train(config, "run", stop_at_step=2)
    renamed = {"tally/kd": "tally/retired"}
    rewrite_tally("run/checkpoints/step_000000002.npz", lambda old: {renamed.get(k, k): v for k, v in old.items()})
    framework.train(config, "run", stop_at_step=3)
    assert framework.train(config, "run")["weights_sha256"] == framework.train(config, "whole")["weights_sha256"]
    expected = without_timing("whole")
    del expected[0]["kd"]  # Its mean would have lacked two of the four steps.
    assert without_timing("run") == expected


def test_a_resume_reads_only_the_end_of_the_metrics():
    framework.train(tiny(), "run", stop_at_step=2)
    file = Path("run/metrics.jsonl")
    file.write_text("never read\n" + file.read_text())
    framework.train(tiny(), "run")
    assert len(file.read_text().splitlines()) == 1 + 8 + 2


@pytest.mark.slow
@pytest.mark.parametrize("name", ["identity.json", "config.json", "metrics.jsonl", "summary.json"])
@pytest.mark.parametrize("text", ["{}", "[1]", '{"format_version": "1"}'])
def test_a_side_file_of_the_wrong_shape_is_named(name, text):
    framework.train(tiny(), "run", stop_at_step=0)
    Path("run", name).write_text(text + "\n")
    with refused(name):
        framework.train(tiny(), "run")


@pytest.mark.parametrize(("name", "newer"), [("config.json", 2), ("identity.json", 5), ("decisions.json", 2)])
def test_each_format_has_its_own_version_and_refuses_a_newer_one(name, newer):
    framework.train(tiny(), "run", stop_at_step=0)
    file = Path("run", name)
    file.write_text(json.dumps(json.loads(file.read_text()) | {"format_version": newer}))
    with refused(name, f"reads up to {newer - 1}"):
        framework.train(tiny(), "run")
