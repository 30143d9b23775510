"""The evaluators that probe the loss and that count by class."""

import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import tensorflow as tf

import framework
from framework import Evaluator, register
from tests.known_teachers import COLOURS, expected_logits, folders, nearest_colour, stored
from tests.support import DATA, command, logged, refused, small, tiny


def exact(model, rows=slice(None)):
    """The small network again in float64, with its gradient and whole Hessian."""
    kernel, gamma, beta, mean, variance, dense, bias = (each.astype(np.float64) for each in model.get_weights())
    trained = [kernel, gamma, beta, dense, bias]
    images = np.pad(DATA["x_train"][rows] / 64 - 2, [(0, 0), (1, 1), (1, 1), (0, 0)])
    patches = np.lib.stride_tricks.sliding_window_view(images, (3, 3), (1, 2)).transpose(0, 1, 2, 4, 5, 3)

    @tf.function
    def derivatives(flat):
        kernel, gamma, beta, dense, bias = tf.split(flat, [each.size for each in trained])
        maps = tf.constant(patches.reshape(-1, 27)) @ tf.reshape(kernel, [27, -1])
        maps = tf.tanh((maps - mean) / np.sqrt(variance + 1e-3) * gamma + beta)
        logits = tf.reshape(maps, [len(images), -1]) @ tf.reshape(dense, [-1, 10]) + bias
        loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(DATA["y_train"][rows].astype(int), logits))
        return loss, tf.gradients(loss, flat)[0]

    flat = np.concatenate([each.ravel() for each in trained])
    slopes = [[derivatives(flat + sign * step)[1] for step in 1e-5 * np.eye(len(flat))] for sign in (1, -1)]
    return flat, *(each.numpy() for each in derivatives(flat)), np.subtract(*slopes) / 2e-5


SMALL = {"model": {"name": "small_net", "width": 2}, "weight_decay": 0.1}


@pytest.mark.slow
def test_sharpness_matches_the_exact_hessian_and_runs_once():
    config = small(**SMALL, evaluators=["sharpness"], optimizer="swa")
    final = framework.train(config, "run")["final"]
    hessian = exact(framework.load_network("run"))[3]
    assert final["top_eigenvalue"] == pytest.approx(np.linalg.eigvalsh(hessian)[-1], rel=1e-3)
    assert final["hessian_trace"] == pytest.approx(np.trace(hessian), rel=0.02)
    assert final["hessian_trace_error"] <= 0.005 * final["hessian_trace"]
    assert Path("run/metrics.jsonl").read_text().count("top_eigenvalue") == 1
    assert framework.evaluate(config, "run")["hessian_trace"] == pytest.approx(final["hessian_trace"], rel=1e-3)


def test_the_random_estimate_holds_its_stated_error():
    """A spectrum like a trained network's: a few large eigenvalues, and a long tail."""
    rotation = np.linalg.qr(np.random.default_rng(0).normal(size=(600, 600)))[0]
    spectrum = np.r_[-150, 100 / np.arange(1, 600)]
    hessian = (rotation * spectrum) @ rotation.T
    evaluator = framework.Experiment(tiny(evaluators=["sharpness"])).evaluation.evaluators["sharpness"]
    found = evaluator.probe(SimpleNamespace(weights=np.zeros(600), hessian_times=lambda _, vector: hessian @ vector))
    assert found["top_eigenvalue"] == pytest.approx(100, rel=1e-4)
    assert 0 < abs(found["hessian_trace"] - spectrum.sum()) < 3 * found["hessian_trace_error"] < 0.02 * spectrum.sum()


@pytest.mark.slow
def test_a_probe_gives_the_loss_and_its_derivatives_on_any_rows():
    rows, seen = np.arange(3, 44), {}

    def probe(probe):
        seen.update(weights=probe.weights, gradient=probe.gradient(rows))
        seen.update(product=probe.hessian_times(rows, np.ones_like(probe.weights)))
        return {"here": probe.loss(rows), "at_zero": probe.loss(rows, 0 * probe.weights)}

    register("evaluator", "mine")(lambda: Evaluator(probe=probe))
    final = framework.train(small(**SMALL, evaluators=["mine"], epochs=1), "run")["final"]
    weights, loss, gradient, hessian = exact(framework.load_network("run"), rows)
    assert [final["here"], final["at_zero"]] == pytest.approx([loss, np.log(10)], rel=1e-5)
    for name, expected in {"weights": weights, "gradient": gradient, "product": hessian.sum(1)}.items():
        np.testing.assert_allclose(seen[name], expected, atol=1e-4 * np.abs(expected).max())
    with refused("unlabelled"):
        framework.check(small(**SMALL, evaluators=["mine"], labels_per_class=1))


@pytest.mark.slow
@pytest.mark.parametrize(
    "model",
    [
        {"name": "resnet", "depth": 8, "width": 0.25, "style": "pytorch"},
        {"name": "vgg", "depth": 8},
        {"name": "mobilenet_v2"},
        {"name": "airbench", "widths": [4]},
        {"name": "vit", "depth": 1, "width": 6},
    ],
    ids=lambda model: model["name"],
)
def test_every_kind_of_layer_has_a_symmetric_hessian_that_follows_its_gradient(model):
    experiment, rows = framework.Experiment(tiny(model=model, dataset=folders(range(2), size=16))), np.arange(4)
    probe = experiment.evaluation.landscape.at(experiment.student.arrays())
    u, v = np.random.default_rng(0).normal(size=(2, len(probe.weights)))
    assert u @ probe.hessian_times(rows, v) == pytest.approx(v @ probe.hessian_times(rows, u), rel=1e-2)
    # The classifier comes last, and has no kink after it.
    v[:-8] = 0
    change = np.subtract(*(probe.gradient(rows, probe.weights + step * v) for step in (1e-2, -1e-2))) / 2e-2
    assert np.linalg.norm(probe.hessian_times(rows, v) - change) < 0.01 * np.linalg.norm(change)


@pytest.mark.slow
def test_per_class_counts_and_the_report_draws_the_matrix():
    names = ("<b>a", "b", "c")
    model = {"name": "keras", "path": stored(nearest_colour([0, 1, 1]))}
    schedule = {"name": "constant", "learning_rate": 0}
    config = tiny(dataset=folders(range(3), names), model=model, schedule=schedule, evaluators=["per_class"])
    framework.train(config | {"eval_batch_size": 4}, "run")
    final = json.loads(Path("run/summary.json").read_text())["final"]
    guess = expected_logits(COLOURS[None, None, 2:3], [0, 1]).argmax()
    assert final["confusion"] == [[0, 0, 2], [1, 1, 2], [2, guess, 2]]
    assert [final[f"recall_{name}"] for name in names] == [1, 1, 0] and logged("run", "eval", "accuracy") == [4 / 6] * 2
    assert "confusion" not in Path("run/metrics.jsonl").read_text()
    assert "recall_c" in command("run", "--show=recall_c", module="tools.report").stdout
    page = Path("run/report.html").read_text()
    assert (
        "&lt;b&gt;a taken for &lt;b&gt;a: 2 of 2" in page and "<b>a" not in page and page.count("</title></rect>") == 3
    )
