"""Optimizers and schedules. The reference trajectories cover Nesterov, the linear ramp and plain SAM."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import framework
from framework import Update
from tests.support import tiny

START = [np.array([[1.0, -2.0], [0.5, 3.0]], np.float32), np.array([0.3], np.float32)]


def slope(weights):
    return [weight**3 - 1 for weight in weights]


def descend(section, steps, decay=0.1):
    optimizer, weights = framework.Experiment(tiny(optimizer=section)).optimizer, [tf.constant(w) for w in START]
    state = optimizer.init(weights)
    for step in range(steps):
        update = Update(tf.constant(float(step)), tf.constant(0.01), [decay] * 2)
        weights, state = optimizer.update(weights, optimizer.gradient(slope, weights), state, update)
    return np.concatenate([np.ravel(weight) for weight in weights])


def test_adamw_matches_keras():
    variables, optimizer = [keras.Variable(w) for w in START], keras.optimizers.AdamW(0.01, 0.1, epsilon=1e-8)
    for _ in range(20):
        optimizer.apply(slope(variables), variables)
    np.testing.assert_allclose(descend("adamw", 20), np.concatenate([np.ravel(v) for v in variables]), atol=1e-5)


def test_sutskevers_schedule():
    def momentum(t):
        return min(1 - 2 ** (-1 - np.log2(t // 3 + 1)), 0.85)

    w, v = np.concatenate([weight.ravel() for weight in START]).astype(float), 0
    for t in range(15):
        g = w**3 - 1 + 0.1 * w
        v = momentum(t) * v - 0.01 * g
        w = w + momentum(t + 1) * v - 0.01 * g
    section = {"name": "scheduled_momentum", "ramp": "sutskever", "period": 3, "end": 0.85}
    np.testing.assert_allclose(descend(section, 15), w, atol=1e-5)


def test_adaptive_sam():
    w = np.concatenate([weight.ravel() for weight in START]).astype(float)
    g = w**3 - 1
    nearby = w + 0.5 * w**2 * g / np.linalg.norm(np.abs(w) * g)
    section = {"name": "asam", "rho": 0.5, "eta": 0, "scale_biases": True, "base": {"name": "nesterov", "momentum": 0}}
    np.testing.assert_allclose(descend(section, 1), w - 0.01 * (nearby**3 - 1 + 0.1 * w), atol=1e-5)


def schedule(epochs, **section):
    return framework.Experiment(tiny(epochs=epochs, schedule=section | {"learning_rate": 1})).schedule


def test_step_points_are_fractions_or_epochs(notes):
    rate = schedule(90, name="step", decay_points=(0.7, 80))
    assert [rate(step) for step in (0, 63 * 4 - 1, 63 * 4, 80 * 4 - 1, 80 * 4)] == pytest.approx([1, 1, 0.1, 0.1, 0.01])
    assert not notes()
    assert [schedule(1, name="step")(step) for step in range(4)] == pytest.approx([1, 1, 0.1, 0.01])
    assert all(schedule(epochs, name="step")(0) == 1 for epochs in range(1, 12))


def test_cosine_starts_after_the_warm_up():
    rate = schedule(11, name="cosine", warmup_epochs=1)
    assert [rate(step) for step in (0, 1, 3, 4, 24, 44)] == pytest.approx([0.25, 0.5, 1, 1, 0.5, 0])
    assert [schedule(2, name="constant", warmup_epochs=0.5)(step) for step in range(3)] == [0.5, 1, 1]


@pytest.mark.parametrize("epochs", [1, 2, 3, 4, 90])
def test_the_step_schedule_starts_any_run_at_its_rate(epochs):
    experiment = framework.Experiment(tiny(epochs=epochs, schedule={"name": "step", "learning_rate": 0.5}))
    assert experiment.schedule(0) == 0.5 > experiment.schedule(experiment.plan.total_steps - 1)
