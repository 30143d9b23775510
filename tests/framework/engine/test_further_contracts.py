"""A loss's own passes, a gradient hook's draws, and a sampler that reads the loss's memory."""

import dataclasses
from pathlib import Path
from typing import Annotated

import keras
import numpy as np
import pytest
import tensorflow as tf

import framework
from framework import Augmentation, Loss, Optimizer, Section, divergence, ensemble_logits, label_loss, register
from tests.support import BANK, DATA, config_flag, group, logged, refused, saved, small, tiny, tool, without_timing


@pytest.fixture
def online():
    framework.Experiment(small(seed=7)).student.model.save("teacher.keras")
    return {"name": "online", "sources": ["teacher.keras"], "scan": False}


@pytest.fixture(autouse=True)
def plugins():
    @register("loss")
    def adversarial(teacher):
        def terms(batch):
            slope = batch.gradient(label_loss(batch), batch.views)
            pixels = tf.stop_gradient(batch.views + 8 * tf.math.l2_normalize(slope, [2, 3, 4]))
            theirs = tf.reduce_mean(batch.run_teacher(pixels).logits, -1)
            kd = tf.reduce_mean(divergence(theirs, batch.run_student(pixels).logits), 1)
            return {"loss": label_loss(batch) + kd + 0 * ensemble_logits(batch)[:, 0, 0], "kd": kd}

        return Loss(terms)

    @register("optimizer")
    def noisy(*, base: Annotated[Optimizer, Section("optimizer", "nesterov")]):
        def gradient(gradient_at, weights):
            return base.gradient(gradient_at, [each + 0.02 * gradient_at.draws.normal(*each.shape) for each in weights])

        return dataclasses.replace(base, gradient=gradient)

    @register("loss")
    def remembering(dataset):
        def terms(batch):
            batch.propose("last", loss := label_loss(batch))
            return {"loss": loss}

        return Loss(terms, memory={"last": np.full(len(dataset.train), 99.0)})

    @register("sampler")
    def hard(rows):
        def sample(epoch, random, memory):
            return random.permutation(rows.train[memory["last"][rows.train] >= np.median(memory["last"][rows.train])])

        return sample


def cases(online):
    return {
        "adversarial": {"loss": "adversarial", "teacher": online},
        "noisy": {"optimizer": "noisy"},
        "hard": {"loss": "remembering", "sampler": "hard", "estimate_statistics": "on"},
    }


@pytest.mark.slow
@pytest.mark.parametrize("name", ["adversarial", "noisy", "hard"])
def test_it_resumes_exactly(online, name):
    config = small(epochs=3, micro_batch_size=8, **cases(online)[name])
    framework.train(config, "whole")
    for step in (4, 6, None):
        framework.train(config, "broken", stop_at_step=step)
    assert without_timing("whole") == without_timing("broken")
    np.testing.assert_equal(saved("whole"), saved("broken"))


@pytest.mark.parametrize("name", ["adversarial", "noisy", "hard"])
@pytest.mark.parametrize("hardware", [{"replicas": 2}, pytest.param({"xla": "on"}, marks=pytest.mark.slow)])
def test_it_does_not_depend_on_the_hardware(online, name, hardware):
    config = small(micro_batch_size=4, **cases(online)[name])
    framework.train(config | {"replicas": 1}, "one")
    framework.train(config | {"replicas": 1} | hardware, "other")
    np.testing.assert_allclose(*(group(saved(each), "model") for each in ("one", "other")), atol=1e-4)


def one_step(terms, features=(), **changes):
    """The experiment, its first images and labels, and the workdir after one step of plain SGD at a rate of 1."""
    register("loss", "mine")(lambda: Loss(terms, student_features=features))
    method = {"optimizer": {"name": "sgd", "momentum": 0}, "schedule": {"name": "constant", "learning_rate": 1}}
    experiment = framework.Experiment(tiny(loss="mine", shuffle=False, **method) | changes)
    framework.train(experiment, "run", stop_at_step=1)
    return experiment, tf.constant(DATA["x_train"][:16], tf.float32), DATA["y_train"][:16]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["adversarial", "noisy", "hard"])
def test_debugging_takes_the_steps_of_training(online, name):
    config = small(micro_batch_size=8, **cases(online)[name])
    framework.train(config, "run", stop_at_step=6)
    np.testing.assert_allclose([line["loss"] for line in framework.debug(config, steps=6)], logged("run"), rtol=1e-4)


