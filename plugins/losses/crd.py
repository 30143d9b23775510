import math

import keras
import numpy as np
import tensorflow as tf

from framework import (
    UNLABELLED,
    Count,
    Dataset,
    Fraction,
    InputError,
    Loss,
    LossInputs,
    Network,
    NonNegative,
    Plan,
    Positive,
    Rows,
    Teacher,
    label_loss,
    register,
)

from ._adapters import pytorch_defaults
from ._relations import unit


@register("loss")
def crd(
    dataset: Dataset,
    rows: Rows,
    plan: Plan,
    student: Network,
    teacher: Teacher,
    *,
    feature: str = "pool",
    teacher_feature: str = "",
    ce_weight: NonNegative = 1.0,
    crd_weight: NonNegative = 0.8,
    size: Count = 128,
    negatives: Count = 16384,
    temperature: Positive = 0.07,
    momentum: Fraction = 0.5,
    label_smoothing: Fraction = 0.0,
) -> Loss:
    """Contrastive representation distillation, against a memory of every training example's two embeddings.

    Tian et al., arXiv:1910.10699. Each side embeds its feature linearly as a unit vector v. With m the other side's
    row of the memory, K negatives among the N training examples, and P = exp(v . m / T) / Z:

        loss = ce_weight * CE - crd_weight * sum_sides (log P_own / (P_own + K/N) + sum_negatives log K/N / (P + K/N))

    Z is N times the mean of exp(v . m / T) in the first step. The negatives are of other classes, and are drawn with
    replacement. An example's rows move toward its embeddings by 1 - momentum. Several teachers' features are joined.
    An unlabelled example is a class of its own.
    """
    theirs, count, noise = teacher_feature or feature, len(rows.train), negatives / len(rows.train)
    # In int64, since a GPU leaves arithmetic on int32 to the host.
    labels = dataset.train.labels.astype(np.int64)
    labels = np.where(labels == UNLABELLED, dataset.classes + np.arange(len(labels)), labels)
    by_class = rows.train[np.argsort(labels[rows.train], kind="stable")].astype(np.int64)
    class_sizes = np.bincount(labels[rows.train], minlength=dataset.classes).astype(np.int64)
    if class_sizes.max() == count:
        raise InputError(
            "crd draws its negatives from other classes, but all training examples are of one. Add others."
        )
    widths = math.prod(student.feature_shape(feature)), sum(map(math.prod, teacher.feature_shapes(theirs)))
    heads = [keras.layers.Dense(size, name="embed", **pytorch_defaults(width)) for width in widths]
    table = np.random.default_rng(plan.seed).random((2, len(labels), size), np.float32)
    table -= 0.5
    table *= 2 * math.sqrt(3 / size)

    def draw_negatives(batch: LossInputs) -> tf.Tensor:
        own_class = tf.gather(labels, batch.indices)[:, None]
        start, skipped = (tf.gather(each, own_class) for each in (class_sizes.cumsum() - class_sizes, class_sizes))
        places = tf.cast(batch.draws.integers(negatives, below=count - skipped), tf.int64)
        return tf.gather(by_class, tf.where(places < start, places, places + skipped))

    def terms(batch: LossInputs) -> dict[str, tf.Tensor]:
        sides = [batch.features[feature]], batch.teacher.features[theirs]
        flat = [tf.concat([tf.reshape(maps, [*maps.shape[:2], -1]) for maps in side], -1) for side in sides]
        # [examples, sides, views, size]
        embedded = tf.stack([unit(head(vectors)) for head, vectors in zip(heads, flat, strict=True)], 1)
        contrasted = tf.concat([tf.cast(batch.indices, tf.int64)[:, None], draw_negatives(batch)], 1)
        scores = [
            tf.exp(tf.matmul(embedded[:, side], batch.recall(other, contrasted), transpose_b=True) / temperature)
            for side, other in enumerate(("teacher", "student"))
        ]
        first_z = tf.stop_gradient(tf.reduce_mean(scores, [1, 2, 3])) * count
        z = tf.where(batch.state["z"] > 0, batch.state["z"], first_z)
        batch.propose("z", z)
        for side, name in enumerate(("student", "teacher")):
            batch.propose(
                name, unit(momentum * batch.state[name] + (1 - momentum) * tf.reduce_mean(embedded[:, side], 1))
            )

        p = tf.stack(scores) / z[:, None, None, None]
        # The authors add 1e-7 to each denominator.
        positive, negative = tf.math.log1p((noise + 1e-7) / p[..., 0]), tf.math.log1p((p[..., 1:] + 1e-7) / noise)
        contrast = tf.reduce_mean(tf.reduce_sum(positive + tf.reduce_sum(negative, -1), 0), 1)
        ce = label_loss(batch, label_smoothing)
        return {"loss": ce_weight * ce + crd_weight * contrast, "ce": ce, "crd": contrast}

    return Loss(
        terms,
        student_features=[feature],
        teacher_features=[theirs],
        modules={"student_head": heads[0], "teacher_head": heads[1]},
        statistics={"z": np.zeros(2)},
        memory={"student": table[0], "teacher": table[1]},
    )
