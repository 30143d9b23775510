"""A linear classifier on the features of a teacher that has none of its own."""

from collections.abc import Callable
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

from framework import (
    HEADLESS,
    Dataset,
    TeacherNetwork,
    as_evaluated,
    cached,
    digest,
    log,
    process_images,
    progress,
)

FEATURE, HEAD = "pool", "probe"
MAX_EXAMPLES, IMAGES_AT_ONCE = 20_000, 16
MAX_ITERATIONS, REMEMBERED_STEPS = 500, 20


def with_empty_head(model: keras.Model, dataset: Dataset) -> keras.Model:
    logits = keras.layers.Dense(dataset.classes, kernel_initializer="zeros", name=HEAD)(model.outputs[0])
    whole = keras.Model(model.inputs[0], logits, name=model.name.removesuffix(HEADLESS))
    whole.origin, whole.class_names = model.origin, dataset.class_names
    return whole


def fit_head(teacher: TeacherNetwork, dataset: Dataset, rows: np.ndarray) -> str:
    """Fits the empty head to these labelled rows, once for all runs, and returns a fingerprint of what it has seen."""
    split = dataset.train
    rows = np.sort(np.random.RandomState(0).permutation(rows)[:MAX_EXAMPLES])
    key = digest(teacher.fingerprint, split.checksums[rows], split.labels[rows], dataset.image_shape, dataset.reading)

    def fit(folder: Path) -> None:
        log.info("%s has no classifier, so a linear one is fitted to %d labelled images.", teacher.title, len(rows))
        np.save(
            folder / "head.npy",
            logistic_regression(_features(teacher, dataset, rows), split.labels[rows], dataset.classes),
        )

    head = np.load(cached("probes", digest(key, Path(__file__).read_bytes())[:16], fit) / "head.npy")
    teacher.network.model.get_layer(HEAD).set_weights([head[:-1], head[-1]])
    return key


def _features(teacher: TeacherNetwork, dataset: Dataset, rows: np.ndarray) -> np.ndarray:
    arrays, found = [tf.constant(array) for array in teacher.network.arrays().values()], []

    @tf.function(autograph=False)
    def pooled(weights: list[tf.Tensor], images: tf.Tensor) -> tf.Tensor:
        return teacher(weights, tf.cast(as_evaluated(dataset, images), tf.float32), features=[FEATURE]).features[
            FEATURE
        ]

    with progress("fitting the probe", len(rows), "images") as advance:
        for start in range(0, len(rows), IMAGES_AT_ONCE):
            batch = np.resize(rows[start : start + IMAGES_AT_ONCE], IMAGES_AT_ONCE)
            found.append(process_images(dataset.train, batch, lambda images: pooled(arrays, tf.constant(images))))
            advance(min(IMAGES_AT_ONCE, len(rows) - start))
    return np.concatenate(found)[: len(rows)]


def logistic_regression(features: np.ndarray, labels: np.ndarray, classes: int) -> np.ndarray:
    """The kernel, with the bias as its last row.

    It minimises the summed cross-entropy plus half the squared weights, on features that are centred and scaled by one
    factor to a mean variance of 1. So the teacher's own scale plays no part, and few labels give a finite optimum.
    """
    centre = features.mean(0, dtype=np.float64)
    scale = np.sqrt(np.mean((features - centre) ** 2)) or 1.0
    inputs, examples = np.c_[(features - centre) / scale, np.ones(len(features))], np.arange(len(labels))

    def objective(weights: np.ndarray) -> tuple[float, np.ndarray]:
        logits = inputs @ weights
        logits -= logits.max(1, keepdims=True)
        slopes = np.exp(logits)
        totals = slopes.sum(1)
        slopes /= totals[:, None]
        slopes[examples, labels] -= 1
        loss = np.sum(np.log(totals) - logits[examples, labels]) + np.sum(weights**2) / 2
        return loss, inputs.T @ slopes + weights

    weights = _minimise(objective, np.zeros((inputs.shape[1], classes)))
    return np.vstack([weights[:-1] / scale, weights[-1] - centre / scale @ weights[:-1]]).astype(np.float32)


def _minimise(objective: Callable[[np.ndarray], tuple[float, np.ndarray]], point: np.ndarray) -> np.ndarray:
    """L-BFGS with backtracking, which is enough for a strictly convex function."""
    (value, gradient), history = objective(point), list[tuple[np.ndarray, np.ndarray]]()
    tolerance = 1e-7 * np.linalg.norm(gradient)
    for _ in range(MAX_ITERATIONS):
        if np.linalg.norm(gradient) <= tolerance:
            break
        step, shares = -gradient, []
        for moved, turned in reversed(history):
            shares.append(np.vdot(moved, step) / np.vdot(moved, turned))
            step = step - shares[-1] * turned
        if history:
            step = step * np.vdot(*history[-1]) / np.vdot(history[-1][1], history[-1][1])
        for moved, turned in history:
            step = step + (shares.pop() - np.vdot(turned, step) / np.vdot(moved, turned)) * moved
        while (tried := objective(point + step))[0] > value + 1e-4 * np.vdot(gradient, step):
            step = step / 2
        if tried[0] >= value:
            break
        history = [*history[1 - REMEMBERED_STEPS :], (step, tried[1] - gradient)]
        point, (value, gradient) = point + step, tried
    return point