def test_debugging_gives_a_loss_real_tensors_and_writes_nothing():
    seen = []
    register("loss", "mine")(
        lambda: Loss(lambda batch: seen.append(batch.views.numpy()) or {"loss": label_loss(batch)})
    )
    tool("framework.main", config_flag(tiny(loss="mine", shuffle=False)), "--mode=debug")
    np.testing.assert_array_equal(seen[-1][:, 0], DATA["x_train"][:16])
    assert not Path("runs").exists()


@pytest.mark.slow
def test_a_penalty_on_the_gradient_by_the_pixels_trains_as_in_stock_keras():
    def terms(batch):
        return {"loss": 1e4 * tf.reduce_sum(batch.gradient(label_loss(batch), batch.views) ** 2, [1, 2, 3, 4])}

    experiment, images, labels = one_step(terms, model={"name": "resnet", "depth": 8})
    model = framework.Experiment(experiment.config).student.model
    before = np.concatenate([each.numpy().ravel() for each in model.trainable_weights])
    with tf.GradientTape() as outer:
        with tf.GradientTape() as inner:
            inner.watch(images)
            losses = tf.nn.sparse_softmax_cross_entropy_with_logits(np.int64(labels), model(images, training=True))
        penalty = 1e4 * tf.reduce_sum(inner.gradient(losses, images) ** 2) / 16
    expected = np.concatenate([np.ravel(each) for each in outer.gradient(penalty, model.trainable_weights)])
    moved = before - group(saved("run"), "model")[: len(before)]
    np.testing.assert_allclose(moved, expected, atol=2e-3 * np.abs(expected).max())


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_the_gradient_of_the_logits_by_a_feature_is_the_classifiers_kernel(precision):
    def terms(batch):
        slope = batch.gradient(batch.logits[..., 0], batch.features["pool"])
        return {"loss": label_loss(batch), "slope": slope[:, 0, 3]}

    experiment, *_ = one_step(terms, ["pool"], model={"name": "resnet", "depth": 8}, precision=precision)
    kernel = framework.Experiment(experiment.config).student.model.get_layer("fc").get_weights()[0]
    assert logged("run", key="slope") == pytest.approx([kernel[3, 0]], rel=1e-2)


@pytest.mark.slow
def test_a_further_pass_has_the_current_weights_and_moves_no_statistics():
    def terms(batch):
        again, _ = batch.run_student(batch.views), batch.run_student(batch.views / 2)
        return {"loss": label_loss(dataclasses.replace(batch, logits=again.logits))}

    register("loss", "again")(lambda: Loss(terms, modules={"unused": keras.layers.Dropout(0.5)}))
    for loss in ("again", "cross_entropy"):
        framework.train(tiny(loss=loss, model={"name": "resnet", "depth": 8}, epochs=1), loss)
    np.testing.assert_allclose(*(group(saved(each), "model") for each in ("again", "cross_entropy")), atol=1e-3)


def test_each_pass_has_its_own_dropout_unless_it_evaluates():
    def terms(batch):
        first, second = (batch.run_student(batch.views, training=False).logits for _ in range(2))
        gaps = {"trained": batch.run_student(batch.views).logits - batch.logits, "evaluated": first - second}
        return {"loss": label_loss(batch)} | {name: tf.reduce_sum(abs(gap), [1, 2]) for name, gap in gaps.items()}

    one_step(terms, model={"name": "mlp", "widths": [16], "dropout": 0.5})
    assert logged("run", key="trained")[0] > 0 == logged("run", key="evaluated")[0]


def test_the_teacher_gives_for_the_same_pixels_what_the_batch_has(online):
    def terms(batch):
        gap = tf.reduce_sum(abs(batch.run_teacher(batch.views).logits - batch.teacher.logits), [1, 2, 3])
        return {"loss": label_loss(batch), "gap": gap}

    register("loss", "mine")(lambda teacher: Loss(terms))
    framework.train(small(loss="mine", teacher=online), "run")
    assert max(logged("run", key="gap")) < 1e-4


@pytest.mark.parametrize(
    ("term", "message"),
    [
        (lambda batch: batch.run_teacher(batch.views), "teacher.name=online"),
        (lambda batch: batch.run_student(batch.views[:, 0]), "like batch.views"),
        (lambda batch: tf.gradients(batch.logits, batch.views), "batch.gradient(values, by)"),
        (lambda batch: batch.gradient(batch.teacher.logits, batch.views), "batch.run_teacher"),
        (lambda batch: batch.logits.numpy(), "--mode=debug"),
        (lambda batch: tf.random.normal([]), None),
    ],
)
def test_a_wrong_call_is_refused_with_the_right_one(term, message):
    def terms(batch):
        return {"loss": label_loss(batch) + tf.reduce_sum(term(batch))}

    register("loss", "mine")(lambda teacher: Loss(terms))
    with refused(message or "Use batch.draws"):
        framework.train(tiny(loss="mine", teacher=BANK), "run")


