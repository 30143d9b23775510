"""Teachers without a head, and teachers whose outputs are stored for repeated views."""

import re
import shutil
import signal
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import framework
from framework import internal
from plugins.teachers import replay
from plugins.teachers._probe import logistic_regression
from plugins.teachers._replayed_draws import ReplayedDraws
from tests.known_teachers import arrays, distilling, draw, folders, nearest_colour, stored
from tests.support import (
    command,
    config_flag,
    finish,
    group,
    logged,
    put_file,
    refused,
    saved,
    small,
    start,
    tf_configs,
    wait_until,
)

CROPS = {"name": "crop_flip", "padding": 2, "contrast": 0.4}


def teacher_file(classes=12, seed=1, path="teacher.keras"):
    """Any shift or flip of a view changes its outputs. Without `classes` it has no head."""
    keras.utils.set_random_seed(seed)
    pixels = keras.Input((8, 8, 3))
    x = keras.layers.Conv2D(5, 3, padding="same", name="stage1")(keras.layers.Rescaling(1 / 64, -2)(pixels))
    x = keras.layers.Dense(16)(keras.layers.Flatten()(x))
    outputs = keras.layers.Dense(classes)(x) if classes else x
    return saved_with_record(keras.Model(pixels, outputs, name="net"), path, has_head=bool(classes))


def saved_with_record(model, path, **record):
    internal.write_keras_file(model, framework.StoredNetwork(model, **record).facts(), path)
    return path


def replaying(classes=12, teacher=(), **changes):
    section = {"name": "replay", "sources": [teacher_file(classes)], "count": 2, "scan": False} | dict(teacher)
    return small(dataset=arrays(count=48), augmentation=CROPS, loss="kd", teacher=section, epochs=3) | changes


def seen_in_training(config):
    """For each step: the examples, the student's views, and the teacher's outputs as a loss gets them."""
    experiment = framework.Experiment(config)
    experiment.prepare_teacher()
    plan, teacher = experiment.plan, experiment.teacher
    for (batch,) in experiment.batches.between(0, plan.total_steps):
        views = np.reshape(batch.images, (plan.batch_size, plan.views, 8, 8, 3))
        recalled = tf.reshape(batch.stored, [plan.batch_size, -1])
        outputs = teacher.predict(teacher.weights, views, recalled, experiment.method.loss.teacher_features)
        yield np.ravel(batch.indices), views, outputs


def stores():
    return sorted(path.parent for path in Path("cache/replays").rglob("values"))


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"views": 2, "loss": {"name": "fitnet", "feature": "stage1"}},
        {"augmentation": {"name": "inception_crop", "randaugment_operations": 2}, "sampler": "balanced"},
        {"views": 2, "augmentation": {"name": "per_view", "first": "none", "others": CROPS}},
    ],
)
def test_the_stored_outputs_are_the_teachers_for_the_very_views_that_the_student_sees(changes):
    config = replaying(**changes)
    config["dataset"] = folders(each=4) if "sampler" in changes else config["dataset"]
    model = keras.saving.load_model("teacher.keras")
    oracle = keras.Model(model.input, [model.output, model.get_layer("stage1").output])
    for _, views, outputs in seen_in_training(config):
        logits, maps = oracle(views.reshape(-1, 8, 8, 3))
        np.testing.assert_allclose(np.reshape(outputs.logits, logits.shape), logits, atol=1e-4)
        if "loss" in changes:
            np.testing.assert_allclose(np.reshape(outputs.features["stage1"], maps.shape), maps, atol=1e-4)


def test_an_example_has_count_views_in_turn_under_any_seed_and_batch_size():
    def views_by_epoch(**changes):
        indices, views, _ = zip(*seen_in_training(replaying(**changes)), strict=True)
        indices, views = np.reshape(indices, (3, 48)), np.reshape(views, (3, 48, -1))
        return np.take_along_axis(views, indices.argsort(1)[..., None], 1)

    first = views_by_epoch()
    assert (first[0] == first[2]).all() and (first[0] != first[1]).any(1).all()
    np.testing.assert_array_equal(first, views_by_epoch(seed=5, batch_size=12))
    assert len(stores()) == 2


def test_the_draws_are_uniform_and_independent():
    indices, visits = np.divmod(np.arange(20_000), 4)
    draws = ReplayedDraws(tf.constant(indices), tf.constant(visits), None)
    columns = np.c_[draws.uniform(2), draws.uniform(), draws.integers(below=1000) / 1000]
    assert np.abs(np.sort(columns, 0) - np.linspace(0, 1, 20_000)[:, None]).max() < 0.015
    neighbours = np.c_[columns, np.roll(columns, 1, 0), np.roll(columns, 4, 0), draws.normal()]
    assert np.abs(np.corrcoef(neighbours.T) - np.eye(13)).max() < 0.03
    assert neighbours[:, -1].std() == pytest.approx(1, abs=0.02)


