"""Each method against what its authors' code computed in float64, on the arrays that authors.npz also holds.

The sources, all on GitHub:
    megvii-research/mdistiller          kd, dkd, rkd, pkt, similarity, attention_transfer, fitnet, review_kd, crd, dot
    hunto/image_classification_sota     dist
    YingZhangDUT/Deep-Mutual-Learning   mutual
    SamsungLabs/ASAM                    asam
    juntang-zhuang/GSAM                 gsam
    Leminhbinh0209/LookSAM              look_sam; it is not by the authors, whose code was not found. Its buffer
                                        for the plain gradient was made beforehand, as its first step misses it.
    Jin-Ying/Multi-Level-Logit-Distillation, and sunshangquan/logit-standardization-KD with `standardise`: mlkd, dkd
    facebookresearch/schedule_free      schedule_free
    timgaripov/swa                      swa, the optimizer and the schedule
    facebookresearch/deit               vit, deit
    CuriousAI/mean-teacher              ema
    gpleiss/temperature_scaling         calibration
`groups` is checked against PyTorch's parameter groups.
"""

import dataclasses
from types import SimpleNamespace

import keras
import numpy as np
import pytest
import tensorflow as tf

import framework
from framework import LossInputs, TeacherOutputs
from framework.config import registry
from framework.nets.modules import Modules
from tests.support import BANK, DATA, REFERENCE, group, saved, tiny

AUTHORS = dict(np.load(REFERENCE / "authors.npz"))
LABELS, INDICES = AUTHORS["all_labels"], AUTHORS["indices"].astype(np.int32)


def under(prefix):
    return {key.removeprefix(prefix): value for key, value in AUTHORS.items() if key.startswith(prefix)}


def theirs(name):
    return AUTHORS["teacher/" + name.removesuffix(":preactivation")]


def assert_close(ours, expected):
    """To 1e-4 of the largest value. A gradient that batch norm cancels is zero but for rounding."""
    np.testing.assert_allclose(ours, expected, rtol=0, atol=1e-4 * max(np.abs(expected).max(), 0.1))


def build(name, options, **provided):
    plugin = registry.find("loss", name)
    provided = {
        "dataset": SimpleNamespace(classes=5, train=SimpleNamespace(labels=LABELS), image_shape=(1, 1, 5)),
        "rows": SimpleNamespace(train=np.arange(len(LABELS))),
        "plan": SimpleNamespace(epochs=240, seed=0, mixed=False, batch_size=len(INDICES), views=1),
        "student": SimpleNamespace(feature_shape=lambda name: AUTHORS[f"student/{name}"].shape[1:]),
        "teacher": SimpleNamespace(count=1, feature_shapes=lambda name: [theirs(name).shape[1:]]),
    } | provided
    return plugin.build(provided, options)


def inputs(loss, **fields):
    features = {name: [tf.constant(theirs(name)[:, None])] for name in loss.teacher_features}
    return LossInputs(
        logits=tf.constant(AUTHORS["logits"][:, None]),
        labels=tf.one_hot(LABELS[INDICES], 5),
        features={name: tf.constant(AUTHORS[f"student/{name}"][:, None]) for name in loss.student_features},
        teacher=TeacherOutputs(tf.constant(AUTHORS["teacher_logits"][:, None, :, None]), features),
        weights={},
        epoch=tf.constant(3.5),
        indices=tf.constant(INDICES),
        **fields,
    )


CRD = ("crd", {"size": 8, "negatives": 7})
LOSSES = {
    **{name: (name, {}) for name in ("kd", "dkd", "rkd", "pkt", "similarity", "dist", "review_kd")},
    "attention_transfer": ("attention_transfer", {}),
    **{f"fitnet{n}": ("fitnet", {"feature": f"stage{n}", "adapter": "mdistiller"}) for n in (1, 2, 3)},
    "dkd_standardised": ("dkd", {"standardise": True}),
    "crd_first": CRD,
    "crd_later": CRD,
}