STATEFUL = [lambda: tf.random.normal([]), lambda: tf.random.shuffle([1.0, 2.0])[0], lambda: keras.random.normal([])]


@pytest.mark.parametrize("draw", STATEFUL)
@pytest.mark.parametrize("kind", ["optimizer", "augmentation"])
def test_a_random_operation_with_state_is_refused(kind, draw):
    keras.random.normal([])  # Keras makes its global generator on first use.

    def hook(gradient_at, weights):
        return gradient_at([each + draw() for each in weights])

    register("optimizer", "mine")(lambda: Optimizer(lambda weights: (), lambda weights, *_: (weights, ()), hook))
    register("augmentation", "mine")(lambda: Augmentation(lambda images, draws: tf.cast(images, tf.float32) + draw()))
    with refused(f"the {kind} draws random numbers", "gradient_at.draws" if kind == "optimizer" else "`draws`"):
        framework.train(tiny(**{kind: "mine"}), "run")


def test_a_hooks_draws_are_normal_and_differ_by_call_and_micro_batch():
    first, second = (framework.HookDraws(0, number) for number in (0, 1))
    samples = np.array([first.normal(100, 200), first.normal(100, 200), second.normal(100, 200)]).reshape(3, -1)
    np.testing.assert_allclose(np.cov(samples), np.eye(3), atol=0.03)


def test_a_sampler_sees_the_memory_of_the_epochs_start():
    seen = {}

    def watching(rows):
        def sample(epoch, random, memory):
            seen[epoch] = memory["last"].copy()
            return rows.train

        return sample

    register("sampler", "watching")(watching)
    config = tiny(loss="remembering", sampler="watching", epochs=3)
    framework.train(config, "run", stop_at_step=4)
    after_one_epoch = saved("run")["memory/last"]
    framework.train(config, "run")
    assert (seen[0] == 99).all() and (seen[1] == after_one_epoch).all() and (seen[2] != seen[1]).all()
    with refused("not in the loss's memory"):
        framework.check(tiny(sampler="watching"))


def test_only_an_optimizer_that_declares_it_takes_the_place_of_sam():
    def wrapper(*, rho: float = 0.9, base: Annotated[Optimizer, Section("optimizer", "nesterov")]):
        return base

    register("optimizer", "smooth")(wrapper)
    register("optimizer", "sharp", sharpness_aware=True)(wrapper)
    bases = [
        framework.resolve_config(tiny(optimizer="sam"), {"optimizer.name": each})["optimizer"]["base"]["name"]
        for each in ("smooth", "sharp")
    ]
    assert bases == ["sam", "nesterov"]


@pytest.mark.parametrize("wrapped", [False, True])
def test_a_warm_up_that_is_longer_than_the_run_is_refused(wrapped):
    loss = {"name": "dkd", "warmup_epochs": 20}
    with refused("warmup_epochs is 20", "8 epochs"):
        framework.check(tiny(epochs=8, teacher=BANK, loss={"name": "sum", "second": loss} if wrapped else loss))


def test_the_default_warm_up_is_a_fifth_of_a_short_run():
    framework.train(
        tiny(epochs=10, teacher=BANK, loss={"name": "dkd", "ce_weight": 0, "beta": 0}), "run", stop_at_step=12
    )
    weights = np.divide(logged("run"), logged("run", key="tckd"))
    np.testing.assert_allclose(weights, [0.5] * 4 + [1] * 8, rtol=1e-5)


def test_the_teachers_logits_have_a_gradient_by_its_features_on_a_loss_own_tape(online):
    def terms(batch):
        with tf.GradientTape() as tape:
            tape.watch(batch.views)
            outputs = batch.run_teacher(batch.views)
            first = outputs.logits[..., 0, 0]
        slope = tape.gradient(first, outputs.features["pool"][0])
        return {"loss": label_loss(batch), "slope": slope[:, 0, 3]}

    model = framework.Experiment(tiny(model={"name": "resnet", "depth": 8})).student.model
    model.save("teacher.keras")
    register("loss", "mine")(lambda teacher: Loss(terms, teacher_features=["pool"]))
    framework.train(tiny(loss="mine", teacher=online), "run", stop_at_step=1)
    assert logged("run", key="slope") == pytest.approx([model.get_layer("fc").get_weights()[0][3, 0]])
