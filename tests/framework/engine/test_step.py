"""What the step does for every optimizer and model."""

import json
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import framework
from framework import DivergedError, Loss, register
from tests.support import DATA, group, logged, refused, saved, small, tiny


def after(steps, config, name="run"):
    framework.train(config, name, stop_at_step=steps)
    return saved(name)


@pytest.mark.slow
def test_sam_with_rho_zero_is_its_base():
    plain = after(5, small(optimizer="adamw", micro_batch_size=8), "plain")
    sam = after(5, small(optimizer={"name": "sam", "rho": 0, "base": "adamw"}, micro_batch_size=8), "sam")
    np.testing.assert_array_equal(group(sam, "model", "optimizer"), group(plain, "model", "optimizer"))


@pytest.mark.slow
def test_sam_moves_the_statistics_once():
    plain, sam = after(1, small(), "plain"), after(1, small(optimizer={"name": "sam", "rho": 2}), "sam")
    for name in plain:
        if name.startswith("model/"):
            assert np.array_equal(plain[name], sam[name]) == ("moving" in name), name


@pytest.mark.parametrize("optimizer", ["sam", "asam"])
def test_a_zero_gradient_stays_finite(optimizer):
    register("loss", "flat")(lambda: Loss(lambda batch: {"loss": 0 * batch.logits[:, 0, 0]}))
    assert not group(after(2, tiny(loss="flat", optimizer=optimizer)), "model").any()


@pytest.mark.slow
def test_clipping_scales_the_mean_gradient_to_the_norm():
    config = tiny(optimizer={"name": "nesterov", "momentum": 0}, micro_batch_size=4)
    free, loose, tight = (group(after(1, config | {"clip_norm": norm}, str(norm)), "model") for norm in (0, 99, 0.1))
    np.testing.assert_array_equal(loose, free)
    np.testing.assert_allclose(tight, free / np.linalg.norm(free) * 0.1 * 0.05, atol=1e-8)


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", ["nesterov", "adamw"])
def test_weight_decay_can_spare_norms_and_biases(optimizer):
    config = small(optimizer=optimizer, weight_decay=0.5)
    none, spared, every = (
        after(1, config | change, str(number))
        for number, change in enumerate([{"weight_decay": 0}, {"decay_norms_and_biases": False}, {}])
    )
    kernel, gamma = "model/conv2d/kernel", "model/batch_normalization/gamma"
    assert np.array_equal(spared[gamma], none[gamma]) and not np.allclose(every[gamma], none[gamma])
    assert np.array_equal(spared[kernel], every[kernel]) and not np.allclose(every[kernel], none[kernel])


@pytest.mark.slow
@pytest.mark.parametrize(("warmup", "decays"), [(True, [0.1, 2 / 11, 0.25, 0.3]), (False, [0.3] * 4)])
def test_the_average_is_what_is_evaluated_and_exported(warmup, decays):
    config = small(ema_decay=0.3, ema_warmup=warmup, epochs=1, checkpoint_every_steps=1, keep_checkpoints=9)
    final, average = framework.train(config, "run")["final"], None
    for path, decay in zip(sorted(Path("run/checkpoints").iterdir()), [None, *decays], strict=True):
        weights = group(dict(np.load(path)), "model")
        average = weights if average is None else decay * average + (1 - decay) * weights
    np.testing.assert_allclose(group(saved("run"), "ema"), average, atol=1e-6)
    for which, key in (("final", "loss"), ("ema", "loss"), ("last", "raw_loss")):
        logits = framework.load_network("run", which)(DATA["x_test"].astype("float32"))
        assert final[key] == pytest.approx(
            np.mean(tf.nn.sparse_softmax_cross_entropy_with_logits(DATA["y_test"], logits))
        )
    assert final["loss"] != final["raw_loss"]


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_mixed_precision_follows_float32(precision):
    framework.train(small(optimizer="sam"), "full")
    framework.train(small(optimizer="sam", precision=precision), "half")
    assert logged("half") == pytest.approx(logged("full"), abs=0.05) and logged("half") != logged("full")
    layers = keras.saving.load_model("half/model.keras").layers
    assert {layer.dtype_policy.name for layer in layers} == {"float32"}


