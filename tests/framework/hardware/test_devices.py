"""The GPU branches, in a TensorFlow context of their own that lists fake cards and is never started."""

import socket
import subprocess
from pathlib import Path

import pytest
import tensorflow as tf
from tensorflow.python.eager import context

import framework
from framework.hardware import cluster, devices
from framework.hardware.devices import configure_devices, gpu_names
from tests.gpu_placement import _registered
from tests.support import ROOT, put_file, refused, spawned, tiny, watched_dataset


@pytest.fixture
def cards(monkeypatch):
    def install(count):
        names = [b"/physical_device:CPU:0", *(b"/physical_device:GPU:%d" % number for number in range(count))]
        monkeypatch.setattr(context.pywrap_tfe, "TF_ListPhysicalDevices", lambda: names)
        fake = context.Context()
        monkeypatch.setattr(context, "context", lambda: fake)
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
        return tf.config.list_physical_devices("GPU")

    return install


def gpu_options():
    return context.context().config.gpu_options


def limit(card, *megabytes):
    tf.config.set_logical_device_configuration(card, list(map(tf.config.LogicalDeviceConfiguration, megabytes)))


@pytest.mark.parametrize(
    ("count", "replicas", "share", "spare", "used", "visible"),
    [
        (4, 0, (0, 1), True, 4, "0,1,2,3"),
        (4, 2, (0, 1), True, 2, "0,1,2,3"),
        (4, 2, (0, 1), False, 2, "0,1"),
        (4, 0, (1, 2), False, 2, "2,3"),
        (4, 0, (3, 4), False, 1, "3"),
        (1, 0, (1, 2), False, 1, "0"),
    ],
)
def test_a_process_takes_its_share_of_the_cards(cards, count, replicas, share, spare, used, visible):
    cards(count)
    assert configure_devices(replicas, share, spare) == [f"/device:GPU:{number}" for number in range(used)]
    assert gpu_options().visible_device_list == visible and gpu_options().allow_growth
    assert gpu_names(used) == [f"GPU {card} of {socket.gethostname()}" for card in visible.split(",")[:used]]


def test_too_few_cards(cards):
    cards(4)
    with refused("4 GPUs do not divide among 3 tasks"):
        configure_devices(0, (0, 3), spare=False)
    with refused("replicas is 3", "2 GPU(s)"):
        configure_devices(3, (0, 2), spare=False)


def test_a_users_memory_limits_stand(cards, monkeypatch):
    limit(cards(2)[0], 1024, 2048)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,7")
    assert len(configure_devices(0, (0, 1), spare=True)) == 3
    assert list(gpu_options().experimental.virtual_devices[0].memory_limit_mb) == [1024, 2048]
    assert [name.split()[1] for name in gpu_names(3)] == ["5", "5", "7"]


@pytest.mark.parametrize(
    ("driver", "count", "shown", "warns"),
    [
        (True, 0, None, True),
        (True, 0, "0", True),
        (False, 0, None, False),
        (True, 0, "-1", False),
        (True, 1, None, False),
    ],
)
def test_a_driver_without_a_gpu_is_pointed_out(cards, monkeypatch, notes, driver, count, shown, warns):
    cards(count)
    tf.config.set_visible_devices([], "GPU")
    monkeypatch.setattr(devices, "NVIDIA_DRIVER", Path() if driver else Path("absent"))
    monkeypatch.setenv("PATH", "")
    if shown:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", shown)
    devices._warn_of_unused_gpus.cache_clear()
    for _ in range(2):
        assert configure_devices(0, (0, 1), spare=True) == ["/device:CPU:0"]
    assert notes().count("has an NVIDIA driver, but TensorFlow finds no GPU") == warns


def test_the_set_up_installs_cuda_where_there_is_a_driver(monkeypatch):
    def plan(*words):
        return subprocess.check_output(["make", "-C", ROOT, "--dry-run", "--always-make", "setup", *words], text=True)

    put_file("bin/nvidia-smi", "#!/bin/sh")
    Path("bin/nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(Path("bin").absolute()), prepend=":")
    assert "'.[dev,gpu]'" in plan() and "'.[dev]'" in plan("GPU=no")


@pytest.mark.slow
def test_the_gpu_checks_say_when_there_is_no_gpu():
    assert "finds no GPU on this machine, so nothing was checked" in spawned(module="tests.gpu", status=1).stderr


@pytest.mark.slow
@pytest.mark.parametrize("names", [["a", "b", "c", "d"], ["a", "a", "b", "b"]])
def test_one_process_reduces_without_collectives_and_so_in_any_sizes(monkeypatch, names):
    """CPU devices pass for GPUs here, so NCCL's operations are traced and not run."""
    monkeypatch.setattr(cluster.Cluster, "has_gpus", True)
    monkeypatch.setattr(cluster, "gpu_names", lambda count: names[:count])
    for replicas in (2, 4):
        own = cluster.Cluster([f"/device:CPU:{number}" for number in range(replicas)])
        monkeypatch.setattr("framework.assembly.experiment.join_cluster", lambda *_, own=own: own)
        experiment = framework.Experiment(tiny(xla="off"))
        step, shares = experiment.make_step(), experiment.batches.at(0)
        traced = step.function(shares[0]).traced(*map(tf.convert_to_tensor, step.arguments(shares, 0, ())))
        kinds = [operation.type for operation in traced.graph.get_operations()]
        assert not [kind for kind in kinds if kind.startswith("Collective")]
        assert kinds.count("NcclAllReduce") == (replicas if len(set(names)) == 4 else 0)
    assert _registered("NcclAllReduce") or not tf.test.is_built_with_cuda()


@pytest.mark.parametrize("tf32", [False, True])
def test_tf32_holds_for_the_step_alone(monkeypatch, tf32):
    from framework.base.calls import LeanFunction

    is_on, call = tf.config.experimental.tensor_float_32_execution_enabled, LeanFunction.__call__
    in_steps, in_evaluation = set(), set()

    def watched(function, *arguments):
        if arguments[0].dtype == "float64":
            in_steps.add(is_on())
        return call(function, *arguments)

    monkeypatch.setattr(LeanFunction, "__call__", watched)
    experiment = framework.Experiment(tiny(tf32=tf32), watched_dataset(on_test=lambda _: in_evaluation.add(is_on())))
    framework.train(experiment, "run")
    assert (in_steps, in_evaluation) == ({tf32}, {False})
    assert (experiment.identity.digest == experiment.replace(tf32=False).identity.digest) != tf32
