"""The parts of experiments/cifar_fast.py."""

import dataclasses
import json
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import framework
from framework import Experiment, Update, internal
from tests.support import DATA, command, config_flag, encoded, picture, put_file, refused, small, spawned, tiny
from tools.sweeps.arms import list_arms

RECIPE = "experiments/cifar_fast.py"
ON_DIGITS = {"dataset.name": "digits", "model.widths": (16, 32), "batch_size": 100, "micro_batch_size": 50, "epochs": 4}


def newton_schulz(matrix, iterations):
    """By the singular values, on each of which an iteration is a polynomial."""
    left, values, right = np.linalg.svd(matrix / np.linalg.norm(matrix), full_matrices=False)
    for _ in range(iterations):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    return left * values @ right


@pytest.mark.parametrize("normalise", [False, True])
@pytest.mark.parametrize("width", [4, 40])
def test_muon_against_a_singular_value_decomposition(normalise, width):
    base = {"name": "sgd", "momentum": 0.0}
    muon = {"name": "muon", "momentum": 0.6, "iterations": 3, "normalise": normalise, "base_rate": 5, "base": base}
    experiment = Experiment(small(optimizer=muon, model={"name": "small_net", "width": width}))
    expected = [each.astype(float) for each in experiment.student.weights().values()]
    weights, random, velocity = [tf.constant(each, tf.float32) for each in expected], np.random.default_rng(0), 0
    state, now = experiment.optimizer.init(weights), Update(tf.constant(0.0), tf.constant(0.1), [0.01] * len(weights))
    for _ in range(3):
        slopes = [random.normal(size=each.shape) for each in expected]
        weights, state = experiment.optimizer.update(weights, [tf.constant(s, tf.float32) for s in slopes], state, now)
        kernel, velocity = expected[0], 0.6 * velocity + slopes[0]
        direction = newton_schulz((slopes[0] + 0.6 * velocity).reshape(27, width), 3).reshape(kernel.shape)
        expected = [each - 0.5 * (slope + 0.01 * each) for each, slope in zip(expected, slopes, strict=True)]
        if normalise:
            expected[0] = kernel * width**0.5 / np.linalg.norm(kernel) - 0.1 * direction
        else:
            expected[0] = kernel * (1 - 0.1 * 0.01) - 0.1 * max(1, width / 27) ** 0.5 * direction
    for ours, theirs in zip(weights, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)


def first_moves(config):
    """How one update moves each weight, by name, with its gradient."""
    experiment = Experiment(config)
    named = experiment.student.weights() | {f"loss/{k}": v for k, v in experiment.method.objective.loss_weights.items()}
    weights, random = [tf.constant(each) for each in named.values()], np.random.default_rng(0)
    slopes = [tf.constant(random.normal(size=each.shape), tf.float32) for each in weights]
    now = Update(tf.constant(0.0), tf.constant(experiment.schedule(0)), [config.get("weight_decay", 0)] * len(weights))
    moved, _ = experiment.optimizer.update(weights, slopes, experiment.optimizer.init(weights), now)
    each = zip(named.items(), moved, slopes, strict=True)
    return {name: (old, new.numpy() - old, slope.numpy()) for (name, old), new, slope in each}


@pytest.mark.parametrize(("freeze", "loss"), [([], "cross_entropy"), (["fc"], "cross_entropy"), ([], "mutual")])
def test_muon_moves_the_hidden_kernels_and_no_other_weight(freeze, loss):
    put_file(
        "attending.py",
        b"""
import keras
from framework import register

@register("model")
def attending(dataset):
    pixels = keras.Input(dataset.image_shape)
    x = keras.layers.DepthwiseConv2D(3, name="depthwise")(keras.layers.Conv2D(6, 1, name="conv")(pixels))
    x = keras.layers.MultiHeadAttention(2, 4, name="mha")(x, x)
    return keras.Model(pixels, keras.layers.Dense(dataset.classes, name="fc")(keras.layers.Flatten()(x)))
""",
    )
    muon = {"name": "muon", "momentum": 0.0, "base": {"name": "sgd", "momentum": 0.0}}
    moves = first_moves(tiny(plugins=["attending.py"], model="attending", optimizer=muon, freeze=freeze, loss=loss))
    inputs = {"conv/kernel": 3, "mha/attention_output/kernel": 8}
    inputs |= {f"mha/{part}/kernel": 6 for part in ("query", "key", "value")}
    assert inputs.keys() < moves.keys() and ("loss/peer/fc/kernel" in moves) == (loss == "mutual")
    for name, (_, move, slope) in moves.items():
        if rows := inputs.get(name.removeprefix("loss/peer/")):
            matrix = slope.reshape(rows, -1)
            slope = max(1, matrix.shape[1] / rows) ** 0.5 * newton_schulz(matrix, 5).reshape(slope.shape)
        np.testing.assert_allclose(move, -0.05 * slope, atol=1e-5, err_msg=name)


