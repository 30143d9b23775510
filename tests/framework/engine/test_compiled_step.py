"""The step under XLA: one call, as few passes as is safe, and the numbers of the plain step."""

import dataclasses
import re
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python import pywrap_tfe
from tensorflow.python.eager import context

import framework
from framework import StillhouseError, register
from framework.base.xla_flags import programs_folder
from framework.engine import clocks
from framework.engine.step import Step
from framework.hardware.cluster import Cluster
from tests.gpu_placement import DEVICE, StandIn
from tests.plugin_cases import CASES, save_teachers
from tests.support import BANK, group, logged, saved, small, tiny

# The cases as they are, and the losses that stand beside a gradient hook there once more without it.
JOINED = CASES | {"state, joined": CASES["state"] | {"optimizer": "nesterov"}}
WITH_HOOKS = {"state", "sam", "asam", "gsam"}


def first_steps(config, count):
    """The step, each step's metrics, and the statistics after the first."""
    experiment = framework.Experiment(config)
    experiment.prepare_teacher()
    step, metrics, statistics = experiment.make_step(), [], []
    for number, shares in enumerate(experiment.batches.between(0, count)):
        step(shares, number)
        metrics.append(step.learners[0].store.take_metric_sums())
        statistics.append(step.learners[0].store.variables.statistics.numpy())
    return step, metrics, statistics[0]


def assert_same_as_plain(config, steps=3):
    _, expected, expected_statistics = first_steps(config | {"xla": "off"}, steps)
    step, metrics, statistics = first_steps(config | {"xla": "on"}, steps)
    for line, expected_line in zip(metrics, expected, strict=True):
        assert line == pytest.approx(expected_line, rel=1e-4, abs=1e-4)
    np.testing.assert_allclose(statistics, expected_statistics, rtol=1e-4, atol=1e-4)
    return step.packing


def packing_of(config):
    experiment = framework.Experiment({"xla": "on", "micro_batch_size": 4} | config)
    step = experiment.make_step()
    step.function(experiment.batches.at(0)[0])
    return step.packing


@pytest.mark.slow
@pytest.mark.parametrize("case", JOINED)
def test_every_shipped_plugin_gives_the_losses_of_the_plain_step(case):
    save_teachers()
    config = small(**JOINED[case]) | {"precision": "float32", "micro_batch_size": 8}
    config["schedule"] = {"name": "constant", "learning_rate": 1e-3}
    # An untrained MobileNetV2 is chaotic: a change of 1e-7 in its weights moves the plain step's second loss by 7e-3.
    packing = assert_same_as_plain(config, steps=1 if case == "mobilenet_v2" else 3)
    assert packing.joined == (1 if case in WITH_HOOKS else 2), packing.reason


@keras.saving.register_keras_serializable("tests")
class Centring(keras.layers.Layer):
    def call(self, x):
        return x - keras.ops.mean(x, 0)


@keras.saving.register_keras_serializable("tests")
class ReversedGradient(keras.layers.Layer):
    def call(self, x):
        return tf.custom_gradient(lambda x: (tf.identity(x), lambda slopes: -slopes))(x)


@pytest.mark.slow
@pytest.mark.parametrize(("layer", "joined"), [(Centring, 4), (ReversedGradient, 1)])
def test_a_users_layer_keeps_its_meaning(layer, joined):
    @register("model")
    def own(dataset):
        layers = keras.layers
        first = [keras.Input(dataset.image_shape), layers.Rescaling(1 / 255), layers.Flatten()]
        hidden = layers.Dense(8, activity_regularizer=keras.regularizers.L2(0.01))
        return keras.Sequential([*first, hidden, layer(), layers.Dense(dataset.classes)])

    assert assert_same_as_plain(tiny(model="own", micro_batch_size=4)).joined == joined


def test_grouped_convolutions_are_joined():
    @register("model")
    def grouped(dataset):
        layers = keras.layers
        first = [keras.Input(dataset.image_shape), layers.Rescaling(1 / 255), layers.Conv2D(6, 3, groups=3)]
        return keras.Sequential([*first, layers.Flatten(), layers.Dense(dataset.classes)])

    assert assert_same_as_plain(tiny(model="grouped", micro_batch_size=4)).joined == 4


@pytest.mark.slow
def test_a_term_without_examples_keeps_its_part_of_the_gradient():
    @register("loss")
    def with_penalty():
        def terms(batch):
            ce, kd = framework.label_loss(batch), tf.reduce_sum(batch.weights["w"] ** 2)
            return {"loss": ce + 3 * kd, "ce": kd, "other": ce}

        return framework.Loss(terms, weights={"w": np.ones(2)})

    assert assert_same_as_plain(tiny(loss="with_penalty", optimizer="dot", micro_batch_size=4)).joined == 4


@pytest.mark.parametrize(
    ("hook", "joined"),
    [
        (lambda at, weights: at(weights), 4),
        (lambda at, weights: [tf.clip_by_norm(each, 1.0) for each in at(weights)], 1),
        (lambda at, weights: at([0.5 * each for each in weights]), 1),
        (lambda at, weights: (at(weights), at(weights))[1], 1),
        (lambda at, weights: at.propose("count", at.statistics["count"] + 1) or at(weights), 1),
    ],
)
def test_a_hook_that_does_anything_keeps_its_passes(hook, joined):
    @register("optimizer")
    def hooked():
        plain = framework.Experiment(tiny()).optimizer
        return dataclasses.replace(plain, gradient=hook, statistics=lambda _: {"count": tf.zeros([])})

    assert packing_of(tiny(optimizer="hooked")).joined == joined


def test_float16_keeps_its_passes():
    assert packing_of(tiny(precision="float16")) == (1, True, "the precision is float16")


