"""A stored network meets the same checks whichever way it comes in."""

import contextlib
import itertools
import json
from pathlib import Path

import h5py
import keras
import numpy as np
import pytest

import framework
from framework import Experiment, Predictor, internal
from tests.known_teachers import NAMES, arrays, distilling, draw, expected_logits, folders, nearest_colour, stored
from tests.support import command, config_flag, refused, tiny

layers = keras.layers
SEARCH = {"model": "pretrained", "pruner": {"name": "l1", "keep": 0.6, "teachers": 0}}
AS_A_TEACHER = {
    "online": lambda data, source: framework.check(distilling(data, source)),
    "bank": lambda data, source: framework.make_bank(Experiment(tiny(dataset=data)), source, "bank.npy"),
}
AS_A_START = {
    "init_from": lambda data, source: framework.check(tiny(dataset=data, model="pretrained", init_from=source)),
    "new_head": lambda data, source: framework.check(
        tiny(dataset=data, model="pretrained", init_from=source, new_head=True)
    ),
    "model": lambda data, source: framework.check(tiny(dataset=data, model={"name": "keras", "path": source})),
    "peer": lambda data, source: framework.check(
        tiny(dataset=data, loss={"name": "mutual", "peer": {"name": "keras", "path": source}})
    ),
    "search": lambda data, source: framework.prune(tiny(dataset=data, init_from=source, **SEARCH), stop_at_step=0),
}
AS_IT_IS = {
    "evaluate": lambda data, source: framework.evaluate(tiny(dataset=data, model="pretrained", init_from=source)),
    "predict": lambda data, source: list(Predictor(source).probabilities(sorted(Path().glob("images/train/*/*")))),
}
WAYS = AS_A_TEACHER | AS_A_START | AS_IT_IS


@pytest.fixture
def data():
    return folders(names=[str(number) for number in range(12)])


@pytest.mark.slow
@pytest.mark.parametrize("way", [way for way in WAYS if way != "new_head"])
def test_a_network_for_other_pixels_is_refused_everywhere(data, way):
    with refused("divided by 255"):
        WAYS[way](data, stored(nearest_colour(scale=1 / 255, features=8)))


@pytest.mark.slow
def test_a_network_at_chance_may_do_anything_but_teach(data):
    model = nearest_colour(features=8)
    model.get_layer("fc").kernel.assign(np.zeros((8, 12)))
    for use in AS_A_TEACHER.values():
        with refused("where chance is"):
            use(data, stored(model))
    flags = "--output=bank.npy", config_flag(tiny(dataset=data)), "teacher.keras"
    assert "where chance is" in command(*flags, module="tools.make_bank", status=2).stderr
    assert not Path("bank.npy").exists()
    for use in (AS_A_START | AS_IT_IS).values():
        assert use(data, "teacher.keras")


@pytest.mark.slow
def test_snapshots_that_learned_nothing_do_not_teach():
    idle = {"model": "linear", "epochs": 1, "batch_size": 16, "schedule": {"name": "constant", "learning_rate": 0}}
    with refused("where chance is", "Train it for longer"):
        framework.train(tiny(dataset=arrays(), loss="kd", teacher={"name": "snapshots", "experiment": idle}), "run")
    assert not Path("run/config.json").exists()


@pytest.mark.slow
def test_an_unfinished_run_is_scored_but_teaches_and_starts_only_by_a_checkpoint(data):
    schedule = {"name": "constant", "learning_rate": 0.0}
    config = tiny(dataset=data, model="pretrained", init_from=stored(nearest_colour(features=8)), schedule=schedule)
    framework.train(config, "run", stop_at_step=1)
    for use in (AS_A_TEACHER | AS_A_START).values():
        with refused("has not finished", "step_000000001.npz"):
            use(data, "run")
        use(data, "run/checkpoints/step_000000001.npz")
    assert AS_IT_IS["evaluate"](data, "run")["accuracy"] == framework.evaluate(config, "run")["accuracy"] == 1
    assert len(AS_IT_IS["predict"](data, "run")) == 96


@pytest.mark.parametrize("kind", ["online", "bank"])
def test_teachers_are_used_best_first(kind):
    data, weak = arrays(), nearest_colour()
    weak.get_layer("fc").bias.assign_sub(np.repeat([1e3, 0], [4, 8]))
    sources = [stored(weak, "weak.keras"), stored(nearest_colour(), "strong.keras")]
    framework.make_bank(Experiment(tiny(dataset=data)), sources, "bank.npy")
    config = distilling(data, *sources) if kind == "online" else distilling(data, path="bank.npy")
    teacher, images = Experiment(config).teacher, draw(192)[0][:4].astype("float32")
    logits = teacher.predict(list(teacher.weights), images[:, None], teacher.read(np.arange(4)), ()).logits[:, 0]
    np.testing.assert_allclose(logits[..., 0], expected_logits(images), atol=1e-3)
    np.testing.assert_allclose(logits[..., 1], weak(images), atol=1e-3)


