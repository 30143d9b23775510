"""A model of images and texts as a teacher. The text tower, which needs PyTorch, is replaced by a table of colours."""

import csv
import io
import json
import shutil
from pathlib import Path

import keras
import numpy as np
import pytest

import framework
from framework import internal
from plugins.teachers import online
from plugins.teachers._zero_shot import texts_for
from tests.known_teachers import COLOURS, NAMES, draw, folders
from tests.support import refused, tiny, tool

CLASSES = range(4)


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


@pytest.fixture
def asked(monkeypatch):
    """The texts that the tower has been asked for. Its image tower gives the mean colour, from -1 to 1."""
    layers = [keras.Input((8, 8, 3)), keras.layers.Rescaling(1 / 128, -1), keras.layers.GlobalAveragePooling2D()]
    tower = framework.StoredNetwork(keras.Sequential([*layers, keras.layers.Dense(3, kernel_initializer="identity")]))
    internal.write_keras_file(tower.model, tower.facts() | {"has_head": False}, "tower.keras")
    found = []

    def text_vectors(repository, texts):
        found.append(texts)
        colours = [COLOURS[next(n for n, name in enumerate(NAMES) if f" {name}" in own[0])] for own in texts]
        return 10 * unit(np.array(colours) / 128 - 1)

    monkeypatch.setattr(online, "text_model_of", lambda source: "tower" in str(source))
    monkeypatch.setattr(online, "text_vectors", text_vectors)
    return found


def without_labels():
    section = folders(CLASSES, each=40)
    for folder in list(Path("images/train").iterdir()):
        for file in list(folder.iterdir()):
            file.rename(folder.parent / file.name)
        folder.rmdir()
    return section


def taught(dataset, **options):
    return tiny(dataset=dataset, loss="kd", teacher={"name": "online", "sources": ["tower.keras"]} | options)


def test_without_training_labels_the_prompts_teach(asked):
    summary = framework.train(taught(without_labels()) | {"evaluators": ["agreement"]}, "run")
    assert summary["final"]["accuracy"] == summary["final"]["teacher_accuracy"] == 1
    assert asked[0][0] == ["a photo of a ant.", "a photo of ant.", "a close-up photo of the ant."]


def test_with_labels_the_probe_teaches_unless_prompts_are_set(asked):
    assert framework.Experiment(taught(folders(CLASSES))).teacher.is_fitted and not asked
    assert not framework.Experiment(taught(folders(CLASSES), prompts=["a {}"])).teacher.is_fitted
    assert asked == [[["a ant"], ["a bee"], ["a owl"], ["a zebra"]]]


def test_other_prompts_are_another_run(asked):
    framework.train(taught(folders(CLASSES), prompts=["a {}"]), "run", stop_at_step=1)
    with refused("teacher.prompts"):
        framework.train(taught(folders(CLASSES), prompts=["one {}"]), "run")


def test_without_any_label_the_score_is_called_agreement(asked):
    section = without_labels() | {"data_dir": "images/train", "class_names": NAMES[:4]}
    final = framework.train(taught(section), "runs/student")["final"]
    assert final["agreement"] == 1 and "accuracy" not in final
    table = tool("report", "runs")
    assert "Agreement with the teacher" in table and "100.00" in table and "Accuracy on" not in table


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"prompts": ["a {}"]}], ids=["probe", "prompts"])
def test_the_teacher_is_exported_with_its_head_and_has_a_row_in_the_table(asked, options):
    framework.train(taught(folders(CLASSES), **options), "run")
    tool("export", "--workdir=run", "--classifier=teacher", "--output=teacher.keras")
    teacher, (images, labels) = framework.load_stored("teacher.keras"), draw(8, CLASSES, seed=5)
    assert [teacher.class_names[each] for each in np.argmax(teacher.model(images), 1)] == [NAMES[n] for n in labels]
    assert bool(len(teacher.trained_on)) == (not options)
    tool("export", "--workdir=run", "--output=student.onnx")
    rows = list(csv.DictReader(io.StringIO(tool("report", "run", "student.onnx", "--format=csv"))))
    assert (rows[-1]["Network"], rows[-1]["Accuracy"]) == ("the teacher of run", "100.00")
    assert "the teacher of run" not in tool("report", "run", "student.onnx", "teacher.keras")


@pytest.mark.slow
def test_a_teacher_that_has_changed_since_the_run_is_not_exported(asked):
    framework.train(taught(folders(CLASSES)), "run")
    shutil.copy("images/val/ant/1.png", "images/train/bee/new.png")
    with refused("train"):
        tool("export", "--workdir=run", "--classifier=teacher", "--output=teacher.keras")


def test_prompts_for_a_model_without_a_text_tower_are_refused(asked):
    shutil.copy("tower.keras", "plain.keras")
    with refused("teacher.prompts needs a model of transformers with a text tower"):
        framework.check(taught(folders(CLASSES), sources=["plain.keras"], prompts=["a {}"]))


def test_folder_names_become_words():
    names = ["n02085620-Toy_terrier", "001.Black_footed_Albatross", "747 jet"]
    assert json.dumps(texts_for(names, ["{}"])) == '[["Toy terrier"], ["Black footed Albatross"], ["747 jet"]]'
    with refused("needs words for the classes", "dataset.class_names"):
        texts_for(["0", "1"], ())
    with refused("lacks the {}"):
        texts_for(["a", "b"], ["a photo"])


@pytest.mark.slow
def test_an_exported_teacher_keeps_the_seed_of_its_labels():
    data = folders(CLASSES)
    framework.train(tiny(dataset=data, labels_per_class=2, seed=3), "first")
    framework.train(taught(data, sources=["first"], scan=False), "run")
    tool("export", "--workdir=run", "--classifier=teacher", "--output=teacher.keras")
    assert framework.load_stored("teacher.keras").label_seed == 3
