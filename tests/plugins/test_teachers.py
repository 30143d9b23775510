from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import framework
from framework import Stopped
from framework.engine.objective import MicroBatch
from tests.support import (
    BANK,
    DATA,
    command,
    config_flag,
    finish,
    logged,
    refused,
    signal_self,
    small,
    start,
    tiny,
    watched_dataset,
)


def distilled(count=3, epochs=6, **changes):
    teacher = {"name": "snapshots", "experiment": tiny(epochs=epochs), "count": count}
    return tiny(loss="multi_view_kd", teacher=teacher) | changes


def training_loss(logits):
    return float(np.mean(tf.nn.sparse_softmax_cross_entropy_with_logits(DATA["y_train"], logits)))


@pytest.mark.slow
def test_snapshots_are_spaced_evenly_by_training_loss_and_cached(notes):
    np.savez("data.npz", **DATA | {"y_test": (DATA["y_test"] + 1) % 10})  # The test split would rank them backwards.
    config = distilled(dataset={"name": "npz", "path": "data.npz"})
    framework.train(config, "run")
    (folder,) = Path("cache/teachers").iterdir()
    models = map(framework.load_network, (folder / "run" / "snapshots").iterdir())
    losses = np.array([training_loss(model(DATA["x_train"].astype("float32"))) for model in models])
    middle = losses[np.abs(losses - (losses.min() + losses.max()) / 2).argmin()]
    bank = np.load(next(folder.glob("bank*/bank.npy")))
    assert len(losses) == 12
    assert [training_loss(bank[..., k]) for k in range(3)] == pytest.approx([losses.min(), middle, losses.max()])

    framework.train(config | {"seed": 1, "replicas": 2}, "another seed")
    assert notes().count("Training the teacher") == 1
    assert (
        framework.Experiment(distilled(epochs=7)).identity.digest != framework.Experiment(distilled()).identity.digest
    )


@pytest.mark.slow
def test_a_teacher_that_is_stopped_resumes(monkeypatch, notes):
    monkeypatch.setattr("framework.data.batches.MAX_STEPS_AT_ONCE", 1)
    # Training reads batches of 16. Choosing the teachers and making the bank read all 64 rows.
    for rows in (16, 64):
        dataset = watched_dataset(on_train=lambda indices, rows=rows: len(indices) == rows and signal_self())
        with pytest.raises(Stopped):
            framework.train(framework.Experiment(distilled(epochs=1), dataset), "run")
    assert "Resuming from step 1" in notes()
    resumed = framework.train(distilled(epochs=1), "run")
    assert notes().count("Training the teacher") == 2
    monkeypatch.setenv("STILLHOUSE_CACHE", "another cache")
    assert resumed["weights_sha256"] == framework.train(distilled(epochs=1), "whole")["weights_sha256"]


@pytest.mark.slow
def test_runs_that_start_together_share_one_teacher():
    flag = config_flag(distilled(epochs=30))
    runs = [start(flag, f"--config.seed={seed}") for seed in (0, 1)]
    assert sorted("Training the teacher" in finish(run).stderr for run in runs) == [False, True]


@pytest.mark.slow
def test_an_online_teacher_sees_the_views_once_in_inference_mode(monkeypatch):
    framework.train(small(), "teacher")
    config = small(loss="kd", teacher={"name": "online", "sources": ["teacher"] * 2}, views=2, mix="mixup")
    experiment, calls = framework.Experiment(config | {"optimizer": "sam"}), []
    (share,), teacher = experiment.batches.at(0), experiment.teacher
    batch = MicroBatch(*(field[0] for field in share))
    logits = experiment.method.objective.teach(list(map(tf.constant, teacher.weights)), batch, ()).logits
    expected = framework.load_network("teacher")(share.images[0], training=False)
    np.testing.assert_allclose(logits[..., 1], np.reshape(expected, (16, 2, 10)), atol=1e-5)
    original = teacher.predict
    monkeypatch.setattr(teacher, "predict", lambda *arguments: calls.append(1) or original(*arguments))
    experiment.make_step()([share], 0)
    assert len(calls) == 1


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (small(loss={"name": "fitnet", "feature": "stage1"}, teacher=BANK), "logits only"),
        (small(loss="attention_transfer", teacher=distilled()["teacher"]), "logits only"),
        (tiny(loss="kd", teacher=BANK, mix="mixup"), "under a mix"),
        (distilled(count=5, epochs=1), "teacher.count is 5"),
        (distilled(teacher={"name": "snapshots", "experiment": tiny(batch_size=99)}), "teacher.experiment: batch_size"),
        (tiny(loss="kd", teacher={"name": "online", "sources": ["absent"]}), "absent"),
    ],
)
def test_what_cannot_be_served_is_refused_before_any_training(config, message):
    with refused(message):
        framework.train(config, "run")
    assert not Path("run").exists() and not Path("cache/teachers").exists()


@pytest.mark.slow
def test_make_bank_puts_the_best_first_and_agrees_with_the_online_teacher():
    framework.train(tiny(keep_every_epochs=1), "teacher")
    sources = ["teacher/snapshots/epoch_0001.keras", "teacher"]
    command("--output=bank.npy", *sources, module="tools.make_bank")
    assert "--overwrite" in command("--output=bank.npy", "teacher", module="tools.make_bank", status=2).stderr
    framework.train(tiny(loss="multi_view_kd", teacher={"name": "bank", "path": "bank.npy"}), "stored")
    framework.train(tiny(loss="multi_view_kd", teacher={"name": "online", "sources": sources[::-1]}), "live")
    assert logged("stored") == pytest.approx(logged("live"), abs=1e-5)
    assert training_loss(np.load("bank.npy")[..., 0]) < training_loss(np.load("bank.npy")[..., 1])


@pytest.mark.slow
def test_a_student_keeps_its_own_settings_and_resumes_from_its_config_file():
    from tensorflow.python.framework.config import is_op_determinism_enabled

    config = distilled(micro_batch_size=0)
    config["teacher"]["experiment"] |= {"micro_batch_size": 16, "deterministic": False}
    framework.train(config, "run", stop_at_step=1)
    assert is_op_determinism_enabled()
    assert framework.train(framework.load_config("run/config.json"), "run")["steps"] == 8
    assert framework.train(config | {"replicas": 4}, "more replicas than the teacher could use")["steps"] == 8


@pytest.mark.slow
@pytest.mark.parametrize("lost", ["", "snapshots/epoch_0006.keras"])
def test_a_damaged_cache_is_made_again(lost, notes):
    expected = framework.train(distilled(), "first")["weights_sha256"]
    (bank,) = Path("cache/teachers").glob("*/bank*/bank.npy")
    bank.write_bytes(bank.read_bytes()[:5000])
    if lost:
        (bank.parents[1] / "run" / lost).unlink()
    assert framework.train(distilled(), "second")["weights_sha256"] == expected
    assert "is damaged, so it is made again" in notes() and notes().count("Training the teacher") == 1 + bool(lost)