@pytest.mark.slow
@pytest.mark.parametrize("xla", ["off", "on"])
@pytest.mark.parametrize("which_pass", ["first", "second"])
def test_an_overflow_in_either_pass_skips_the_update(which_pass, xla):
    passes = iter(["trial", *["first", "second"] * 9])

    @register("loss")
    def overflowing():
        def terms(batch):
            factor = tf.where((batch.epoch == 0.25) & (next(passes) == which_pass), 1e4, 0.1)
            return {"loss": factor * tf.nn.softmax_cross_entropy_with_logits(batch.labels, batch.logits[:, 0])}

        return Loss(terms)

    optimizer = {"name": "sam", "base": "adamw"}
    config = small(precision="float16", loss="overflowing", optimizer=optimizer, ema_decay=0.1, xla=xla)
    framework.train(config | {"checkpoint_every_steps": 1}, "run", stop_at_step=3)
    before, skipped, later = (dict(np.load(path)) for path in sorted(Path("run/checkpoints").iterdir()))
    state = ("model", "optimizer", "ema")
    assert group(skipped, *state).tobytes() == group(before, *state).tobytes() != group(later, *state).tobytes()
    assert skipped["loss_scale/scale"] == before["loss_scale/scale"] / 2
    assert logged("run", key="skipped") == [0, 1, 0]


def test_the_loss_scale_doubles_after_a_calm_stretch():
    from framework.engine.loss_scale import next_loss_scale

    assert next_loss_scale(tf.constant([8.0, 1998.0]), False).numpy().tolist() == [8, 1999]
    assert next_loss_scale(tf.constant([8.0, 1999.0]), False).numpy().tolist() == [16, 0]


def test_a_non_finite_loss_names_its_step_and_keeps_the_checkpoint():
    @register("loss")
    def failing():
        return Loss(lambda batch: {"loss": batch.logits[:, 0, 0] + tf.where(batch.epoch == 1.25, np.nan, 0.0)})

    with pytest.raises(DivergedError, match=r"at step 6\. The checkpoint of step 4"):
        framework.train(tiny(loss="failing", log_every_steps=100), "run")
    assert np.isfinite(group(saved("run"), "model")).all()
    assert framework.RunFolder(Path("run")).status() == "diverged"
    assert "NaN" not in Path("run/metrics.jsonl").read_text()


def test_regularisers_count_and_frozen_or_unused_variables_are_harmless():
    @keras.saving.register_keras_serializable("tests")
    class Idle(keras.layers.Layer):
        def build(self, _):
            self.spare = self.add_weight(shape=[3], initializer="ones", name="spare")

        def call(self, x):
            return x

    pixels = keras.Input((6, 6, 3))
    frozen = keras.Sequential([keras.layers.Conv2D(2, 1, name="a"), keras.layers.BatchNormalization(name="b")])
    frozen.trainable = False
    x = keras.layers.Flatten()(Idle()(frozen(keras.layers.Rescaling(1 / 255)(pixels))))
    model = keras.Model(pixels, keras.layers.Dense(10, "softmax", kernel_regularizer=keras.regularizers.L2(0.1))(x))
    model.save("model.keras")
    config = tiny(model={"name": "keras", "path": "model.keras"}, optimizer="sam", batch_size=12, micro_batch_size=4)
    framework.train(config | {"shuffle": False}, "run")

    penalty = 0.1 * np.square(model.layers[-1].kernel.numpy()).sum()
    probabilities = model(DATA["x_train"][:12].astype("float32")).numpy()[range(12), DATA["y_train"][:12]]
    assert logged("run", key="regularisation")[0] == pytest.approx(penalty, rel=1e-5)
    assert logged("run")[0] == pytest.approx(penalty - np.log(probabilities).mean(), rel=1e-5)
    for which in ("final", "best"):
        trained = framework.load_network("run", which)
        for before, now in zip(model.get_weights()[:-2], trained.get_weights()[:-2], strict=True):
            np.testing.assert_array_equal(now, before)
    assert json.loads(Path("run/summary.json").read_text())["parameters"] == 3 + 72 * 10 + 10


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        (lambda batch: {"ce": batch.logits[:, 0, 0]}, 'no term called "loss"'),
        (lambda batch: {"loss": tf.reduce_mean(batch.logits)}, "one value for each"),
        (lambda batch: dict.fromkeys(["loss", "accuracy"], batch.logits[:, 0, 0]), "Rename"),
    ],
)
def test_a_loss_that_breaks_the_contract_is_refused_before_training(terms, message):
    register("loss", "wrong")(lambda: Loss(terms))
    with refused(message):
        framework.train(tiny(loss="wrong"), "run")
    assert not Path("run").exists()