@pytest.mark.slow
def test_a_store_of_anything_else_is_never_used(notes):
    def is_stored_anew(config):
        before = notes().count("Storing")
        framework.Experiment(config).prepare_teacher()
        return notes().count("Storing") > before

    config = replaying(epochs=1)
    assert is_stored_anew(config)
    assert "48 views, which takes 2.30kB" in notes() and (stores()[0] / "values").stat().st_size == 48 * 12 * 4
    assert not is_stored_anew(config | {"seed": 3, "optimizer": "sam", "holdout": 12, "loss": "dkd"})
    assert is_stored_anew(config | {"epochs": 2}) and notes().count("48 views") == 2
    assert is_stored_anew(config | {"augmentation": CROPS | {"contrast": 0.41}})
    assert is_stored_anew(config | {"teacher": config["teacher"] | {"sources": [teacher_file(seed=2, path="b.keras")]}})
    data = dict(np.load("data.npz"))
    data["x_train"][47, 0, 0, 0] ^= 1
    np.savez("data.npz", **data)
    assert is_stored_anew(config)
    for name in ("values", "images.npz", ".checksums.json"):
        for folder in stores():
            (folder / name).write_bytes(b"cut short")
        assert is_stored_anew(config)


AUGMENTATIONS = """
import numpy, os, pathlib, time, tensorflow as tf, framework

@framework.register("augmentation")
def by_the_weather():
    shift = float(os.environ["MY_SHIFT"])
    return framework.Augmentation(lambda images, draws: tf.cast(images, tf.float32) + shift)

@framework.register("augmentation")
def with_neighbours():
    return framework.Augmentation(lambda images, draws: tf.maximum(images, tf.roll(images, 1, 0)))

@framework.register("augmentation")
def one_coin():
    return framework.Augmentation(lambda x, draws: tf.where(draws.uniform()[0] < 0.15, x[:, ::-1], x))

@framework.register("augmentation")
def shifted(*, path: pathlib.Path):
    shifts = tf.constant(numpy.load(path)[:, None, None, None], tf.float32)
    return framework.Augmentation(lambda x, draws: tf.cast(x, tf.float32) + tf.gather(shifts, draws.indices))

@framework.register("augmentation")
def slow():
    def wait(indices):
        time.sleep(4 * pathlib.Path("slow").exists() * any(pathlib.Path("cache/replays").glob(".*.lock")))
        return tf.constant(0.0)

    def apply(images, draws):
        waited = tf.ensure_shape(tf.py_function(wait, [draws.indices], tf.float32), [])
        return tf.cast(images, tf.float32) + 50 * draws.uniform(1, 1, 3) + waited

    return framework.Augmentation(apply)
"""


def test_views_that_follow_from_more_than_the_config_get_a_store_of_their_own(monkeypatch):
    put_file("my_views.py", AUGMENTATIONS)
    for shift in ("1", "2", "1"):
        monkeypatch.setenv("MY_SHIFT", shift)
        framework.Experiment(
            replaying(plugins=["my_views.py"], model="linear", augmentation="by_the_weather", epochs=1)
        ).prepare_teacher()
    assert len(stores()) == 2


def test_a_file_of_the_augmentation_counts_beyond_the_sample_of_views():
    put_file("my_views.py", AUGMENTATIONS)
    config = replaying(plugins=["my_views.py"], model="linear", augmentation={"name": "shifted", "path": "s.npy"})
    unsampled = np.random.RandomState(0).permutation(192)[-1]
    for shift in (0, 9):
        np.save("s.npy", shift * (np.arange(192) == unsampled))
        framework.Experiment(config | {"dataset": arrays(count=192), "epochs": 1}).prepare_teacher()
    assert len(stores()) == 2


def test_what_cannot_be_replayed_is_refused(monkeypatch):
    put_file("my_views.py", AUGMENTATIONS)
    monkeypatch.setenv("MY_SHIFT", "nan")
    own = {"plugins": ["my_views.py"], "model": "linear"}
    for cause, changes in [
        ("unmixed", {"mix": "mixup"}),
        ("multiple", {"views": 3}),
        ("rest of the batch", own | {"augmentation": "with_neighbours"}),
        ("rest of the batch", own | {"augmentation": "one_coin"}),
        ("not finite", own | {"augmentation": "by_the_weather"}),
    ]:
        with refused(cause):
            framework.Experiment(replaying(**changes)).prepare_teacher()
    monkeypatch.setattr(replay.shutil, "disk_usage", lambda _: shutil._ntuple_diskusage(9000, 8000, 1000))
    with refused("needs 4.61kB", "1.00kB free", "float16"):
        framework.Experiment(replaying()).prepare_teacher()
    assert not stores()