def test_the_recipe_has_the_rates_of_airbench():
    config = framework.resolve_config(framework.load_config(RECIPE), ON_DIGITS | {"model.widths": (16,)})
    moves = first_moves(config)
    for name, rate in {"block1_bn1/beta": 0.053, "fc/kernel": 0.67}.items():
        old, move, slope = moves[name]
        # The authors sum the loss over their 2,000 examples. Nesterov's first step is 1 + momentum times as long.
        np.testing.assert_allclose(move, -1.85 * (rate * 2000 * slope + 2e-6 * 2000 * old), rtol=1e-4)
    old, move, slope = moves["block1_conv2/kernel"]
    assert (old[1, 1] == np.eye(16)).all() and np.count_nonzero(old) == 16
    np.testing.assert_allclose(move.reshape(-1, 16), -0.24 * newton_schulz(slope.reshape(-1, 16), 3), atol=1e-5)


def test_the_linear_schedule():
    schedule = Experiment(tiny(schedule={"name": "linear", "learning_rate": 6, "warmup_epochs": 0.5})).schedule
    assert [schedule(step) for step in range(8)] == pytest.approx([3, 6, 6, 5, 4, 3, 2, 1])


@pytest.mark.parametrize(("views", "replicas"), [(1, 1), (1, 2), (3, 4)])
def test_each_view_of_an_example_is_flipped_the_other_way_than_the_one_before(views, replicas):
    def flips(**changes):
        augmentation = {"name": "crop_flip", "padding": 0, "alternate": True}
        batches = Experiment(tiny(augmentation=augmentation, views=views, micro_batch_size=4, **changes)).batches
        found = {row: [] for row in range(64)}
        for step in range(12):
            shares = batches.at(step)
            images = np.concatenate([share.images for share in shares]).reshape(16, views, 6, 6, 3)
            for row, own in zip(np.ravel(shares[0].indices), images, strict=True):
                stored = DATA["x_train"][row]
                found[row] += [[(view == each).all() for each in (stored, stored[:, ::-1])].index(True) for view in own]
        return np.array(list(found.values()))

    drawn = flips(replicas=replicas)
    assert (np.diff(drawn) != 0).all() and 20 < drawn[:, 0].sum() < 44
    assert (drawn == flips(replicas=1)).all() and (drawn != flips(seed=1)).any()
    with refused("alternate", "flip"):
        Experiment(tiny(augmentation={"name": "crop_flip", "flip": False, "alternate": True})).validate()


def test_the_six_views_and_their_weights():
    image, seen = np.arange(9.0).reshape(1, 3, 3, 1), []

    def classify(images):
        seen.append(images[0].ravel().tolist())
        return np.eye(6)[[len(seen) - 1] * 6] * (1 + (len(seen) == 2))

    measure = Experiment(tiny(evaluators=["six_views"])).evaluation.evaluators["six_views"].measure
    measured = measure(classify, image.repeat(6, 0), np.arange(6))
    assert seen[::2] == [list(range(9)), [4, 3, 4, 1, 0, 1, 4, 3, 4], [4, 5, 4, 7, 8, 7, 4, 5, 4]]
    assert seen[1] == [2, 1, 0, 5, 4, 3, 8, 7, 6]
    logits = np.array([1 / 4, 2 / 4, 1 / 8, 1 / 8, 1 / 8, 1 / 8])
    assert measured["six_views_loss"] == pytest.approx(np.log(np.exp(logits).sum()) - logits)
    assert np.flatnonzero(measured["six_views_accuracy"]).tolist() == [1]


@pytest.mark.slow
@pytest.mark.parametrize("every_epoch", [False, True])
def test_the_six_views_wait_for_the_last_epoch(every_epoch):
    config = tiny(evaluators=["flip", {"name": "six_views", "every_epoch": every_epoch}])
    framework.train(config, "run", stop_at_step=5)
    assert "six_views_accuracy" in framework.evaluate(config, "run")
    framework.train(config, "run")
    lines = [
        line for line in map(json.loads, Path("run/metrics.jsonl").read_text().splitlines()) if "flip_loss" in line
    ]
    assert ["six_views_accuracy" in line for line in lines] == [every_epoch, True]


