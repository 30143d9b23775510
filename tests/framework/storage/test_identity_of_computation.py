"""A run's code is what it computes: every edit that changes the weights shows, and the hardware does not."""

import json
import random
from pathlib import Path

import pytest
import tensorflow as tf

import framework
from framework import RunFolder
from framework.base.private_apis import called_graphs
from tests.support import config_flag, crd_look_sam, refused, small, spawned, tiny

PLUGINS = """
import keras
import numpy as np
import tensorflow as tf
from framework import Augmentation, Loss, Optimizer, register

def doubled(x):
    return tf.tanh(2 * x)

@register("model")
def mine(dataset):
    hidden = keras.layers.Dense(7, {activation}, kernel_initializer={initializer}, name={layer_name})
    front = [keras.Input(dataset.image_shape), keras.layers.Rescaling(1 / 255), keras.layers.Flatten()]
    return keras.Sequential([*front, hidden, keras.layers.Dropout({dropout}), keras.layers.Dense(10)])

@register("loss")
def mine():
    A, B = tf.range(10.0), tf.sqrt(tf.range(10.0))

    def terms(batch):
        {statement}
        logits = {logits} * np.float32({table}) + {bias} + {reused}
        entropy = tf.nn.softmax_cross_entropy_with_logits(batch.labels, logits)
        return {{"loss": {loss}}}
    return Loss(terms)

@register("optimizer")
def mine():
    return Optimizer(lambda weights: [], lambda ws, gs, state, now: ([{update} for w, g in zip(ws, gs)], []))

@register("augmentation")
def mine():
    return Augmentation(lambda x, draws: {view})

@register("schedule")
def mine():
    return lambda step: {rate}
"""
# By the part that a message names. The first of each list is the original.
EDITS = {
    ("the model", "activation"): ["'tanh'", "'relu'", "doubled"],
    ("the model", "dropout"): ["0.25", "0.5"],
    ("the initial state", "initializer"): ["'glorot_uniform'", "'he_uniform'"],
    ("the loss", "logits"): ["batch.logits[:, 0]", "tf.stop_gradient(batch.logits[:, 0])", "batch.logits[::-1, 0]"],
    ("the loss", "table"): ["[1] * 10", "[1] * 9 + [1.01]", "[1.01] + [1] * 9"],
    ("the loss", "bias"): ["0.0", "np.float32([-1e9] + [1, 2, 3] * 3)", "np.float32([-1e9] + [1, 2, 4] * 3)"],
    ("the loss", "reused"): ["0.0", "A * B + A + A * B", "A * B + B + A * B"],
    ("the loss", "loss"): [
        "entropy",
        "entropy * 1.0001",
        "entropy * tf.where(batch.epoch > 1.5, 2.0, 1.0)",
        "tf.cond(batch.epoch > 1.5, lambda: entropy * 2, lambda: entropy)",
        "tf.cond(batch.epoch > 1.5, lambda: entropy * 3, lambda: entropy)",
        "tf.custom_gradient(lambda x: (x, lambda g: 2 * g))(entropy)",
        "tf.custom_gradient(lambda x: (x, lambda g: 3 * g))(entropy)",
    ],
    ("the optimizer", "update"): ["w - now.learning_rate * g", "now.learning_rate * g - w", "w - 0.05 * tf.sign(g)"],
    ("the augmentation", "view"): ["x", "x[:, ::-1]", "x[:, :, ::-1]"],
    ("the schedule", "rate"): ["0.1", "0.1 if step != 6 else 0.2"],
}
HARMLESS = {
    "layer_name": ["'hidden'", "'renamed'"],
    "statement": ["pass", "print('tracing')", "unused = batch.logits + 1", "assert batch, 'a message'"],
}
ORIGINAL = {key: texts[0] for (_, key), texts in EDITS.items()} | {key: texts[0] for key, texts in HARMLESS.items()}
CONFIG = tiny(plugins=["mine.py"], **dict.fromkeys(("model", "loss", "optimizer", "augmentation", "schedule"), "mine"))


def write(**edits):
    Path("mine.py").write_text(PLUGINS.format(**ORIGINAL | edits))


@pytest.mark.parametrize("seed", [0, *(pytest.param(each, marks=pytest.mark.slow) for each in (1, 2))])
def test_the_identity_changes_whenever_the_trained_weights_do(seed):
    generator, edits, weights_by_identity = random.Random(seed), {}, {}
    choices = [*((key, texts) for (_, key), texts in EDITS.items()), *HARMLESS.items()]
    for number in range(12):
        write(**edits)
        experiment = framework.Experiment(CONFIG)
        weights = framework.train(experiment, f"run{number}")["weights_sha256"]
        for earlier, theirs in weights_by_identity.values():
            assert weights == theirs or earlier.code_changes(experiment.identity), edits
        weights_by_identity[number] = experiment.identity, weights
        key, texts = generator.choice(choices)
        edits[key] = generator.choice([text for text in texts if text != (ORIGINAL | edits)[key]])
    assert len({weights for _, weights in weights_by_identity.values()}) > 4


@pytest.mark.slow
@pytest.mark.parametrize(("part", "key"), EDITS)
def test_each_edit_differs_from_the_others_and_names_its_part(part, key):
    identities = []
    for text in EDITS[part, key]:
        write(**{key: text})
        identities.append(framework.Experiment(CONFIG).identity)
    for number, identity in enumerate(identities[1:], 1):
        assert part in identities[0].code_changes(identity)
        assert all(each.code_changes(identity) for each in identities[:number])