def test_a_check_stores_nothing():
    framework.check(framework.Experiment(replaying(classes=0)))
    assert not Path("cache").exists()


@pytest.mark.slow
def test_without_augmentation_it_trains_as_the_online_teacher_does():
    config = replaying(classes=0, augmentation="none", labels_per_class=2, evaluators="agreement")
    replayed = framework.train(config, "replay")
    online = framework.train(config | {"teacher": {"name": "online", "sources": ["teacher.keras"]}}, "online")
    np.testing.assert_allclose(logged("replay"), logged("online"), rtol=1e-4)
    assert replayed["final"]["teacher_accuracy"] == online["final"]["teacher_accuracy"] > 0.8


@pytest.mark.slow
def test_both_guarantees_hold():
    config = replaying(views=2, micro_batch_size=4, optimizer="sam", teacher={"count": 4})
    flag = config_flag(config)
    for worker in [start(flag, "--workdir=workers", TF_CONFIG=each) for each in tf_configs(2)]:
        finish(worker)
    whole = framework.train(config | {"replicas": 1}, "whole")
    framework.train(config | {"replicas": 2}, "replicas")
    for split in ("workers", "replicas"):
        np.testing.assert_allclose(group(saved(split), "model"), group(saved("whole"), "model"), atol=1e-5)
    framework.train(config | {"replicas": 1}, "resumed", stop_at_step=4)
    shutil.rmtree("cache")
    assert framework.train(config | {"replicas": 1}, "resumed")["weights_sha256"] == whole["weights_sha256"]


@pytest.mark.slow
def test_storing_goes_on_after_a_kill(monkeypatch):
    put_file("my_views.py", AUGMENTATIONS)
    config = replaying(plugins=["my_views.py"], model="linear", augmentation="slow") | {"dataset": arrays(count=192)}
    Path("slow").touch()
    killed = start(flag := config_flag(config), "--workdir=run")
    wait_until(lambda: list(Path("cache").glob("replays/*/*/[!.]*/values")), killed)
    killed.kill()
    finish(killed, -signal.SIGKILL)
    done = sum(path.stat().st_size for path in Path("cache").glob("replays/*/*/[!.]*/values")) // (12 * 4)
    Path("slow").unlink()
    left = re.search(r"outputs for (\d+) views", command(flag, "--workdir=run").stderr)[1]
    assert 0 < done < 192 and done + int(left) == 2 * 192
    monkeypatch.setenv("STILLHOUSE_CACHE", "another")
    framework.train(config, "whole")
    np.testing.assert_array_equal(group(saved("run"), "model"), group(saved("whole"), "model"))


@pytest.mark.parametrize(("examples", "width", "classes"), [(10, 40, 5), (300, 6, 3), (2, 3, 4)])
def test_the_probe_is_the_optimum_that_newtons_method_finds(examples, width, classes):
    generator = np.random.default_rng(examples)
    labels = np.arange(examples) % classes
    features = 30 * (generator.normal(size=(examples, width)) + generator.normal(size=(classes, width))[labels]) + 100
    centred = features - features.mean(0)
    inputs = np.c_[centred / centred.std(), np.ones(examples)]
    weights = np.zeros((width + 1, classes))
    for _ in range(30):
        chances = tf.nn.softmax(inputs @ weights).numpy()
        curvature = chances[:, :, None] * (np.eye(classes) - chances[:, None])
        hessian = np.einsum("ni,nj,nab->iajb", inputs, inputs, curvature).reshape(weights.size, -1)
        gradient = inputs.T @ (chances - np.eye(classes)[labels]) + weights
        weights -= np.linalg.solve(hessian + np.eye(weights.size), gradient.ravel()).reshape(weights.shape)
    head = logistic_regression(features.astype(np.float32), labels, classes)
    np.testing.assert_allclose(features @ head[:-1] + head[-1], inputs @ weights, atol=1e-3)


def test_the_probe_is_fitted_once_and_sees_only_the_labels_that_the_run_has(notes):
    config = replaying(classes=0, labels_per_class=2, holdout=12) | {"dataset": arrays(count=96)}
    experiment, images = framework.Experiment(config), draw(24, seed=2)[0].astype(np.float32)
    rows, train = experiment.data.labelled_rows, np.load("data.npz")
    assert len(rows) == 24 and not set(rows) & set(experiment.rows.held_out)
    body = keras.saving.load_model("teacher.keras")
    head = logistic_regression(np.asarray(body(train["x_train"][rows])), train["y_train"][rows], 12)
    for each in (experiment, framework.Experiment(config)):
        logits = each.teacher.predict(each.teacher.weights, images[:, None], np.zeros((24, 0)), ()).logits
        np.testing.assert_allclose(logits[:, 0, :, 0], body(images) @ head[:-1] + head[-1], atol=1e-3)
    assert notes().count("Fitting a linear probe") == 1
    other = framework.Experiment(config | {"seed": 1}).teacher
    assert not np.allclose(other.probes[0][0], experiment.teacher.probes[0][0])
    assert other.fingerprint == experiment.teacher.fingerprint, "a report would make an arm of each seed"