@pytest.mark.slow
def test_the_stem_whitens_the_training_images_and_is_not_trained():
    flags = ON_DIGITS | {"augmentation.name": "none", "optimizer.base.base_rate": 10}
    experiment = Experiment(framework.resolve_config(framework.load_config(RECIPE), flags))
    assert framework.train(experiment, "run")["final"]["accuracy"] > 0.9
    model = keras.saving.load_model("run/model.keras")
    patches = keras.Model(model.input, model.get_layer("whiten").output)(experiment.dataset.train.images).numpy()
    patches, unit = patches.reshape(-1, 8), np.eye(4)
    np.testing.assert_allclose(patches.T @ patches / len(patches), np.block([[unit, -unit], [-unit, unit]]), atol=0.01)


@pytest.mark.parametrize("subset", [{"holdout": 16}, {"train_examples": 48}])
def test_the_stem_is_fitted_only_to_the_rows_that_are_trained_on(subset):
    config = tiny(model={"name": "airbench", "widths": [4]}, **subset)
    whole = Experiment(config)

    def stem(blanked):
        images = DATA["x_train"].copy()
        images[blanked] = 0
        dataset = dataclasses.replace(whole.dataset, train=framework.ArraySplit(images, whole.dataset.train.labels))
        dataset.train.checksums = whole.dataset.train.checksums  # These choose the holdout.
        return Experiment(config, dataset).student.model.get_layer("whiten").kernel.numpy()

    assert (stem([]) == stem(np.delete(np.arange(64), whole.rows.train))).all()
    assert (stem([]) != stem(whole.rows.train[:1])).any()


def test_the_stem_is_fitted_to_image_files_too():
    for number in range(8):
        put_file(f"photos/{('train', 'val')[number > 5]}/{number % 2}/{number}.png", encoded(picture(number)))
    config = {"dataset": {"name": "image_folder", "data_dir": "photos", "image_size": 16}, "model": "airbench"}
    kernel = Experiment(config).student.model.get_layer("whiten").kernel.numpy()
    # Smooth images hardly vary from one pixel to the next, so those directions are the most amplified.
    assert kernel.shape == (2, 2, 3, 24) and np.linalg.norm(kernel[..., 0]) > 10 * np.linalg.norm(kernel[..., 11])
    with refused("model.widths"):
        _ = Experiment(config | {"model": {"name": "airbench", "widths": (4,) * 4}}).student


def test_the_fast_student_has_a_quarter_of_its_teachers_macs():
    images = framework.ArraySplit(np.stack([np.resize(each, (32, 32, 3)) for each in DATA["x_train"]]), DATA["y_train"])
    dataset = dataclasses.replace(Experiment(tiny()).dataset, train=images, test=images, image_shape=(32, 32, 3))
    config = framework.load_config("experiments/cifar_kd_fast.py")
    student, teacher = (
        Experiment(tiny(model=each.model.to_dict()), dataset).student.count_macs((32, 32, 3))
        for each in (config, config.teacher.experiment)
    )
    assert teacher / 5 < student <= teacher / 4


def test_under_noisy_labels_the_base_gets_twice_sams_epochs_and_the_same_data_and_network():
    spec = "experiments/cifar_noisy_labels.py"
    base, sam = (internal.config_from_flags(spec, flags) for flags in list_arms(spec, [], [], {}).values())
    assert base["epochs"] == 2 * sam["epochs"] and base["label_noise"] == 0.4
    assert (sam["optimizer"]["name"], sam["optimizer"]["base"]["name"]) == ("sam", base["optimizer"]["name"])
    assert {key for key in base if base[key] != sam[key]} == {"epochs", "optimizer", "schedule", "weight_decay"}


@pytest.mark.slow
def test_a_run_records_its_processor_and_warns_of_slow_kernels():
    flags = config_flag(tiny(precision="bfloat16", epochs=1)), "--workdir=run"
    said = spawned(*flags, TF_ENABLE_ONEDNN_OPTS="0").stderr
    processor = json.loads(Path("run/provenance.json").read_text())["processor"]
    assert "bfloat16 is emulated on this CPU" in said
    assert not processor["onednn"] and processor["precisions"] == ["float32"]
    assert set(processor["features"]) <= set(Path("/proc/cpuinfo").read_text().split())
    if "avx2" in processor["features"]:
        assert "without oneDNN" in said and "oneDNN" not in command(flags[0], "--mode=check").stderr