@pytest.mark.parametrize("case", LOSSES)
def test_a_losss_value_gradients_and_proposals(case):
    loss, tables, proposed = build(*LOSSES[case]), under(f"{case}/state/"), {}
    batch = inputs(
        loss,
        draws=SimpleNamespace(integers=lambda *_, below: tf.constant(AUTHORS["places"])),
        state={name: tf.constant(table if name == "z" else table[INDICES]) for name, table in tables.items()},
        propose=proposed.__setitem__,
        recall=lambda name, rows: tf.gather(tables[name], rows),
    )
    loss.terms(batch)  # Builds the modules.
    modules = Modules(loss.modules)
    weights = {name: tf.constant(AUTHORS[f"{case}/weight/{name}"]) for name in modules.weight_names}
    watched = {"logits": batch.logits, **batch.features, **weights}
    with tf.GradientTape() as tape:
        tape.watch(watched)
        arrays = [*weights.values(), *modules.statistics().values()]
        value = tf.reduce_mean(modules.run(lambda: loss.terms(batch), arrays, tf.zeros([0, 2]))[0]["loss"])
    assert_close(value, AUTHORS[f"{case}/loss"])
    gradients, expected = tape.gradient(value, watched), under(f"{case}/gradient/")
    assert gradients.keys() == expected.keys() and proposed.keys() == tables.keys()
    for name, gradient in gradients.items():
        assert_close(np.reshape(gradient, expected[name].shape), expected[name])
    for name, rows in proposed.items():
        assert_close(rows, AUTHORS[f"{case}/proposed/{name}"])


def test_mutual():
    """The peer passes its pixels on as logits."""
    peer = keras.Sequential([keras.Input((1, 1, 5)), keras.layers.Flatten(), keras.layers.Dense(5)])
    peer.set_weights([np.eye(5), np.zeros(5)])
    loss = build("mutual", {"peer": peer}, student=SimpleNamespace(model=SimpleNamespace(get_weights=lambda: [0])))
    batch = inputs(loss, views=tf.constant(AUTHORS["teacher_logits"].reshape(-1, 1, 1, 1, 5)))
    with tf.GradientTape() as tape:
        tape.watch([batch.logits, batch.views])
        value = tf.reduce_mean(loss.terms(batch)["loss"])
    assert_close(value, AUTHORS["mutual/loss"])
    for name, gradient in tape.gradient(value, {"logits": batch.logits, "peer": batch.views}).items():
        # The authors add 1e-8 to each probability, which moves their gradient by up to 4e-5 here.
        np.testing.assert_allclose(np.reshape(gradient, (-1, 5)), AUTHORS[f"mutual/gradient/{name}"], rtol=0, atol=1e-4)


def stored_model(sharpness=1):
    layers = [
        *(keras.Input((6, 6, 3)), keras.layers.Rescaling(1 / 255), keras.layers.Flatten()),
        *(
            keras.layers.Dense(3, use_bias=False, name="first"),
            keras.layers.BatchNormalization(epsilon=1e-5, name="bn"),
        ),
        *(keras.layers.Activation("tanh"), keras.layers.Dense(10, name="fc")),
    ]
    model = keras.Sequential(layers)
    for variable, (name, value) in zip(model.trainable_weights, under("start/").items(), strict=True):
        variable.assign(value * (sharpness if name == "fc/kernel" else 1))
    model.save("model.keras")
    return {"name": "keras", "path": "model.keras"}


SGD = {"name": "nesterov", "momentum": 0}
RUNS = {
    "asam": {"optimizer": {"name": "asam", "base": SGD}},
    "gsam": {"optimizer": {"name": "gsam", "rho": 0.3, "rho_min": 0.1, "base": SGD}},
    "look_sam": {"optimizer": {"name": "look_sam", "rho": 0.3, "k": 3, "base": SGD}},
    "groups": {
        "optimizer": {"name": "groups", "rates": ["bias=0.5", "fc=3"], "decays": ["bn=0", "fc/b*=2"], "base": SGD}
    },
    "ema": {
        "optimizer": SGD,
        "teacher": {"name": "ema", "decay": 0.8},
        "loss": {"name": "kd", "ce_weight": 1, "kd_weight": 0},
    },
}


@pytest.mark.slow
@pytest.mark.parametrize("case", RUNS)
def test_the_weights_after_eight_steps(case):
    schedule = {"name": "cosine", "learning_rate": 0.3}
    framework.train(
        tiny(model=stored_model(), shuffle=False, weight_decay=0.01, schedule=schedule, **RUNS[case]), "run"
    )
    expected = AUTHORS[f"{case}/weights"]
    assert_close(group(saved("run"), "teacher" if case == "ema" else "model")[: len(expected)], expected)


def test_calibration():
    model = stored_model(sharpness=4)
    result = framework.evaluate(
        tiny(model=model, init_from=model["path"], evaluators=["calibration"], eval_batch_size=8)
    )
    assert result["ece"] == pytest.approx(AUTHORS["ece"], abs=1e-5)


@pytest.mark.parametrize("case", ["mlkd", "mlkd_standardised"])
def test_mlkd(case):
    plan = SimpleNamespace(batch_size=len(INDICES), views=2)
    loss = build("mlkd", {"standardise": case != "mlkd"}, plan=plan)
    own, other = (tf.stack([AUTHORS[name], AUTHORS[f"strong/{name}"]], 1) for name in ("logits", "teacher_logits"))
    batch = dataclasses.replace(inputs(loss), logits=own, teacher=TeacherOutputs(other[..., None]))
    with tf.GradientTape() as tape:
        tape.watch(own)
        value = tf.reduce_mean(loss.terms(batch)["loss"])
    assert_close(value, AUTHORS[f"{case}/loss"])
    assert_close(tape.gradient(value, own), AUTHORS[f"{case}/gradient"])


