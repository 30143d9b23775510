"""Each loss against a NumPy version written from its paper, one example at a time."""

from types import SimpleNamespace

import numpy as np
import pytest
import tensorflow as tf

from framework import LossInputs, TeacherOutputs
from framework.config import registry

EXAMPLES, CLASSES, TEACHERS = 6, 7, 4


def softmax(logits):
    odds = np.exp(logits - logits.max())
    return odds / odds.sum()


def kl(p, q):
    return np.sum(p * np.log(p / q))


def ce(label, logits):
    return -np.sum(label * np.log(softmax(logits)))


def case(views=2, mixed=False, seed=0):
    generator = np.random.default_rng(seed)
    best = 3 * generator.normal(size=(EXAMPLES, 1, CLASSES, 1))
    teachers = best + generator.normal(size=(EXAMPLES, 1, CLASSES, TEACHERS)) * [0, 0.3, 9, 0.5]
    classes = generator.integers(CLASSES, size=EXAMPLES)
    share = generator.uniform(size=(EXAMPLES, 1)) if mixed else 1
    return SimpleNamespace(
        logits=best[..., 0] + 2 * generator.normal(size=(EXAMPLES, views, CLASSES)),
        labels=share * np.eye(CLASSES)[classes] + (1 - share) * np.eye(CLASSES)[classes - 1],
        teachers=teachers.repeat(views, 1),
        own=generator.normal(size=(EXAMPLES, views, 4, 4, 3)),
        theirs=[generator.normal(size=(EXAMPLES, views, 4, 4, 5 + k)) for k in range(TEACHERS)],
        mixed=mixed,
    )


def compute(name, data, epoch=30.0, classes=CLASSES, **options):
    """The terms, the gradient of their sum by the logits and features, and the loss."""
    plugin = registry.find("loss", name)
    provided = {
        "dataset": SimpleNamespace(classes=classes),
        "plan": SimpleNamespace(mixed=data.mixed, seed=0, epochs=240),
        "student": SimpleNamespace(feature_shape=lambda _: data.own.shape[2:]),
        "teacher": SimpleNamespace(count=TEACHERS, feature_shapes=lambda _: [maps.shape[2:] for maps in data.theirs]),
    }
    loss = plugin.build(provided, options)
    logits, labels, teachers, own, theirs, weights = tf.nest.map_structure(
        lambda array: tf.constant(array, tf.float32),
        (data.logits, data.labels, data.teachers, data.own, data.theirs, dict(loss.weights)),
    )
    with tf.GradientTape() as tape:
        tape.watch([logits, own])
        teacher = TeacherOutputs(teachers, dict.fromkeys(loss.teacher_features, theirs))
        features = dict.fromkeys(loss.student_features, own)
        terms = loss.terms(LossInputs(logits, labels, features, teacher, weights, tf.constant(epoch)))
    gradients = tape.gradient(terms["loss"], [logits, own], unconnected_gradients="zero")
    return {key: np.asarray(term) for key, term in terms.items()}, [g.numpy() for g in gradients], loss


def check(terms, per_view, views=2):
    expected = [np.mean([per_view(i, n) for n in range(views)]) for i in range(EXAMPLES)]
    np.testing.assert_allclose(terms["loss"], expected, rtol=2e-5, atol=2e-5)


def test_cross_entropy_with_smoothing():
    data = case(mixed=True)
    terms, *_ = compute("cross_entropy", data, label_smoothing=0.2)
    check(terms, lambda i, n: ce(0.8 * data.labels[i] + 0.2 / CLASSES, data.logits[i, n]))


@pytest.mark.parametrize("mask", [True, False])
@pytest.mark.parametrize("views", [1, 2, 3])
@pytest.mark.parametrize(("classes", "heat"), [(CLASSES, 4), (1000, 10)])
def test_multi_view_kd(views, mask, classes, heat):
    def distance(a, b):
        return heat * kl(softmax(a / heat), softmax(b / heat))

    data = case(views)
    bank = data.teachers[:, 0]
    bar = sum(distance(bank[i, :, 0], data.logits[i].mean(0)) for i in range(EXAMPLES))
    gaps = [sum(distance(bank[i, :, 0], bank[i, :, k]) for i in range(EXAMPLES)) for k in range(TEACHERS)]
    kept = [k for k in range(TEACHERS) if gaps[k] < bar or not mask]
    target = bank[:, :, kept].mean(-1)
    terms, (gradient, _), _ = compute("multi_view_kd", data, classes=classes, mask=mask, ce_weight=0.5, kd_weight=2)
    check(
        terms,
        lambda i, n: 0.5 * ce(data.labels[i], data.logits[i, n]) + 2 * distance(target[i], data.logits[i, n]),
        views,
    )
    assert terms["teachers_kept"] == len(kept) == (3 if mask else 4)
    logits = data.logits[0, -1]
    expected = 0.5 * (softmax(logits) - data.labels[0]) + 2 * (softmax(logits / heat) - softmax(target[0] / heat))
    np.testing.assert_allclose(gradient[0, -1], expected / views, atol=1e-5)