@pytest.mark.slow
def test_a_run_resumes_exactly_after_edits_that_change_no_number():
    write()
    whole = framework.train(CONFIG, "whole")
    for step, (name, statement) in enumerate(zip(HARMLESS["layer_name"] * 2, HARMLESS["statement"], strict=True), 1):
        write(layer_name=name, statement=statement)
        framework.train(CONFIG, "run", stop_at_step=step)
    assert framework.train(CONFIG, "run")["weights_sha256"] == whole["weights_sha256"]


def test_a_plugin_that_calls_python_counts_by_its_source():
    view = "tf.reshape(tf.numpy_function(lambda x: x if x.size > %d else 0 * x, [x], x.dtype), x.shape)"
    write(view=view % 1)
    framework.train(CONFIG, "run", stop_at_step=1)
    framework.train(CONFIG, "run", stop_at_step=2)
    write(view=view % 2)
    with refused("the source of the augmentation mine"):
        framework.train(CONFIG, "run")


def test_a_sampler_counts_by_its_source_since_a_later_epoch_may_differ():
    sampler = "from framework import register\nregister('sampler', 'mine')(lambda rows: lambda epoch, random: %s)"
    Path("mine.py").write_text(sampler % "rows.train")
    config = tiny(plugins=["mine.py"], sampler="mine")
    framework.train(config, "run", stop_at_step=1)
    Path("mine.py").write_text(sampler % "rows.train[:: -1 if epoch else 1]")
    with refused("the source of the sampler mine"):
        framework.train(config, "run")


def test_a_late_rule_of_a_sampler_counts_also_in_a_notebook():
    start = [50]
    framework.register("sampler", "late")(lambda rows: lambda epoch, _: rows.train[:: -1 if epoch >= start[0] else 1])
    before = framework.Experiment(tiny(sampler="late", epochs=60)).identity
    start[0] = 60
    assert before.code_changes(framework.Experiment(tiny(sampler="late", epochs=60)).identity)


def test_a_plugin_with_a_lookup_table_counts_by_its_source_and_its_helpers():
    table = "tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(np.int64([0]), [my_helper.X]), 1.0)"
    identities = []
    for weight in (2.0, 30.0):
        Path("my_helper.py").write_text(f"X = {weight}")
        write(loss="entropy * TABLE.lookup(tf.argmax(batch.labels, 1))")
        Path("mine.py").write_text(Path("mine.py").read_text() + f"import my_helper\nTABLE = {table}")
        identities.append(framework.Experiment(CONFIG).identity)
    assert identities[0].code_changes(identities[1]) == ["the source of the loss mine"]


@pytest.mark.parametrize(("name", "counts"), [("online", False), ("replay", True)])
def test_a_teacher_that_works_outside_the_step_counts_by_its_source(name, counts):
    framework.train(tiny(), "teacher")
    experiment = framework.Experiment(tiny(loss="kd", teacher={"name": name, "sources": ["teacher"]}))
    assert (f"the source of the teacher {name}" in experiment.identity.code) == counts


TEACHER = """
from framework import register
from my_base import Base

@register("teacher")
class Mine(Base):
    pass
"""
BASE_TEACHER = """
import tensorflow as tf
from framework import Teacher, TeacherOutputs

class Base(Teacher):
    fingerprint, count = "fixed", 1
    %s
    def predict(self, weights, views, stored, features):
        return TeacherOutputs(tf.ones([*views.shape[:2], 10, 1]))
"""


@pytest.mark.parametrize("work", ["def prepare(self): self.offset = %d", "is_fitted, offset = True, %d"])
def test_a_teacher_that_prepares_or_fits_something_counts_with_the_class_that_it_inherits_from(work):
    Path("mine.py").write_text(TEACHER)
    identities = []
    for offset in (1, 20):
        Path("my_base.py").write_text(BASE_TEACHER % (work % offset))
        identities.append(framework.Experiment(tiny(plugins=["mine.py"], loss="kd", teacher="Mine")).identity)
    assert identities[0].code_changes(identities[1]) == ["the source of the teacher Mine"]


def test_a_random_operation_with_state_in_an_earlier_run_is_the_same_operation_under_any_seed():
    write(loss="entropy * tf.random.uniform([])")
    first, second = (framework.Experiment(CONFIG | {"seed": seed}).identity.code["the loss"] for seed in (0, 1))
    assert first.operations == second.operations and first.integers != second.integers


@pytest.mark.slow
def test_the_identity_does_not_follow_the_hardware(monkeypatch):
    config = crd_look_sam(augmentation="crop_flip", mix="mixup")
    digest = framework.Experiment(config).identity.digest
    assert framework.Experiment(config | {"replicas": 2, "max_examples_per_pass": 4}).identity.digest == digest
    monkeypatch.setattr("framework.data.images._usable_cores", lambda: 64)
    assert framework.Experiment(config).identity.digest == digest


def test_the_branches_of_a_graph_are_read_in_one_order():
    def branching(x):
        return tf.cond(x > 0, lambda: tf.sin(x), lambda: tf.cos(x))

    graphs = [tf.function(branching).get_concrete_function(tf.TensorSpec([])).graph for _ in range(30)]
    for graph in graphs:
        (choice,) = (each for each in graph.get_operations() if each.type.endswith("If"))
        assert [{"Sin", "Cos"} & {op.type for op in each.get_operations()} for each in called_graphs(choice)] == [
            {"Cos"},
            {"Sin"},
        ]


@pytest.mark.slow
def test_another_process_with_other_kernels_resumes_and_the_kernels_are_recorded():
    config = small(model={"name": "resnet", "depth": 8, "width": 4})
    framework.train(config, "run", stop_at_step=1)
    assert json.loads(RunFolder("run").provenance_file.read_text())["processor"]["winograd"] is True
    flags = config_flag(config), "--workdir=run", "--stop_at_step=2"
    assert "Resuming" in spawned(*flags, STILLHOUSE_WINOGRAD="0", TF_ENABLE_ONEDNN_OPTS="0").stderr
