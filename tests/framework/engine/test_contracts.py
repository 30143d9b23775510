"""What the engine gives a plugin, and what it does with a plugin's proposals, against values worked out by hand."""

import dataclasses
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import framework
from framework import Loss, label_loss, on_views, register
from framework.contracts import MicroBatchDraws
from tests.support import BANK, DATA, command, documented, group, logged, refused, saved, small, tiny


def in_order(**changes):
    return tiny(shuffle=False, micro_batch_size=4, replicas=2) | changes


@pytest.mark.slow
def test_memory_is_written_by_index_and_statistics_are_averaged():
    @register("loss")
    def noting(dataset):
        def terms(batch):
            batch.propose("pixel", batch.state["pixel"] + batch.views[:, 0, 0, 0, :2])
            batch.propose("next", batch.recall("next", (batch.indices + 1) % 64) + 1)
            batch.propose("largest", batch.state["largest"] + tf.cast(tf.reduce_max(batch.indices), tf.float32))
            return {"loss": label_loss(batch)}

        tables = {"pixel": np.zeros((64, 2)), "next": np.arange(64.0), "unchanged": np.ones(64)}
        return Loss(terms, statistics={"largest": np.zeros([])}, memory=tables)

    framework.train(in_order(loss="noting"), "run", stop_at_step=1)
    assert saved("run")["loss_statistics/largest"] == np.mean([3, 7, 11, 15])
    # Row 3 reads row 4 as the step began, though another micro-batch writes that row in the same step.
    np.testing.assert_array_equal(saved("run")["memory/next"], np.r_[np.arange(16) + 2, 16:64])
    framework.train(in_order(loss="noting", shuffle=True, holdout=16), "shuffled")
    trained = framework.Experiment(tiny(holdout=16)).rows.train
    expected = np.where(np.isin(np.arange(64), trained)[:, None], 2.0 * DATA["x_train"][:, 0, 0, :2], 0)
    np.testing.assert_array_equal(saved("shuffled")["memory/pixel"], expected)
    assert saved("shuffled")["memory/unchanged"].all()


def test_a_skipped_update_writes_no_state():
    @register("loss")
    def counting():
        def terms(batch):
            for name in ("visits", "steps"):
                batch.propose(name, batch.state[name] + 1)
            return {"loss": label_loss(batch) * tf.where(batch.epoch == 0.25, 1e9, 0.1)}

        return Loss(terms, statistics={"steps": np.zeros([])}, memory={"visits": np.zeros(64)})

    framework.train(in_order(loss="counting", precision="float16"), "run", stop_at_step=3)
    assert logged("run", key="skipped") == [0, 1, 0] and saved("run")["loss_statistics/steps"] == 2
    np.testing.assert_array_equal(saved("run")["memory/visits"], np.repeat([1, 0, 1, 0], 16))