@pytest.mark.slow
def test_the_fast_kernels_train_as_stock_keras_does():
    config = tiny(model={"name": "resnet", "depth": 8, "width": 0.25}, shuffle=False, weight_decay=0.01)
    model = framework.Experiment(config).student.model
    optimizer = keras.optimizers.SGD(0.05, 0.9, nesterov=True)
    for start in (0, 16, 32):
        with tf.GradientTape() as tape:
            logits = model(DATA["x_train"][start : start + 16].astype("float32"), training=True)
            loss = tf.reduce_mean(
                tf.nn.sparse_softmax_cross_entropy_with_logits(DATA["y_train"][start : start + 16], logits)
            )
            loss += 0.01 * sum(tf.nn.l2_loss(weight) for weight in model.trainable_weights)
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
    expected = np.concatenate([np.ravel(each) for each in model.trainable_weights + model.non_trainable_weights])
    np.testing.assert_allclose(group(after(3, config), "model"), expected, atol=2e-5)


def test_dropout_keeps_the_mean_and_draws_anew_for_each_seed_and_layer():
    pixels = keras.Input([20_000])
    network = framework.Network(keras.Model(pixels, keras.layers.Dropout(0.25)(keras.layers.Dropout(0.2)(pixels))))
    first, again, other = (
        network([], tf.ones([1, 20_000]), training=True, seeds=tf.constant(seeds)).logits.numpy()
        for seeds in ([[1, 2], [3, 4]], [[1, 2], [3, 4]], [[5, 2], [6, 4]])
    )
    assert first.mean() == pytest.approx(1, abs=0.03) and np.mean(first > 0) == pytest.approx(0.6, abs=0.02)
    assert np.array_equal(first, again) and np.mean(first * other > 0) == pytest.approx(0.36, abs=0.02)


@pytest.mark.parametrize(
    ("window", "stride", "padding"), [(3, 2, "same"), (2, 2, "valid"), ((3, 2), (1, 3), "same"), (4, 3, "valid")]
)
def test_max_pooling_is_deterministic_under_xla_and_breaks_ties_as_keras_does(window, stride, padding):
    pixels = keras.Input((6, 7, 3))
    model = keras.Model(pixels, keras.layers.MaxPooling2D(window, stride, padding)(pixels))
    images = tf.constant(np.random.default_rng(0).integers(-4, 0, (2, 6, 7, 3)), tf.float32)

    def outputs_and_gradient(forward):
        with tf.GradientTape() as tape:
            tape.watch(images)
            outputs = forward(images)
        return outputs, tape.gradient(outputs, images)

    network = framework.Network(model)
    compiled = tf.function(lambda: outputs_and_gradient(lambda x: network([], x).logits), jit_compile=True)
    for ours, stock in zip(compiled(), outputs_and_gradient(model), strict=True):
        np.testing.assert_array_equal(ours, stock)


@pytest.mark.slow
def test_the_imagenet_stem_trains_with_a_gpus_defaults():
    config = tiny(model={"name": "resnet", "depth": 8, "stem": "7x7", "width": 0.25})
    compiled, plain = (group(after(2, config | {"xla": xla}, xla), "model") for xla in ("on", "off"))
    np.testing.assert_allclose(compiled, plain, atol=1e-4)
