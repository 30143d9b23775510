"""A network counts by what it computes, and one with the user's own layers can be stored and used again."""

import json
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
from keras import layers

import framework
from framework import network_digest
from tests.support import DATA, config_flag, refused, spawned, tiny

USUAL = {"divisor": 255.0, "slope": 0.1, "pool": 2, "dilation": 1, "mean": 0.0, "cap": None, "skip": 0, "flip": 1}
USUAL |= {"resize": "bilinear", "inner": "tanh", "axis": 1, "closure": 2.0}
OTHER = {"divisor": 1.0, "slope": 0.9, "pool": 4, "dilation": 2, "mean": 0.5, "cap": 0.01, "skip": 1, "flip": -1}
OTHER |= {"resize": "nearest", "inner": "relu", "axis": 2, "closure": 3.0}


def network(prefix="", **changes):
    given = USUAL | changes
    keras.utils.set_random_seed(0)
    pixels, factor = keras.Input((6, 6, 3), name=f"{prefix}pixels"), given["closure"]
    x = layers.Normalization(mean=given["mean"], variance=1.0)(pixels / given["divisor"])
    a = layers.Conv2D(4, 3, padding="same", name=f"{prefix}a")(layers.Resizing(8, 8, interpolation=given["resize"])(x))
    b = layers.LeakyReLU(given["slope"])(layers.Conv2D(4, 3, padding="same", dilation_rate=given["dilation"])(a))
    c = keras.Sequential([layers.Conv2D(4, 1, activation=given["inner"]), layers.ReLU(given["cap"])])(b)
    x = layers.Subtract()([c, (a, b)[given["skip"]]][:: given["flip"]])
    x = keras.ops.mean(
        layers.MaxPooling2D(given["pool"], 2, "same")(layers.Lambda(lambda v: v * factor)(x)), given["axis"]
    )
    return keras.Model(pixels, layers.Dense(10)(layers.Flatten()(x)), name=f"{prefix}net")


@pytest.mark.parametrize("key", USUAL)
def test_a_change_of_configuration_or_wiring_counts(key):
    usual, other, images = network(), network(**{key: OTHER[key]}), DATA["x_test"].astype("float32")
    np.testing.assert_equal(usual.get_weights(), other.get_weights())
    assert not np.allclose(usual(images), other(images))
    assert network_digest(usual) != network_digest(other)


def test_names_freezing_and_storage_do_not_count():
    model = network("renamed_")
    model.trainable = False
    model.save("model.keras")
    assert network_digest(network()) == network_digest(model) == network_digest(framework.load_network("model.keras"))


@pytest.mark.slow
def test_a_runs_network_is_the_same_from_its_file_and_from_its_checkpoint():
    framework.train(tiny(model={"name": "resnet", "depth": 8, "width": 0.25}, epochs=1), "run")
    assert network_digest(framework.load_network("run")) == network_digest(framework.load_network("run", "last"))


MODEL = """
import keras
import tensorflow as tf
from framework import register

{definition}

@register("model")
def mine(dataset):
    divisor = 255.0
    return keras.Sequential([keras.Input(dataset.image_shape), {layer}, keras.layers.Flatten(), keras.layers.Dense(10)])
"""
CUSTOM = {
    "a lambda": ("", "keras.layers.Lambda(lambda v: tf.sqrt(v / divisor) * 1.5)"),
    "a function": (
        "def relu(v):\n    return v / 255 * 1.5",
        "keras.layers.Lambda(relu), keras.layers.Activation('relu')",
    ),
    "a class": ("class Scale(keras.layers.Layer):\n    def call(self, v):\n        return v / 255 * 1.5", "Scale()"),
}


@pytest.mark.parametrize(("definition", "layer"), CUSTOM.values(), ids=CUSTOM)
def test_a_run_with_the_users_own_layers_can_be_loaded_and_can_teach(definition, layer):
    text = MODEL.format(definition=definition, layer=layer)
    Path("my_model.py").write_text(text)
    config = tiny(plugins=["my_model.py"], model="mine")
    final = framework.train(config, "teacher")["final"]
    for which in ("final", "last"):
        logits = framework.load_network("teacher", which)(DATA["x_test"].astype("float32"))
        losses = keras.losses.sparse_categorical_crossentropy(DATA["y_test"], logits, from_logits=True)
        assert np.mean(losses) == pytest.approx(final["loss"], abs=1e-5)
    student = config | {"model": "linear", "loss": "kd", "teacher": {"name": "online", "sources": ["teacher"]}}
    framework.train(student, "student", stop_at_step=1)
    assert "class" not in definition or Path("student/source/my_model.py").read_text() == text
    Path("my_model.py").write_text(text.replace("1.5", "2.5"))
    with refused("teacher: changed" if definition else "List the file of that lambda"):
        framework.train(student, "student")


def test_a_stored_lambda_that_is_not_the_users_is_never_run():
    foreign = eval("lambda v: open('ran', 'w').close() or v", {"open": open, "__name__": "elsewhere"})
    keras.Sequential([keras.Input([3]), layers.Lambda(foreign, output_shape=(3,))]).save("model.keras")
    Path("ran").unlink(missing_ok=True)
    with refused("never run"):
        framework.load_network("model.keras")
    assert not Path("ran").exists()