@pytest.mark.slow
def test_a_module_trains_as_it_would_in_the_model():
    def head():
        kernel = keras.initializers.Constant(np.random.RandomState(0).normal(size=(10, 10)))
        dense = keras.layers.Dense(10, kernel_initializer=kernel, kernel_regularizer=keras.regularizers.L2(0.01))
        return keras.Sequential([keras.layers.BatchNormalization(), dense])

    def body():
        dense = keras.layers.Dense(10, kernel_initializer=keras.initializers.GlorotUniform(seed=1))
        return [keras.Input((6, 6, 3)), keras.layers.Rescaling(1 / 255), keras.layers.Flatten(), dense]

    register("model", "body")(lambda: keras.Sequential(body()))
    register("model", "whole")(lambda: keras.Sequential([*body(), head()]))

    @register("loss")
    def headed():
        module = head()
        return Loss(
            lambda batch: {"loss": label_loss(dataclasses.replace(batch, logits=on_views(module, batch.logits)))},
            modules={"head": module},
        )

    framework.train(in_order(model="body", loss="headed", optimizer="sam"), "apart")
    framework.train(in_order(model="whole", optimizer="sam"), "together")
    assert logged("apart") == pytest.approx(logged("together"), abs=1e-5)
    apart = group(saved("apart"), "model", "loss", "loss_statistics")
    np.testing.assert_allclose(apart, group(saved("together"), "model"), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("peer", [None, "small_net"])
def test_a_peer_has_its_own_seed_and_is_evaluated_and_exported(peer):
    config = small(loss={"name": "mutual", "peer": peer}, epochs=1)
    framework.train(config, "run", stop_at_step=0)
    assert not np.allclose(saved("run")["loss/peer/conv2d/kernel"], saved("run")["model/conv2d/kernel"])
    final = framework.train(config, "run")["final"]
    assert framework.evaluate(config, "run") | {"step": 4} == final
    if peer:
        command("--workdir=run", "--output=peer.keras", "--classifier=peer", module="tools.export")
        logits = keras.saving.load_model("peer.keras")(DATA["x_test"].astype("float32"))
        losses = tf.nn.sparse_softmax_cross_entropy_with_logits(DATA["y_test"], logits)
        assert np.mean(losses) == pytest.approx(final["peer_loss"], abs=1e-5) != final["loss"]


def test_a_peer_that_would_be_a_twin_is_refused():
    with refused("twin"):
        framework.check(tiny(loss="mutual"))


def test_a_layer_that_the_loss_forgot_to_list_is_refused():
    dense = keras.layers.Dense(1, name="forgotten")
    register("loss", "careless")(lambda: Loss(lambda batch: {"loss": dense(batch.logits)[:, 0, 0]}))
    with refused("the loss careless", "forgotten", "not among its modules"):
        framework.check(tiny(loss="careless"))


@pytest.mark.parametrize("listed", [False, True])
def test_a_network_that_is_not_listed_runs_in_inference_mode(listed):
    @register("loss")
    def judged():
        critic = keras.Sequential([keras.Input([10]), keras.layers.BatchNormalization(), keras.layers.Dropout(0.5)])
        critic.trainable, noise = False, keras.layers.GaussianNoise(1.0)

        def terms(batch):
            ones = tf.ones_like(batch.labels)
            drawn = noise(ones)[0, 0] if listed else 0.0
            return {"loss": label_loss(batch), "critic": tf.reduce_mean(critic(ones), 1), "noise": drawn}

        return Loss(terms, modules={"noise": noise} if listed else {})

    framework.train(tiny(loss="judged"), "run", stop_at_step=3)
    assert logged("run", key="critic") == pytest.approx([1.001**-0.5] * 3)
    assert len(set(logged("run", key="noise"))) == (3 if listed else 1)


@pytest.mark.parametrize(
    ("term", "message"),
    [
        (lambda batch: batch.features["flat"], "not in Loss.student_features"),
        (lambda batch: batch.state["visits"], "not in Loss.statistics or Loss.memory"),
        (lambda batch: 1.0 if batch.epoch > 1 else 0.0, "tf.where"),
        (lambda batch: keras.layers.Dropout(0.5)(batch.epoch), "not among its modules"),
    ],
)
def test_a_beginners_mistake_is_named(term, message):
    module = keras.layers.Identity()
    register("loss", "wrong")(lambda: Loss(lambda b: {"loss": label_loss(b), "term": term(b)}, modules={"a": module}))
    with refused(message):
        framework.train(tiny(loss="wrong"), "run")


@pytest.mark.parametrize(
    ("fields", "proposal", "message"),
    [
        ({"memory": {"a": np.zeros(63)}}, None, "len(dataset.train)"),
        ({"statistics": {"mean": np.zeros(2)}}, ("maen", [0, 0]), "Did you mean 'mean'"),
        ({"statistics": {"mean": np.zeros(2)}}, ("mean", np.zeros(3)), "shape"),
        ({"classifiers": ["peer"]}, None, "among its modules"),
    ],
)
def test_state_that_breaks_the_contract_is_refused_before_training(fields, proposal, message):
    def terms(batch):
        if proposal:
            batch.propose(*proposal)
        return {"loss": label_loss(batch)}

    register("loss", "wrong")(lambda: Loss(terms, **fields))
    with refused(message):
        framework.check(tiny(loss="wrong"))


def test_a_losss_draws_are_sound_and_the_same_under_xla():
    def draw(seed, number):
        draws = MicroBatchDraws(seed, number, 4)
        return draws.uniform(5000), draws.uniform(5000), draws.normal(5000), draws.integers(5000, below=7)

    first, second, normal, whole = (each.numpy().ravel() for each in draw(0, 1))
    assert 0 < first.min() < 1e-3 and first.max() < 1 and first.mean() == pytest.approx(0.5, abs=0.01)
    assert (normal.mean(), normal.std()) == pytest.approx((0, 1), abs=0.03)
    assert np.bincount(whole) / len(whole) == pytest.approx([1 / 7] * 7, abs=0.01)
    for other in (second, draw(1, 1)[0], draw(0, 2)[0]):
        assert abs(np.corrcoef(first, np.ravel(other))[0, 1]) < 0.03
    compiled = tf.function(lambda number: draw(0, number), jit_compile=True)(tf.constant(1, tf.int64))
    np.testing.assert_array_equal(np.ravel(compiled[0]), first)
    np.testing.assert_array_equal(np.ravel(compiled[3]), whole)


def test_a_gradient_hook_sees_the_step_the_rate_and_its_state_and_a_skipped_pass_does_not_run():
    passes = []

    @register("loss")
    def counted():
        def terms(batch):
            noted = tf.numpy_function(lambda: np.float32(passes.append(1) or 1), [], tf.float32)
            return {"loss": label_loss(batch) * tf.ensure_shape(noted, [])}

        return Loss(terms)

    @register("optimizer")
    def watching(weight_names):
        assert weight_names == ["fc/kernel", "fc/bias"]

        def gradient(gradient_at, weights):
            now, first = gradient_at.now, gradient_at(weights)
            gradient_at.propose("seen", tf.stack([now.step, now.learning_rate, gradient_at.state]))
            return [a + b for a, b in zip(first, gradient_at(weights, when=now.step == 1), strict=True)]

        return framework.Optimizer(
            lambda weights: tf.zeros([]),
            lambda weights, gradients, state, now: (
                [w - g for w, g in zip(weights, gradients, strict=True)],
                state + 10,
            ),
            gradient,
            lambda weights: {"seen": tf.zeros([3])},
        )

    framework.train(tiny(loss="counted", optimizer="watching"), "run", stop_at_step=3)
    assert len(passes) == 1 + 3 + 1  # The trial before training, a pass a step, and one more in the second step.
    np.testing.assert_allclose(saved("run")["optimizer_statistics/0"], [2, 0.05, 20], rtol=1e-6)


def nested_model():
    inner = keras.Sequential([keras.Input((None, None, 3)), keras.layers.Conv2D(2, 3, name="conv")], name="backbone")
    inner.add(keras.layers.ReLU(name="stage1"))
    pixels = keras.Input((6, 6, 3))
    x = keras.layers.Conv2D(3, 1, name="conv")(inner(keras.layers.Rescaling(1 / 64, -2)(pixels)))
    return keras.Model(pixels, keras.layers.Dense(10, name="fc")(keras.layers.Flatten()(x)))


def test_a_feature_may_lie_within_a_nested_model():
    network, images = framework.Network(nested_model()), DATA["x_test"].astype("float32")
    names = ["stage1", "stage1:preactivation", "backbone/conv", "backbone", "conv"]
    features = network(list(network.arrays().values()), tf.constant(images), features=names).features
    convolved = network.model.get_layer("backbone").get_layer("conv")(images / 64 - 2).numpy()
    for name, expected in zip(names, (convolved.clip(0), convolved, convolved, convolved.clip(0)), strict=False):
        np.testing.assert_allclose(features[name], expected, atol=1e-6)
    assert [network.feature_shape(name) for name in names] == [(4, 4, 2)] * 4 + [(4, 4, 3)]


@pytest.mark.parametrize(("patterns", "moved"), [(["backbone"], 4), (["conv*"], 2), (["backbone/conv", "fc"], 2)])
def test_layers_are_frozen_by_pattern(patterns, moved):
    register("model", "nested")(nested_model)
    config = tiny(model="nested", freeze=patterns, weight_decay=0.1, epochs=1)
    before = framework.Experiment(config).student.model.get_weights()
    framework.train(config, "run")
    for which in ("final", "last"):
        after = framework.load_network("run", which).get_weights()
        assert sum(not np.array_equal(a, b) for a, b in zip(before, after, strict=True)) == moved


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"freeze": ["fcc"]}, "Did you mean 'fc'"),
        ({"freeze": ["*"]}, "nothing to train"),
        ({"optimizer": {"name": "groups", "rates": ["conv*=2"]}}, "matches nothing"),
        ({"optimizer": {"name": "groups", "rates": ["fc=2", "bias=3"]}}, "earlier patterns"),
        ({"optimizer": {"name": "groups", "decays": ["fc"]}}, "such as fc=10"),
    ],
)
def test_a_pattern_that_does_nothing_is_refused(changes, message):
    with refused(message):
        framework.train(tiny(**changes), "run")
    assert not Path("run").exists()