def test_a_probe_is_scored_on_images_that_it_was_not_fitted_to():
    pixels = keras.Input((8, 8, 3))
    noise = keras.layers.Flatten()(keras.ops.sin(pixels * 100.0))
    saved_with_record(keras.Model(pixels, noise), "noise.keras", has_head=False)
    config = distilling(arrays(), "noise.keras", stored(nearest_colour(), "right.keras"))
    assert framework.Experiment(config).teacher.vetting.titles[0].endswith("right.keras")
    with refused("noise.keras", "where chance is"):
        framework.check(framework.Experiment(config))


@pytest.mark.slow
def test_on_other_data_no_new_probe_stands_in_for_the_runs_teacher():
    config = replaying(classes=0, evaluators="agreement,calibration", epochs=1)
    final = framework.train(config, "run")["final"]
    assert framework.evaluate(config, "run")["teacher_accuracy"] == final["teacher_accuracy"]
    np.savez("other.npz", **{key: each ^ 1 if "x" in key else each for key, each in np.load("data.npz").items()})
    found = framework.evaluate(config | {"dataset": {"name": "npz", "path": "other.npz"}}, "run")
    assert set(final) - set(found) == {"agreement", "teacher_kl", "teacher_accuracy", "step"}


@pytest.mark.slow
def test_the_foundation_experiment_gives_one_row_an_arm():
    dataset, file = folders(range(3), each=24), "--config=experiments/foundation.py"
    given = {"dataset.data_dir": dataset["data_dir"], "dataset.image_size": 8, "labels_per_class": 3, "epochs": 1}
    given |= {"teacher.sources": teacher_file(0), "teacher.image_size": "nearest", "init_from": "start.keras"}
    body = keras.layers.Conv2D(4, 1, name="conv_stem"), keras.layers.BatchNormalization(name="bn1")
    blocks = keras.layers.Conv2D(4, 1, name="blocks.0"), keras.layers.GlobalAveragePooling2D(), keras.layers.Dense(7)
    keras.Sequential([keras.Input((8, 8, 3)), *body, *blocks]).save("start.keras")
    flags = [f"--config.{key}={value}" for key, value in given.items()]
    command(file, *flags, "--workdir=sweep", "--seeds=2", module="tools.sweep")
    report = command("sweep", module="tools.report").stdout
    assert [len(re.findall(rf"^\W*{arm} .*±", report, re.MULTILINE)) for arm in ("alone", "distilled")] == [1, 1]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["online", "replay"])
def test_without_labels_it_teaches_by_its_features_alone(name):
    config = replaying(classes=0) | {"teacher": {"name": name, "sources": ["teacher.keras"]}, "epochs": 1}
    np.savez("data.npz", **dict(np.load("data.npz")) | {"y_train": np.full(48, -1)})
    config["dataset"]["classes"] = 12
    with refused("features only"):
        framework.check(framework.Experiment(config))
    framework.train(config | {"loss": {"name": "fitnet", "feature": "stage1", "hint_weight": 1.0}}, "run")
    assert min(logged("run")) > 0


def test_a_class_without_a_label_is_named_and_gets_no_probe(notes):
    config, data = replaying(classes=0), dict(np.load("data.npz"))
    np.savez("data.npz", **data | {"y_train": np.where(data["y_train"] == 7, -1, data["y_train"])})
    with refused("Label every class"):
        framework.check(framework.Experiment(config))
    assert "No training image is labelled 7" in notes()


@pytest.mark.slow
@pytest.mark.parametrize("data", [arrays, folders])
@pytest.mark.parametrize("augmentation", [CROPS, {"name": "inception_crop", "saturation": 0.4}])
def test_the_replayed_teacher_sees_the_very_bytes_that_training_does(data, augmentation):
    resized = {"model": {"name": "resnet", "depth": 8, "width": 0.25}, "train_size": 11, "views": 2, "batch_size": 6}
    experiment = framework.Experiment(replaying(dataset=data(), augmentation=augmentation, **resized))
    experiment.prepare_teacher()
    (share,) = experiment.batches.at(0)
    replayed = experiment.batches.teachers_views(np.resize(share.indices, 16), 0)
    assert (share.images.dtype, replayed.dtype) == (tf.uint8, tf.float32)
    np.testing.assert_array_equal(replayed[:12], np.reshape(share.images, (12, 11, 11, 3)))
