"""Several workers, as real processes on loopback."""

import json
import signal
import socket
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import framework
from tests.endurance import assert_flat, peaks_by_quarter
from tests.framework.hardware.leaving import LENGTH
from tests.framework.hardware.worker import RESULT
from tests.support import (
    config_flag,
    finish,
    group,
    kd_sam,
    logged,
    refused,
    saved,
    small,
    start,
    tf_configs,
    tiny,
    wait_until,
)


@pytest.fixture
def workers():
    """Starts two. `second` holds extra flags for the one that is not the chief, which is also the one to stall."""
    started = []

    def launch(config, *flags, second=(), stall_at=""):
        flag, (chief, other) = config_flag(config), tf_configs(2)
        second = [*second, f"--config.schedule.stall_at={stall_at}"] if stall_at else second
        pair = [
            start(flag, "--workdir=run", *flags, TF_CONFIG=chief),
            start(flag, "--workdir=run", *flags, *second, TF_CONFIG=other),
        ]
        started.extend(pair)
        if stall_at:
            wait_until(Path("stalled").exists, *pair)
        return pair

    yield launch
    for process in started:
        process.kill()


def assert_like_one_process(config):
    framework.train(config, "alone")
    for split in ("train", "eval"):
        assert logged("run", split) == pytest.approx(logged("alone", split), abs=1e-5)
    assert set(logged("run", "eval", "examples")) == {37}
    np.testing.assert_allclose(group(saved("run"), "model"), group(saved("alone"), "model"), atol=1e-5, rtol=0)


@pytest.mark.slow
def test_two_workers_train_a_teacher_and_a_student_as_one_process_does(workers, monkeypatch):
    weak = {"experiment": small(epochs=1, micro_batch_size=4), "count": 2, "scan": False}
    config = kd_sam(teacher={"name": "snapshots"} | weak)
    chief, other = map(finish, workers(config, "--config.replicas=2"))
    assert json.loads(chief.stdout)["steps"] == 12 and other.stdout == other.stderr == ""
    assert set(logged("run", key="replicas")) == {4}
    monkeypatch.setenv("STILLHOUSE_CACHE", "another cache")
    assert_like_one_process(config)


@pytest.mark.slow
def test_a_signal_to_the_non_chief_stops_both_and_one_process_resumes(workers):
    config = kd_sam(schedule="stalling")
    pair = workers(config, stall_at="5")
    pair[1].send_signal(signal.SIGUSR1)
    pair[1].send_signal(signal.SIGTERM)
    assert all("Stopped by SIG" in finish(process, 75).stderr for process in pair)
    stopped_at = logged("run", key="step")[-1]
    assert 5 < stopped_at < 12 and Path(f"run/checkpoints/step_{stopped_at:09d}.npz").is_file()
    framework.train(config, "run")
    assert logged("run", key="replicas") == [2] * stopped_at + [1] * (12 - stopped_at)
    assert_like_one_process(config)


@pytest.mark.slow
def test_a_killed_worker_ends_the_other_and_both_resume(workers):
    config = kd_sam(schedule="stalling", peer_timeout_seconds=240)
    chief, other = workers(config, stall_at="6")
    other.kill()
    message = finish(chief, 1).stderr
    assert "lost contact with a peer" in message and "Traceback" not in message
    assert "Resuming from step 4" in next(iter([finish(process).stderr for process in workers(config)]))
    assert_like_one_process(config)


@pytest.mark.slow
def test_a_worker_that_is_done_first_still_delivers_its_last_message():
    chief, sender = (start(module="tests.framework.hardware.leaving", TF_CONFIG=each) for each in tf_configs(2))
    sent_at = float(finish(sender).stdout)
    # A sender that leaves at once loses its message only now and then.
    assert time.time() - sent_at > 1.5
    assert int(finish(chief).stdout) == LENGTH


@pytest.mark.slow
def test_a_stuck_worker_ends_the_other(workers):
    chief, _ = workers(small(schedule="stuck", peer_timeout_seconds=240))
    assert "peer_timeout_seconds (now 240)" in finish(chief, 1).stderr


@pytest.mark.slow
def test_an_absent_worker_ends_the_other():
    chief = start(config_flag(tiny(peer_timeout_seconds=1)), "--workdir=run", TF_CONFIG=tf_configs(2)[0])
    assert "dead, stuck or absent" in finish(chief, 1).stderr and not Path("run").exists()


@pytest.mark.slow
def test_a_signal_ends_the_wait_for_an_absent_worker():
    config = tf_configs(2)[0]
    chief = start(config_flag(tiny()), "--workdir=run", TF_CONFIG=config)
    port = int(json.loads(config)["cluster"]["worker"][0].rpartition(":")[2])

    def listens():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    wait_until(listens, chief)
    chief.send_signal(signal.SIGTERM)
    assert "Stopped by SIGTERM before the other workers had started" in finish(chief, 75).stderr


@pytest.mark.slow
def test_two_workers_stay_flat_and_away_from_the_proxy():
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        address = f"http://127.0.0.1:{proxy.getsockname()[1]}"
        peaks = peaks_by_quarter(800, https_proxy=address, no_proxy="")
        proxy.setblocking(False)
        with pytest.raises(BlockingIOError):
            proxy.accept()
    assert_flat(peaks)


@pytest.mark.slow
@pytest.mark.parametrize(("cards", "hint"), [(("one", "another"), "nccl"), (("one", "one"), "auto")])
def test_workers_with_cards_of_their_own_ask_for_nccl_and_all_get_the_chiefs_result(cards, hint):
    module = "tests.framework.hardware.worker"
    pair = [start(card, module=module, TF_CONFIG=each) for card, each in zip(cards, tf_configs(2), strict=True)]
    chief, other = map(finish, pair)
    assert chief.stdout.splitlines() == other.stdout.splitlines() == [hint, repr(RESULT)]
    assert ("which NCCL refuses" in chief.stderr) == (hint == "auto")


@pytest.mark.slow
def test_a_worker_without_a_gpu_among_others_is_refused():
    module = "tests.framework.hardware.worker"
    first, second = tf_configs(2)
    for process in [start("one", module=module, TF_CONFIG=first), start(module=module, TF_CONFIG=second)]:
        assert "worker 1 has no GPU" in finish(process, 1).stderr


def test_a_process_on_its_own_gets_the_result_itself_and_hears_if_it_could_not_travel(notes):
    assert framework.on_chief(lambda: RESULT) is RESULT and not notes()
    with refused("cannot be pickled"):
        framework.on_chief(lambda: sys)


@pytest.mark.slow
def test_workers_with_different_configs_are_refused(workers):
    for process in workers(tiny(), second=["--config.seed=1"]):
        assert "seed: 0 on the chief, 1 on worker 1" in finish(process, 2).stderr
    assert not Path("run").exists()
