"""A linear classifier on the features of a teacher that has none of its own."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

from framework import Dataset, StoredNetwork, TeacherNetwork, digest, log, progress
from framework.internal import CacheEntry, as_evaluated, cached, process_images

from ._store import OutputStore

FEATURE, HEAD = "probed", "probe"
MAX_EXAMPLES = 20_000
# With more labels than this, the probe's score on them is near enough to that on others.
FOLDS, MAX_CROSS_VALIDATED = 5, 4000
MAX_ITERATIONS, REMEMBERED_STEPS = 500, 20


def with_empty_head(stored: StoredNetwork, dataset: Dataset, on_unit_vectors: bool) -> StoredNetwork:
    layer = keras.layers.UnitNormalization if on_unit_vectors else keras.layers.Identity
    features = layer(name=FEATURE)(stored.model.outputs[0])
    logits = keras.layers.Dense(dataset.classes, kernel_initializer="zeros", name=HEAD)(features)
    whole = keras.Model(stored.model.inputs[0], logits, name=stored.model.name)
    return stored.with_changes(model=whole, class_names=dataset.class_names, has_head=True)


def can_be_fitted(source: object, dataset: Dataset, rows: np.ndarray) -> bool:
    """A probe would teach that a class without labels never occurs."""
    if absent := np.setdiff1d(range(dataset.classes), dataset.train.labels[rows]).tolist():
        names = ", ".join(str(dataset.class_names[label] if dataset.class_names else label) for label in absent[:9])
        log.info("No training image is labelled %s, so %s gets no probe.", names, source)
    return not absent


def fit_head(teacher: TeacherNetwork, body: str, dataset: Dataset, rows: np.ndarray) -> dict[int, np.ndarray]:
    """Fits the empty head to these labelled rows, once for all runs. Returns their cross-validated logits.

    `body` is a fingerprint of the network without the head.
    """
    split, network = dataset.train, digest(body, dataset.image_shape, dataset.reading)
    rows = np.random.RandomState(0).permutation(rows)
    # A rare class must not be left out of the sample.
    rows = np.union1d(rows[:MAX_EXAMPLES], rows[np.unique(split.labels[rows], return_index=True)[1]])
    labels = split.labels[rows]

    def fit(folder: Path) -> None:
        log.info("Fitting a linear probe for %s to %d labelled images.", teacher.title, len(rows))
        features = _features(teacher, dataset, rows, CacheEntry("features", network[:16]))
        head = logistic_regression(features, labels, dataset.classes)
        np.savez(
            folder / "probe.npz", allow_pickle=False, head=head, **_cross_validated(features, labels, dataset.classes)
        )

    key = digest(network, split.checksums[rows], labels, dataset.classes, Path(__file__).read_bytes())
    with np.load(cached("probes", key[:16], fit) / "probe.npz") as found:
        teacher.network.model.get_layer(HEAD).set_weights([found["head"][:-1], found["head"][-1]])
        return dict(zip(rows[found["places"]].tolist(), found["logits"], strict=True))


def _features(teacher: TeacherNetwork, dataset: Dataset, rows: np.ndarray, entry: CacheEntry) -> np.ndarray:
    arrays = [tf.constant(array) for array in teacher.network.arrays().values()]
    decode = tf.function(lambda images: tf.cast(as_evaluated(dataset, images), tf.float32), autograph=False)
    pooled = tf.function(lambda own, views: teacher(own, views, features=[FEATURE]).features[FEATURE], autograph=False)

    def views(batch: np.ndarray) -> tf.Tensor:
        return process_images(dataset.train, batch, lambda images: decode(tf.constant(images)))

    store = OutputStore(entry, dataset.train, views, teacher.feature_shape(FEATURE)[0])
    with entry.locked():
        missing = store.missing(rows)
        with progress("reading the probe's features", len(missing), "images") as advance:
            store.fill(missing, partial(pooled, arrays), advance)
    return store.get(rows)


def _cross_validated(features: np.ndarray, labels: np.ndarray, classes: int) -> dict[str, np.ndarray]:
    """The logits of probes that have not seen the example. The only example of a class cannot be left out."""
    folds = np.argsort(np.argsort(labels, kind="stable")) % FOLDS
    can_go = (np.bincount(labels)[labels] > 1) & (len(labels) <= MAX_CROSS_VALIDATED)
    logits = np.zeros((len(labels), classes), np.float32)
    for fold in np.unique(folds[can_go]):
        is_out = can_go & (folds == fold)
        head = logistic_regression(features[~is_out], labels[~is_out], classes)
        logits[is_out] = features[is_out] @ head[:-1] + head[-1]
    return {"places": np.flatnonzero(can_go), "logits": logits[can_go]}


def logistic_regression(features: np.ndarray, labels: np.ndarray, classes: int) -> np.ndarray:
    """The kernel, with the bias as its last row.

    It minimises the summed cross-entropy plus half the squared weights, on features that are centred and scaled by one
    factor to a mean variance of 1. So the teacher's own scale plays no part, and few labels give a finite optimum.
    """
    centre = features.mean(0, dtype=np.float64)
    scale = np.sqrt(np.mean((features - centre) ** 2)) or 1.0
    inputs, examples = np.c_[(features - centre) / scale, np.ones(len(features))], np.arange(len(labels))

    def objective(weights: np.ndarray) -> tuple[float, np.ndarray]:
        advance(1)
        logits = inputs @ weights
        logits -= logits.max(1, keepdims=True)
        slopes = np.exp(logits)
        totals = slopes.sum(1)
        slopes /= totals[:, None]
        slopes[examples, labels] -= 1
        loss = np.sum(np.log(totals) - logits[examples, labels]) + np.sum(weights**2) / 2
        return loss, inputs.T @ slopes + weights

    with progress("fitting the probe", None, "passes") as advance:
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