def test_a_model_and_a_teacher_cannot_each_be_made_from_the_other():
    register("model", "derived")(lambda teacher: None)
    with refused("made from the student"):
        framework.check(tiny(model="derived", teacher="ema"))


@pytest.mark.slow
def test_every_loss_runs_on_a_resnet_with_no_option_set():
    for name in sorted(documented("loss")):
        config = tiny(model={"name": "resnet", "depth": 8}, loss=name, teacher="ema", batch_size=4)
        plan = framework.check(config | ({"views": 2} if name == "mlkd" else {}))  # It is refused by name with one.
        assert plan["config"]["loss"]["name"] == name


def test_a_loss_that_reads_a_teacher_must_ask_for_one():
    framework.register("loss", "mine")(lambda: Loss(lambda batch: {"loss": batch.teacher.logits[:, 0, 0, 0]}))
    with refused("the loss mine", "without asking for a teacher"):
        framework.check(tiny(loss="mine", teacher=BANK))


@pytest.mark.parametrize("change", [lambda x: x[:, 1:], lambda x: x[..., :1], lambda x: x[:, : tf.argmax([0, 1])]])
def test_views_of_another_shape_are_refused_before_training(change):
    framework.register("augmentation", "mine")(lambda: framework.Augmentation(lambda images, _: change(images)))
    framework.register("mix", "mine")(lambda: lambda images, *_: (change(images), tf.ones(images.shape[0])))
    for kind in ("augmentation", "mix"):
        with refused(f"the {kind} mine", "shape"):
            framework.check(tiny(**{kind: "mine"}))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["rkd", "pkt", "similarity", "dist"])
