"""Guarantee 1: the result does not depend on how micro-batches are shared out."""

import numpy as np
import pytest

import framework
from tests.support import DATA, group, logged, refused, saved, small, tiny


@pytest.fixture(scope="module")
def online(tmp_path_factory):
    import keras

    keras.utils.set_random_seed(1)
    pixels = keras.Input((6, 6, 3))
    x = keras.layers.Conv2D(5, 3, padding="same")(keras.layers.Rescaling(1 / 255)(pixels))
    x = keras.layers.Dropout(0.5)(keras.layers.BatchNormalization(name="stage1")(x))
    path = tmp_path_factory.mktemp("teacher") / "teacher.keras"
    keras.Model(pixels, keras.layers.Dense(10)(keras.layers.Flatten()(x))).save(path)
    return {"name": "online", "sources": [str(path)], "scan": False}  # It is untrained.


def ten_steps(config):
    experiment = framework.Experiment(config)
    step, losses = experiment.make_step(), []
    for number, shares in enumerate(experiment.batches.between(0, 10)):
        step(shares, number)
        losses.append(step.learners[0].store.take_metric_sums()["loss"])
    for replica in range(config["replicas"]):
        for variable in step.learners[0].store.variables:
            np.testing.assert_array_equal(variable.numpy(replica), variable.numpy())
        unchanged = np.concatenate([array.ravel() for array in experiment.teacher.weights])
        np.testing.assert_array_equal(step.learners[0].store.fixed_teacher.numpy(replica), unchanged)
    return np.concatenate(
        [losses, step.learners[0].store.variables.weights.numpy(), step.learners[0].store.variables.statistics.numpy()]
    )


@pytest.mark.slow
def test_every_method_together_on_any_split_with_and_without_xla(online):
    config = small(views=2, loss="multi_view_kd", teacher=online, optimizer="sam", mix="mixup", micro_batch_size=4)
    first, *others = (
        ten_steps(config | {"replicas": replicas, "xla": xla}) for xla in ("off", "on") for replicas in (1, 2, 4)
    )
    for other in others:
        np.testing.assert_allclose(other, first, atol=1e-5, rtol=0)
    assert np.abs(ten_steps(config | {"replicas": 1, "micro_batch_size": 8}) - first).max() > 1e-3


@pytest.mark.slow
def test_the_adapter_is_trained_and_checkpointed_but_not_exported(online):
    config = small(loss={"name": "fitnet", "feature": "stage1", "hint_weight": 1.0}, teacher=online, ema_decay=0.5)
    framework.train(config, "run", stop_at_step=0)
    before = saved("run")["loss/adapter0/adapter/conv/kernel"]
    summary = framework.train(config, "run")
    assert np.abs(saved("run")["loss/adapter0/adapter/conv/kernel"] - before).max() > 1e-3
    assert summary["weights_sha256"] == framework.train(config, "unbroken")["weights_sha256"]
    exported = framework.Network(framework.load_network("run"))
    assert summary["parameters"] == exported.parameters == 3 * 3 * 3 * 4 + 2 * 4 + 144 * 10 + 10


def sizes(seed):
    generator = np.random.default_rng(seed)
    replicas, accumulation, micro = (int(generator.choice(options)) for options in ([1, 2, 3, 4], [1, 2, 3], [1, 2, 5]))
    return replicas, accumulation, micro, int(generator.integers(1, 38)), int(generator.integers(1, 50))


@pytest.mark.slow
@pytest.mark.parametrize("case", [(4, 1, 2, 9, 4), (4, 2, 1, 9, 250), *map(sizes, range(6))])
def test_any_sizes_match_numpy(case):
    replicas, accumulation, micro, test_examples, eval_batch = case
    batch = replicas * accumulation * micro
    np.savez("data.npz", **DATA | {key: DATA[key][:test_examples] for key in ("x_test", "y_test")})
    config = tiny(epochs=1, batch_size=batch, micro_batch_size=micro, replicas=replicas, eval_batch_size=eval_batch)
    plain = {"name": "nesterov", "momentum": 0}
    config |= {"dataset": {"name": "npz", "path": "data.npz"}, "shuffle": False, "optimizer": plain}
    final = framework.train(config, "run")["final"]

    def forward(images, weights):
        inputs = np.c_[images.reshape(len(images), -1) / 255, np.ones(len(images))]
        odds = np.exp(inputs @ weights)
        return inputs, odds / odds.sum(1, keepdims=True)

    weights = np.zeros((109, 10))
    for start in range(0, 64 - batch + 1, batch):
        inputs, probabilities = forward(DATA["x_train"][start : start + batch], weights)
        weights -= 0.05 * inputs.T @ (probabilities - np.eye(10)[DATA["y_train"][start : start + batch]]) / batch
    np.testing.assert_allclose(group(saved("run"), "model"), weights.ravel(), atol=1e-5)
    probabilities, labels = forward(DATA["x_test"][:test_examples], weights)[1], DATA["y_test"][:test_examples]
    assert final["examples"] == test_examples
    assert final["loss"] == pytest.approx(-np.log(probabilities[range(test_examples), labels]).mean(), abs=1e-5)
    assert final["accuracy"] == np.mean(probabilities.argmax(1) == labels)
    assert final["top5_accuracy"] == np.mean((np.argsort(-probabilities)[:, :5] == labels[:, None]).any(1))


@pytest.mark.slow
def test_a_resumed_run_keeps_its_micro_batch_size_on_other_hardware():
    framework.train(small(replicas=4), "elastic", stop_at_step=3)
    with refused("4 micro-batch", "3 replicas"):
        framework.train(small(replicas=3), "elastic")
    framework.train(small(replicas=1, eval_batch_size=7, keep_checkpoints=1), "elastic")
    framework.train(small(micro_batch_size=4), "whole")
    assert logged("elastic", key="replicas") == [4] * 3 + [1] * 5
    np.testing.assert_allclose(group(saved("elastic"), "model"), group(saved("whole"), "model"), atol=1e-5)