@pytest.mark.parametrize(("cap", "joined"), [(0, 4), (16, 4), (15, 2), (8, 2), (7, 1), (1, 1)])
def test_the_setting_caps_a_pass(cap, joined):
    packing = packing_of(tiny(max_examples_per_pass=cap))
    assert (packing.joined, packing.is_unrolled) == (joined, joined == 4)
    assert ("max_examples_per_pass" in packing.reason) == (joined < 4)


@pytest.mark.slow
def test_less_memory_gives_smaller_passes_in_a_loop(monkeypatch):
    found = {}
    for optimizer in ("nesterov", "sam"):
        for memory in range(60_000, 160_000, 10_000):
            monkeypatch.setattr(Cluster, "device_memory", memory)
            found.setdefault(optimizer, []).append(packing_of(tiny(optimizer=optimizer))[:2])
    assert list(dict.fromkeys(found["nesterov"])) == [(1, False), (2, False), (4, True)]
    assert list(dict.fromkeys(found["sam"])) == [(1, False), (1, True)]


def test_running_out_of_memory_names_the_setting(monkeypatch):
    monkeypatch.setattr(Step, "__call__", mock.Mock(side_effect=tf.errors.ResourceExhaustedError(None, None, "OOM")))
    with pytest.raises(StillhouseError, match="max_examples_per_pass"):
        framework.train(tiny(), "run")


@pytest.mark.slow
@pytest.mark.parametrize("changes", [{}, {"optimizer": "sam"}, {"max_examples_per_pass": 8}])
def test_a_step_is_one_compiled_call_on_what_the_device_already_has(monkeypatch, changes):
    """A result that the host reads, and a copy to the device, are what would make it wait."""
    monkeypatch.setattr("framework.assembly.experiment.join_cluster", lambda *_: StandIn())
    experiment = framework.Experiment(tiny(micro_batch_size=4, loss="kd", teacher=BANK, **changes))
    step, batches = experiment.make_step(), list(experiment.batches.between(0, 8))
    step(batches[0], 0)
    with (
        mock.patch.object(pywrap_tfe, "TFE_Py_Execute", wraps=pywrap_tfe.TFE_Py_Execute) as execute,
        mock.patch.object(pywrap_tfe, "TFE_Py_FastPathExecute", side_effect=AssertionError),
        mock.patch.object(type(batches[0][0].images), "_numpy", side_effect=AssertionError),
    ):
        for number in range(1, 8):
            step(batches[number], number)
    assert execute.call_count == 7
    for (_, device, name, inputs, _, outputs), _ in execute.call_args_list:
        definition = context.context().get_function_def(name)
        assert definition.attr["_XlaMustCompile"].b and device.endswith(DEVICE) and not outputs
        assert all(each.device.endswith(DEVICE) for each in inputs)
    assert not list(programs_folder().glob("*")), "a later step was compiled again"
    assert step.learners[0].store.take_metric_sums()["updates"] == 8


def test_the_state_is_updated_in_place():
    experiment = framework.Experiment(tiny(xla="on", micro_batch_size=4))
    step, shares = experiment.make_step(), experiment.batches.at(0)
    program = step.function(shares[0])._function
    text = program.experimental_get_compiler_ir(*map(tf.convert_to_tensor, step.arguments(shares, 0, ())))("hlo")
    # The weights, the momentum, the metrics' sums and the step of a divergence.
    assert len(re.findall("may-alias", text.partition("\n")[0])) == 4


def test_only_the_all_reduce_lies_between_the_calls_of_several_replicas():
    experiment = framework.Experiment(tiny(xla="on", micro_batch_size=4, replicas=2))
    step, shares = experiment.make_step(), experiment.batches.at(0)
    graph = step.function(shares[0]).traced(*map(tf.convert_to_tensor, step.arguments(shares, 0, ()))).graph
    calls = [each for each in graph.get_operations() if each.type.endswith("PartitionedCall")]
    assert [each.get_attr("_XlaMustCompile") for each in calls] == [True] * 4
    others = {each.type for each in graph.get_operations() if each not in calls}
    assert others - {"Placeholder", "Const", "NoOp", "Identity", "IdentityN"} == {"AddN"}


@pytest.mark.slow
def test_learning_rates_that_are_copied_ahead_are_each_steps_own(monkeypatch):
    config = tiny(xla="on", epochs=3, schedule={"name": "cosine", "learning_rate": 0.1})
    expected = framework.train(config, "on_cpu")["weights_sha256"]
    monkeypatch.setattr("framework.assembly.experiment.join_cluster", lambda *_: StandIn())
    monkeypatch.setattr(clocks, "STEPS_IN_A_COPY", 5)
    framework.train(config, "run", stop_at_step=7)
    assert framework.train(config, "run")["weights_sha256"] == expected
    cosine = 0.05 * (1 + np.cos(np.pi * np.arange(12) / 12))
    assert logged("run", key="learning_rate") == pytest.approx(cosine, abs=1e-7)


@pytest.mark.slow
def test_joined_passes_keep_both_guarantees():
    config = small(xla="on", views=2, loss="multi_view_kd", teacher=BANK, micro_batch_size=4, epochs=3)
    whole = framework.train(config, "whole")
    framework.train(config, "broken", stop_at_step=5)
    assert framework.train(config, "broken")["weights_sha256"] == whole["weights_sha256"]
    for name, split in {"two": {"replicas": 2}, "four": {"replicas": 4}, "loop": {"max_examples_per_pass": 8}}.items():
        framework.train(config | split, name)
        np.testing.assert_allclose(group(saved(name), "model"), group(saved("whole"), "model"), atol=1e-5)