def test_a_micro_batch_must_hold_whole_groups_and_its_size_then_changes_no_relation(name):
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Rescaling(1 / 255), keras.layers.Flatten(), keras.layers.Dense(8, name="pool")]
    model = keras.Sequential([keras.Input(DATA["x_train"].shape[1:]), *layers, keras.layers.Dense(10)])
    model.save("teacher.keras")
    start = {"model": "pretrained", "init_from": "teacher.keras", "new_head": True}
    teacher = {"name": "online", "sources": ["teacher.keras"], "scan": False}
    # At its own weight of 30,000, pkt diverges here, and its rounding alone is above the tolerance.
    loss = {"name": name} | {"similarity": {"feature": "pool"}, "pkt": {"pkt_weight": 300}}.get(name, {})
    config = tiny(**start, loss=loss, teacher=teacher, micro_batch_size=8, augmentation="crop_flip")
    with refused(f"the loss {name}", "groups of 16", "--config.micro_batch_size=16"):
        framework.check(config)
    for size in (8, 16):
        changes = {"loss": loss | {"group_size": 8}, "micro_batch_size": size}
        framework.train(config | changes, f"run{size}", stop_at_step=3)
    assert logged("run8") == pytest.approx(logged("run16"), rel=1e-5)


@pytest.mark.parametrize("changes", [{}, {"optimizer": "sam", "ema_decay": 0.5}])
def test_weight_constraints_hold(changes):
    def constrained(dataset):
        dense = keras.layers.Dense(10, kernel_constraint="unit_norm", bias_constraint="non_neg")
        return keras.Sequential([keras.Input(dataset.image_shape), keras.layers.Flatten(), dense])

    framework.register("model")(constrained)
    framework.train(tiny(model="constrained", epochs=1, **changes), "run")
    kernel, bias = framework.load_network("run").get_weights()
    assert np.linalg.norm(kernel, axis=0) == pytest.approx(1, abs=1e-5) and bias.min() >= 0 < bias.max()
