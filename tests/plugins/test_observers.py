"""Evaluators and trackers, which add to a run's records and never change it."""

import json
import os
import threading
from pathlib import Path

import numpy as np
import pytest

import framework
from framework import Evaluator, Tracker, register, resolve_config
from tests.support import BANK, DATA, acting_schedule, command, config_flag, logged, refused, small, tiny


def log_softmax(logits):
    return logits - np.log(np.exp(logits).sum(1, keepdims=True))


@pytest.mark.slow
def test_several_evaluators_add_keys_and_change_nothing_else():
    framework.train(small(seed=1, epochs=12), "teacher")
    plain = framework.train(tiny())
    (workdir,) = Path("runs").iterdir()
    teacher = {"name": "online", "sources": ["teacher"]}
    config = tiny(evaluators=["flip", "agreement", "calibration"], teacher=teacher, eval_batch_size=10)
    assert framework.check(config)["plan"]["workdir"] == str(workdir)
    watched = framework.train(config, "watched")
    assert watched["weights_sha256"] == plain["weights_sha256"]
    assert framework.evaluate(config, workdir) | {"step": 8} == watched["final"]

    images, labels = DATA["x_test"].astype("float32"), DATA["y_test"]
    student, theirs = framework.load_network(workdir), log_softmax(framework.load_network("teacher")(images).numpy())
    own, both = (
        log_softmax(student(images).numpy()),
        log_softmax((student(images) + student(images[:, :, ::-1])).numpy() / 2),
    )
    expected = {
        "flip_accuracy": np.mean(both.argmax(1) == labels),
        "flip_loss": -both[range(37), labels].mean(),
        "agreement": np.mean(own.argmax(1) == theirs.argmax(1)),
        "teacher_kl": np.sum(np.exp(theirs) * (theirs - own), 1).mean(),
        "teacher_accuracy": np.mean(theirs.argmax(1) == labels),
    }
    assert {key: watched["final"][key] for key in expected} == pytest.approx(expected, abs=1e-5)


def test_flags_list_evaluators_and_set_their_options():
    def resolved(**flags):
        config = tiny(evaluators=["flip", {"name": "calibration", "bins": 5}])
        return resolve_config(resolve_config(config, {key.replace("__", "."): v for key, v in flags.items()}))[
            "evaluators"
        ]

    assert resolved() == {"flip": {}, "calibration": {"bins": 5}}
    assert resolved(evaluators="calibration") == {"calibration": {"bins": 5}}
    assert resolved(evaluators="flip", evaluators__calibration__bins="9") == {"flip": {}, "calibration": {"bins": 9}}
    assert resolved(evaluators="none") is None
    with refused("Did you mean 'flip'"):
        resolved(evaluators="flips")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"evaluators": "agreement"}, "needs a teacher"),
        ({"evaluators": "agreement", "teacher": BANK, "loss": "kd"}, "covers only the training split"),
        ({"evaluators": "agreement", "teacher": "ema"}, "only while a loss uses it"),
        ({"evaluators": "taken"}, "'accuracy', a name that is taken"),
    ],
)
def test_an_evaluator_that_cannot_work_is_refused_before_training(changes, message):
    register("evaluator", "taken")(lambda: Evaluator(lambda classify, images, labels: {"accuracy": labels}))
    with refused(message):
        framework.train(tiny(**changes), "run")
    assert not Path("run").exists()


@pytest.mark.slow
@pytest.mark.parametrize("failing", ["start", "write", "finish"])
def test_a_tracker_can_neither_stop_nor_delay_nor_change_a_run(failing, notes):
    lines, ids, trained = [], [], threading.Event()

    @register("tracker")
    class Slow(Tracker):
        def start(self, run):
            ids.append(run.id)

        def write(self, line):
            assert trained.wait(60)
            lines.append(line)

    @register("tracker")
    class Broken(Tracker):
        start = write = finish = lambda self, argument: None

    setattr(Broken, failing, lambda self, argument: 1 / 0)
    acting_schedule("noting", lambda step: step in (2, 7) and trained.set())
    config = tiny(trackers=["Broken", "Slow"], schedule="noting")
    framework.train(config, "run", stop_at_step=3)
    resumed = framework.train(config, "run")
    assert resumed["weights_sha256"] == framework.train(tiny(), "plain")["weights_sha256"]
    assert lines == framework.RunFolder(Path("run")).metrics() and len(ids) == 2 and len(set(ids)) == 1
    assert notes().count(f"The tracker Broken failed in {failing}") == 2


@pytest.mark.slow
def test_the_real_clients_go_on_with_one_run_after_a_resume():
    uri = f"sqlite:///{Path('mlflow.db').absolute()}"
    flags = config_flag(tiny(trackers={"wandb": {"mode": "offline"}, "mlflow": {"uri": uri}})), "--workdir=run"
    for extra in (["--stop_at_step=3"], []):
        assert "The tracker" not in command(*flags, *extra).stderr
    identifier = Path("run/tracking_id").read_text()

    os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
    from mlflow import MlflowClient

    client = MlflowClient(uri)
    (run,) = client.search_runs([client.get_experiment_by_name("stillhouse").experiment_id])
    history = sorted(client.get_metric_history(run.info.run_id, "train/loss"), key=lambda metric: metric.step)
    assert [metric.value for metric in history] == logged("run")
    assert (run.info.status, run.data.params["batch_size"]) == ("FINISHED", "16")

    files = list(Path("run/wandb").glob(f"offline-run-*/run-{identifier}.wandb"))
    recorded = b"".join(file.read_bytes() for file in files)
    assert len(files) == 2 and b"eval/accuracy" in recorded
    assert all(json.dumps(loss).encode() in recorded for loss in logged("run"))
