"""What the loop does besides the steps: saving beside them, evaluating from the device, and profiling."""

import threading
from pathlib import Path

import numpy as np
import pytest
from tensorflow.tsl.profiler.protobuf import xplane_pb2

import framework
from framework import StillhouseError
from framework.storage import checkpoints
from tests.gpu_placement import StandIn
from tests.support import DATA, acting_schedule, command, config_flag, logged, refused, tiny, watched_dataset


@pytest.mark.slow
def test_training_goes_on_while_a_checkpoint_of_its_own_step_is_written(monkeypatch):
    reached, save = threading.Event(), checkpoints.save_checkpoint

    def slow(folder, checkpoint, keep):
        if checkpoint.progress.step == 4:
            assert reached.wait(60), "training waits for the disk"
        save(folder, checkpoint, keep)

    acting_schedule("noting", lambda step: step == 7 and reached.set())
    framework.train(tiny(), "stopped", stop_at_step=4)
    monkeypatch.setattr(checkpoints, "save_checkpoint", slow)
    framework.train(tiny(schedule="noting"), "run")
    written, expected = (
        checkpoints.read_checkpoint(Path(name, "checkpoints/step_000000004.npz")) for name in ("run", "stopped")
    )
    assert (written.progress.step, written.progress.latest) == (4, expected.progress.latest)
    np.testing.assert_equal(written.groups, expected.groups)


@pytest.mark.slow
@pytest.mark.parametrize("failing_step", [0, 16, 32])
def test_a_failed_write_stops_the_run_at_once_and_leaves_it_unfinished(monkeypatch, failing_step):
    save, failed = checkpoints.save_checkpoint, threading.Event()

    def failing(folder, checkpoint, keep):
        if checkpoint.progress.step == failing_step:
            threading.Timer(0.2, failed.set).start()
            raise StillhouseError("the disk is full")
        save(folder, checkpoint, keep)

    acting_schedule("waiting", lambda step: step <= failing_step or failed.wait(60))
    monkeypatch.setattr(checkpoints, "save_checkpoint", failing)
    with pytest.raises(StillhouseError, match="the disk is full"):
        framework.train(tiny(batch_size=4, schedule="waiting"), "run")
    assert len(logged("run")) <= failing_step + 3 and not Path("run/summary.json").exists()


@pytest.mark.slow
@pytest.mark.parametrize(("memory", "reads"), [(2**30, 1), (2**19, 3)])
def test_a_small_test_split_is_read_once_on_a_gpu(monkeypatch, memory, reads):
    config, rows = tiny(epochs=3, eval_batch_size=10, xla="off", evaluators=["flip"]), []
    framework.train(config, "on_cpu")
    monkeypatch.setattr(StandIn, "device_memory", memory)
    monkeypatch.setattr("framework.assembly.experiment.join_cluster", lambda *_: StandIn())
    framework.train(framework.Experiment(config, watched_dataset(on_test=rows.extend)), "run")
    assert sorted(rows) == sorted([*range(len(DATA["x_test"]))] * reads)
    for key in ("loss", "flip_accuracy"):
        assert logged("run", "eval", key) == logged("on_cpu", "eval", key)


@pytest.mark.slow
@pytest.mark.parametrize(("steps", "traced"), [("3,5", [3, 4, 5]), ("7,100", [7, 8])])
def test_the_named_steps_are_traced(steps, traced):
    command(config_flag(tiny()), "--workdir=run", f"--profile_steps={steps}")
    (file,) = Path("run/plugins/profile").glob("*/*.xplane.pb")
    (host,) = (each for each in xplane_pb2.XSpace.FromString(file.read_bytes()).planes if each.name == "/host:CPU")
    stats = (stat for line in host.lines for event in line.events for stat in event.stats)
    assert [each.int64_value for each in stats if host.stat_metadata[each.metadata_id].name == "step_num"] == traced


@pytest.mark.parametrize("steps", [(3,), (5, 3), (0, 2), (9, 10), (1, 2, 3)])
def test_steps_that_cannot_be_traced_are_refused(steps):
    with refused("profile_steps", "1 to 8"):
        framework.train(tiny(profile_steps=steps), "run")