def hint(teacher):
    """The labels alone reach the classifier, and the teacher alone reaches the projection."""

    def terms(batch):
        projected = batch.features["bn"] @ batch.weights["projection"]
        ce, error = (
            framework.label_loss(batch),
            tf.reduce_mean((projected - framework.ensemble_logits(batch)) ** 2, [1, 2]),
        )
        return {"loss": ce + 0.5 * error, "ce": ce}

    return framework.Loss(terms, student_features=["bn"], weights={"projection": np.full((3, 10), 0.5)})


DOT = {"optimizer": "dot", "loss": "kd", "teacher": BANK, "schedule": {"name": "cosine", "learning_rate": 0.1}}
WARMED = {"name": "constant", "warmup_epochs": 1}
EVALUATED_RUNS = {
    "dot": DOT,
    "dot_hint": DOT | {"loss": "hint"},
    "dot_clipped": DOT | {"clip_norm": 0.2},
    "sam_dot": DOT | {"optimizer": {"name": "sam", "rho": 0.3, "base": "dot"}},
    "schedule_free": {"optimizer": "schedule_free", "schedule": WARMED | {"learning_rate": 0.3}},
    "schedule_free_adamw": {
        "optimizer": {"name": "schedule_free", "base": {"name": "adamw", "beta1": 0}},
        "schedule": WARMED | {"learning_rate": 0.03},
    },
    "swa": {
        "optimizer": {"name": "swa", "base": "sgd"},
        "schedule": {"name": "swa", "learning_rate": 0.3},
        "epochs": 8,
    },
}


@pytest.mark.slow
@pytest.mark.parametrize("case", EVALUATED_RUNS)
def test_the_exported_weights(case):
    framework.register("loss")(hint)
    framework.train(tiny(model=stored_model(), shuffle=False, weight_decay=0.01, **EVALUATED_RUNS[case]), "run")
    weights = [*framework.load_network("run").trainable_weights, saved("run").get("loss/projection", [])]
    assert_close(np.concatenate([np.ravel(each) for each in weights]), AUTHORS[f"{case}/weights"])


@pytest.mark.slow
def test_deits_model_and_loss_after_eight_steps():
    vit = {"name": "vit", "patch": 2, "width": 8, "depth": 2, "heads": 2, "distillation_token": True}
    start = framework.Experiment(tiny(model=vit)).student
    start.assign(under("deit/start/"))
    start.model.save("start.keras")
    methods = {"loss": {"name": "deit", "label_smoothing": 0.1}, "teacher": BANK, "optimizer": "sgd"}
    recipe = {"shuffle": False, "weight_decay": 0.01, "schedule": {"name": "cosine", "learning_rate": 0.1}}
    framework.train(tiny(model=vit, init_from="start.keras", **methods, **recipe), "run")
    for name, expected in under("deit/end/").items():
        assert_close(saved("run")[f"model/{name}"], expected)
    stock = keras.saving.load_model("run/model.keras", safe_mode=True)
    assert_close(stock(DATA["x_test"].astype(np.float32)), AUTHORS["deit/test_logits"])


@pytest.mark.parametrize(("name", "term"), [("dist", "inter"), ("multi_view_kd", "kd"), ("mutual", "kd")])
def test_standardise_equals_standardising_the_logits_beforehand(name, term):
    """These losses have no authors' code with it."""
    peer = keras.Sequential([keras.Input((1, 1, 5)), keras.layers.Flatten(), keras.layers.Dense(5)])
    peer.set_weights([np.eye(5), np.zeros(5)])

    def value(standardise, change):
        options = {"standardise": standardise} | ({"peer": peer} if name == "mutual" else {})
        loss = build(name, options, student=SimpleNamespace(model=SimpleNamespace(get_weights=lambda: [0])))
        own, other = (change(AUTHORS[key])[:, None] for key in ("logits", "teacher_logits"))
        batch = inputs(loss, views=tf.constant(other[:, :, None, None]))
        return loss.terms(dataclasses.replace(batch, logits=own, teacher=TeacherOutputs(other[..., None])))[term]

    expected = value(False, lambda z: (z - z.mean(1, keepdims=True)) / z.std(1, ddof=1, keepdims=True))
    assert_close(value(True, lambda z: z), expected)
    assert not np.allclose(value(False, lambda z: z), expected, atol=1e-3)
