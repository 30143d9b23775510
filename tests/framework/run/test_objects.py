"""The library takes objects in memory, and paths as text."""

import json
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest

import framework
from framework import RunFolder
from tests.support import DATA, command, config_flag, environment, refused, tiny, watched_dataset
from tools.reports.arms import collect_arms

SETTINGS = {key: value for key, value in tiny().items() if key not in ("dataset", "model")}


def network(seed):
    keras.utils.set_random_seed(seed)
    layers = [keras.layers.Rescaling(1 / 255), keras.layers.Flatten(), keras.layers.Dense(10)]
    return keras.Sequential([keras.Input((6, 6, 3)), *layers])


@pytest.mark.slow
def test_objects_train_as_their_files_do_and_are_recorded_as_objects():
    student, teacher = network(0), network(1)
    student.save("student.keras")
    teacher.save("teacher.keras")
    before, online = student.get_weights(), {"name": "online", "sources": ["teacher.keras"], "scan": False}
    from_files = framework.train(tiny(model={"name": "keras", "path": "student.keras"}, loss="kd", teacher=online))
    config = SETTINGS | {"loss": "kd", "teacher": {"name": "in_memory", "scan": False}}
    objects = {"dataset": watched_dataset(), "student": student, "teacher": teacher}
    stopped = framework.train(config, **objects, stop_at_step=3)
    summary = framework.train(config, **objects)
    assert summary["weights_sha256"] == from_files["weights_sha256"]
    assert summary["workdir"] == stopped["workdir"] != from_files["workdir"]
    np.testing.assert_equal(student.get_weights(), before)
    stored = RunFolder(summary["workdir"]).config()
    assert [stored[kind]["name"] for kind in ("dataset", "model", "teacher")] == ["in_memory"] * 3
    with refused("passed in memory"):
        framework.train(stored, summary["workdir"])
    with refused("teacher: changed"):
        framework.train(config, summary["workdir"], **objects | {"teacher": network(2)})
    with refused("the initial state"):
        framework.train(config, summary["workdir"], **objects | {"student": network(2)})
    assert framework.evaluate(framework.Experiment(config, **objects), summary["workdir"])["examples"] == 37


class Subclassed(keras.Model):
    def __init__(self, **options):
        super().__init__(**options)
        self.body, self.head, self.factor = keras.layers.Dense(5), keras.layers.Dense(10), 1.0

    def call(self, pixels):
        return self.factor * self.head(self.body(keras.ops.reshape(pixels, (-1, 108)) / 255))


def test_a_subclass_keeps_its_frozen_parts_and_a_copy_that_differs_is_refused():
    student = Subclassed()
    student(DATA["x_test"].astype("float32"))
    student.body.trainable = student.head.bias.trainable = False
    summary = framework.train(SETTINGS, dataset=watched_dataset(), student=student)
    pairs = zip(framework.load_network(summary["workdir"]).get_weights(), student.get_weights(), strict=True)
    assert [np.array_equal(*pair) for pair in pairs] == [True, True, False, True]
    student.factor = 4.0
    with refused("other outputs", "get_config"):
        framework.train(SETTINGS, dataset=watched_dataset(), student=student)


def test_a_student_that_could_not_be_loaded_again_is_refused_before_training():
    class Hidden(keras.layers.Layer):
        def call(self, x):
            return x / 255

    student = keras.Sequential([keras.Input((6, 6, 3)), Hidden(), keras.layers.Flatten(), keras.layers.Dense(10)])
    with refused("top level"):
        framework.train(tiny(), "run", student=student)
    assert not Path("run").exists()


SCRIPT = """
import framework, keras
from tests.support import DATA, tiny

class Scale(keras.layers.Layer):
    def call(self, x):
        return x / 255

student = keras.Sequential([keras.Input((6, 6, 3)), Scale(), keras.layers.Flatten(), keras.layers.Dense(10)])
summary = framework.train(tiny(), student=student)
guesses = framework.Predictor(summary["workdir"])(DATA["x_test"]).argmax(1)
assert (guesses == DATA["y_test"]).mean() == summary["final"]["accuracy"]
"""


@pytest.mark.slow
@pytest.mark.parametrize("arguments", [["script.py"], ["-c", SCRIPT]], ids=["a script", "a notebook"])
def test_a_student_with_a_layer_of_the_main_program_opens_there(arguments):
    Path("script.py").write_text(SCRIPT)
    subprocess.run([sys.executable, *arguments], env=environment(), check=True)


@pytest.mark.slow
def test_a_report_keeps_two_students_of_one_architecture_apart():
    for student in (0, 1):
        for seed in (0, 1):
            framework.train(tiny(seed=seed), f"two/{student}-{seed}", student=network(student))
    assert [len(arm.finished) for arm in collect_arms([Path("two")])] == [2, 2]
    # A student that is made afresh for each seed is one arm.
    assert [len(arm.finished) for arm in collect_arms([Path("two/0-0"), Path("two/1-1")])] == [2]


def test_a_predictor_takes_arrays():
    summary = framework.train(tiny(), "run")
    probabilities = framework.Predictor(summary["workdir"])(DATA["x_test"])
    expected = keras.ops.softmax(framework.load_network("run")(DATA["x_test"].astype("float32")))
    np.testing.assert_allclose(probabilities, expected, atol=1e-5)


@pytest.mark.parametrize("uri", ["gs://bucket/run", "s3://bucket/run"])
def test_a_uri_is_no_local_path(uri):
    for use in (
        lambda: framework.train(tiny(), uri),
        lambda: RunFolder(uri),
        lambda: framework.load_network(uri),
        lambda: framework.train(tiny(dataset={"name": "npz", "path": uri})),
    ):
        with refused(uri[:5]):
            use()
    assert not list(Path().glob("*:"))


@pytest.mark.slow
def test_the_commands_refuse_a_uri():
    for module in ("framework.main", "tools.sweep"):
        assert "local" in command(config_flag(tiny()), "--workdir=gs://bucket/run", module=module, status=2).stderr
    assert not Path("gs:").exists()


@pytest.mark.slow
def test_a_run_keeps_its_decisions_under_other_rules(monkeypatch):
    config = tiny(holdout=16, train_examples=32, replicas=2)
    whole = framework.train(config, "whole")
    framework.train(config, "run", stop_at_step=1)
    decisions = json.loads(RunFolder("run").decisions_file.read_text())
    assert decisions.items() >= {"validation_split": "holdout", "micro_batch_size": 8, "precision": "float32"}.items()
    for rule in ("choose_rows", "_choose_validation_split"):
        monkeypatch.setattr(f"framework.assembly.data.{rule}", None)
    assert framework.train(config, "run")["weights_sha256"] == whole["weights_sha256"]