def test_each_teacher_of_a_bank_keeps_its_own_normalisation():
    data, images, sources = arrays(), draw(192)[0].astype("float32"), []
    for shift in (0.0, 100.0):
        normalise = layers.Normalization()
        normalise.adapt(images + shift)
        inner = nearest_colour(scale=1 / images.std(), offset=-(images.mean() + shift) / images.std())
        sources.append(keras.Sequential([keras.Input((8, 8, 3)), normalise, inner]))
    paths = [stored(model, f"{number}.keras") for number, model in enumerate(sources)]
    framework.make_bank(Experiment(tiny(dataset=data)), paths, "bank.npy", scan="off")
    np.testing.assert_allclose(np.load("bank.npy"), np.stack([model(images) for model in sources], -1), atol=1e-3)


def test_a_colour_network_is_fine_tuned_on_grey_images():
    start = stored(nearest_colour(size=6))
    experiment = Experiment({"dataset": "digits", "model": "pretrained", "init_from": start, "new_head": True})
    model = experiment.student.model
    assert model.input_shape == (None, 8, 8, 1) and model.output_shape == (None, 10)
    grey = np.full((1, 8, 8, 1), 70, "float32")
    pooled = experiment.student(list(experiment.student.arrays().values()), grey, features=["pool"]).features["pool"]
    np.testing.assert_allclose(pooled, [[70, 70, 70]])


def test_freeze_unfreeze_and_new_head_reach_every_nested_layer():
    pixels, pool = keras.Input((8, 8, 3)), layers.GlobalAveragePooling2D()
    base = keras.Sequential([pixels, *(layers.Conv2D(4, 1, name=name) for name in "ab"), pool], name="base")
    pixels = keras.Input((8, 8, 3))
    heads = [layers.Dense(5, name=name, bias_initializer="zeros") for name in ("left", "right")]
    features = base(pixels)
    model = keras.Model(pixels, layers.Average()([head(features) for head in heads]))
    config = tiny(dataset=arrays(), model="pretrained", init_from=stored(model), new_head=True)

    def trained(**changes):
        paths = internal.layers_by_path(student := Experiment(config | changes).student.model)
        assert student.output_shape == (None, 12)
        used = set(map(id, student.trainable_weights))
        return [path for path, layer in paths.items() if id(getattr(layer, "kernel", None)) in used]

    assert trained(freeze=["base/a"]) == ["base/b", "left", "right"]
    base.trainable = False
    stored(model)
    assert trained() == ["left", "right"]
    assert trained(model={"name": "pretrained", "unfreeze": ["b"]}) == ["base/b", "left", "right"]


def test_an_h5_of_keras_2_is_named_as_that_and_its_advice_works():
    def build():
        return keras.Sequential([keras.Input((8, 8, 3)), layers.DepthwiseConv2D(3), layers.Flatten(), layers.Dense(3)])

    (model := build()).save("old.h5")
    with h5py.File("old.h5", "r+") as file:
        config = json.loads(file.attrs["model_config"])
        config["config"]["layers"][1]["config"]["groups"] = 1
        file.attrs["model_config"], file.attrs["keras_version"] = json.dumps(config), "2.4.0"
    with refused("is from Keras 2", "load_weights"):
        framework.load_network("old.h5")
    (again := build()).load_weights("old.h5")
    images = draw(2)[0].astype("float32")
    np.testing.assert_allclose(framework.load_network(stored(again))(images), model(images))


def test_a_model_from_a_file_has_its_classes_matched_by_name():
    data, order = folders(range(3)), [2, 0, 1]
    path = stored(nearest_colour(order), names=[NAMES[label] for label in order])
    experiment = Experiment(tiny(dataset=data, model={"name": "keras", "path": path}))
    assert experiment.evaluate(experiment.student.arrays())["accuracy"] == 1


@pytest.mark.slow
def test_scoring_the_teachers_makes_another_run_only_if_it_changes_their_order():
    data, weak = arrays(), nearest_colour()
    weak.get_layer("fc").bias.assign_sub(np.repeat([1e3, 0], [4, 8]))
    sources = [stored(weak, "weak.keras"), stored(nearest_colour(), "strong.keras")]
    for scan, (name, order) in itertools.product([True, False], {"same": sources[::-1], "other": sources}.items()):
        framework.train(distilling(data, *order, scan=scan), workdir := f"{name}{scan}", stop_at_step=0)
        with refused("teacher_order") if name == "other" else contextlib.nullcontext():
            framework.check(distilling(data, *order, scan=not scan), workdir)