def test_the_code_of_a_stored_students_layers_counts():
    definition = "@keras.saving.register_keras_serializable('tests')\n" + CUSTOM["a class"][0]
    Path("my_layers.py").write_text(f"import keras\n{definition}")
    config = tiny(plugins=["my_layers.py"], model={"name": "keras", "path": "model.keras"})
    framework.resolve_config(config)
    scale = keras.saving.get_registered_object("tests>Scale")
    assert scale.__module__ in sys.modules
    keras.Sequential([keras.Input((6, 6, 3)), scale(), layers.Flatten(), layers.Dense(10)]).save("model.keras")
    framework.train(config, "run", stop_at_step=1)
    assert Path("run/source/my_layers.py").is_file()
    Path("my_layers.py").write_text(f"import keras\n{definition}".replace("1.5", "2.5"))
    with refused("the model", "--accept_code_change"):
        framework.train(config, "run")


@pytest.mark.slow
@pytest.mark.parametrize("layer", ["Scale()", "keras.layers.Lambda(lambda v: v * FACTOR)"])
def test_another_files_layer_of_the_same_name_is_never_taken_for_the_runs(layer):
    definition = "FACTOR = %s\nclass Scale(keras.layers.Layer):\n    def call(self, v):\n        return v * FACTOR"
    for name, factor in (("trained", 0.01), ("other", -0.01)):
        Path(name).mkdir()
        Path(name, "model.py").write_text(
            MODEL.format(definition=definition % factor, layer=layer).replace("mine", name)
        )
    expected = framework.train(tiny(plugins=["trained"], model="trained"), "run")["final"]["loss"]
    student = tiny(model={"name": "keras", "path": "run"}, init_from="run")
    Path("trained").rename("moved")
    flag = config_flag(student)
    assert "plugins" in spawned(flag, "--mode=eval", "--config.plugins=other", status=2).stderr
    assert json.loads(spawned(flag, "--mode=eval", "--config.plugins=moved,other").stdout)["loss"] == expected


def test_what_a_teachers_layer_reads_from_outside_counts(monkeypatch):
    definition = "import os\n" + CUSTOM["a class"][0].replace("1.5", "float(os.environ.get('MY_GAIN', 1))")
    Path("my_model.py").write_text(MODEL.format(definition=definition, layer="Scale()"))
    framework.train(tiny(plugins=["my_model.py"], model="mine"), "teacher")
    config = tiny(loss="kd", teacher={"name": "online", "sources": ["teacher"]})
    framework.train(config, "run", stop_at_step=1)
    monkeypatch.setenv("MY_GAIN", "2")
    with refused("teacher: changed"):
        framework.train(config, "run")


def two_stages():
    keras.utils.set_random_seed(0)
    stages = [layers.Conv2D(3, 1, name=name) for name in ("stage1", "stage2")]
    return keras.Sequential(
        [keras.Input((6, 6, 3)), layers.Rescaling(1 / 255), *stages, layers.Flatten(), layers.Dense(10)]
    )


def swap_names(model):
    model.layers[1].name, model.layers[2].name = model.layers[2].name, model.layers[1].name


@pytest.mark.parametrize(
    ("changes", "edit", "name"),
    [
        ({}, lambda model: setattr(model.layers[1], "trainable", False), "frozen_layers"),
        (
            {"new_head": True},
            lambda model: setattr(model.layers[-1], "kernel_initializer", keras.initializers.Zeros()),
            "initializers",
        ),
        ({"loss": "fitnet", "teacher": "ema"}, swap_names, "layer_names"),
    ],
)
def test_what_of_a_stored_network_changes_only_the_training_counts_too(changes, edit, name):
    model, config = two_stages(), tiny(model="pretrained", init_from="start.keras", **changes)
    model.save("start.keras")
    framework.train(config, "run", stop_at_step=0)
    edit(model)
    model.save("start.keras")
    with refused(f"{name}: changed"):
        framework.train(config, "run", accept_code_change=True)


def test_weights_names_do_not_depend_on_what_else_the_process_has_built():
    block = """
class Block(keras.layers.Layer):
    def __init__(self, **options):
        super().__init__(**options)
        self.conv = keras.layers.Conv2D(6, 1)

    def build(self, shape):
        self.conv.build(shape)

    def call(self, x):
        return self.conv(x / 255)
"""
    Path("my_model.py").write_text(MODEL.format(definition=block, layer="Block(), keras.layers.Conv2D(8, 3)"))
    framework.train(tiny(plugins=["my_model.py"], model="mine"), "start")
    config, names = tiny(plugins=["my_model.py"], model="pretrained", init_from="start", pruner="l1"), set()
    for step in (1, 2):
        _ = [layers.Conv2D(1, 1) for _ in range(5)]
        names.add(tuple(framework.Network(framework.load_network("start")).weight_names))
        assert framework.train(config | {"pruner": None}, "run", stop_at_step=step)["steps"] == step
        assert framework.prune(config, "search", stop_at_step=step)["rounds"] == step
    assert len(names) == 1