def test_the_best_teacher_stays_when_the_student_equals_it():
    data = case()
    data.logits = data.teachers[..., 0]
    terms, *_ = compute("multi_view_kd", data)
    assert terms["teachers_kept"] == 1 and not terms["kd"].any()


def test_teachers_that_see_the_views_give_each_its_own_target():
    data = case()
    data.teachers = data.teachers + np.random.default_rng(1).normal(size=data.teachers.shape)
    terms, *_ = compute("multi_view_kd", data, mask=False, ce_weight=0, temperature=1)
    check(terms, lambda i, n: kl(softmax(data.teachers[i, n].mean(-1)), softmax(data.logits[i, n])))


@pytest.mark.parametrize("standardise", [False, True])
def test_kd(standardise):
    def soft(logits):
        return softmax(((logits - logits.mean()) / logits.std(ddof=1) if standardise else logits) / 3)

    data = case()
    terms, *_ = compute("kd", data, temperature=3, standardise=standardise)
    z, t = data.logits, data.teachers.mean(-1)
    check(terms, lambda i, n: 0.1 * ce(data.labels[i], z[i, n]) + 0.9 * 9 * kl(soft(t[i, n]), soft(z[i, n])))


@pytest.mark.parametrize(("epoch", "ramp", "mixed"), [(0.0, 0.05, False), (4.9, 0.25, True), (50.0, 1, False)])
def test_dkd(epoch, ramp, mixed):
    def decoupled(i, n, target):
        p, q = softmax(data.teachers[i, n].mean(-1) / 4), softmax(data.logits[i, n] / 4)
        binary = kl(np.array([p[target], 1 - p[target]]), np.array([q[target], 1 - q[target]]))
        others = kl(np.delete(p, target) / (1 - p[target]), np.delete(q, target) / (1 - q[target]))
        return 16 * (1.5 * binary + 2 * others)

    def expected(i, n):
        distilled = sum(share * decoupled(i, n, target) for target, share in enumerate(data.labels[i]))
        return ce(data.labels[i], data.logits[i, n]) + ramp * distilled

    data = case(mixed=mixed)
    check(compute("dkd", data, epoch, alpha=1.5, beta=2)[0], expected)


@pytest.mark.parametrize("enlarged", [1, 2])
def test_attention_transfer(enlarged):
    def attention(maps):
        energy = np.square(maps).mean(-1).ravel()
        return energy / np.linalg.norm(energy)

    def expected(i, n):
        gap = np.mean([np.square(attention(data.own[i, n]) - attention(maps[i, n])) for maps in theirs])
        return ce(data.labels[i], data.logits[i, n]) + 1000 * 2 * gap

    data = case()
    theirs, data.theirs = data.theirs, [maps.repeat(enlarged, 2).repeat(enlarged, 3) for maps in data.theirs]
    check(compute("attention_transfer", data, features=("a", "b"))[0], expected)


def test_fitnet():
    def expected(i, n):
        adapted = [data.own[i, n] @ loss.weights[f"kernel{k}"] + loss.weights[f"bias{k}"] for k in range(TEACHERS)]
        hint = np.mean([np.square(own - maps[i, n]).mean() for own, maps in zip(adapted, data.theirs, strict=True)])
        return ce(data.labels[i], data.logits[i, n]) + 100 * hint

    data = case()
    terms, _, loss = compute("fitnet", data, adapter="linear")
    check(terms, expected)


@pytest.mark.parametrize("scale", [1e4, 0])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("multi_view_kd", {"temperature": 0.05}),
        ("kd", {"temperature": 0.05}),
        ("kd", {"temperature": 0.05, "standardise": True}),
        ("dkd", {"temperature": 0.05}),
        ("attention_transfer", {}),
        ("fitnet", {}),
    ],
)
def test_extreme_inputs_stay_finite(name, options, scale):
    data = case(mixed=True)
    data.logits, data.teachers, data.own = scale * np.sign(data.logits), -1e4 * np.sign(data.teachers), scale * data.own
    terms, gradients, _ = compute(name, data, **options)
    assert all(np.isfinite(values).all() for values in [*terms.values(), *gradients])
