import tensorflow as tf

from framework import (
    Dataset,
    Fraction,
    Loss,
    LossInputs,
    NonNegative,
    Positive,
    Teacher,
    divergence,
    label_loss,
    register,
)

from ._logits import softened


@register("loss")
def multi_view_kd(
    dataset: Dataset,
    teacher: Teacher,
    *,
    temperature: Positive | None = None,
    mask: bool = True,
    ce_weight: NonNegative = 1.0,
    kd_weight: NonNegative = 1.0,
    standardise: bool = False,
    label_smoothing: Fraction = 0.0,
) -> Loss:
    """Multi-view distillation from the teachers that are nearer to the best one than the student is.

    Lee and Song, EKG, arXiv:2203.02651. With D(a, b) = T * KL(softmax(a / T) || softmax(b / T)), teacher logits K
    and student logits z, on one micro-batch of examples i and views n:

        bar     = sum_i D(K[i, 0], mean_n z[i, n])
        keep[k] = sum_i D(K[i, 0], K[i, k]) < bar, and always for k = 0
        loss[i] = mean_n (ce_weight * CE(y[i], z[i, n]) + kd_weight * D(mean of the kept K[i, k], z[i, n]))

    T defaults to 4, and to 10 from 1,000 classes on. Teachers that see the views are compared by their mean over
    the views, and give each view its own target. `standardise` is as in `kd`, and applies within D.
    """
    heat = temperature or (10.0 if dataset.classes >= 1000 else 4.0)

    def distance(a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
        return heat * divergence(softened(a, heat, standardise), softened(b, heat, standardise))

    def kept_teachers(batch: LossInputs) -> tf.Tensor:
        teachers = tf.transpose(tf.reduce_mean(batch.teacher.logits, 1), [2, 0, 1])
        bar = tf.reduce_sum(distance(teachers[0], tf.reduce_mean(batch.logits, 1)))
        nearer = tf.reduce_sum(distance(teachers[:1], teachers), 1) < bar
        return tf.cast(nearer | (tf.range(teacher.count) == 0), tf.float32)

    def terms(batch: LossInputs) -> dict[str, tf.Tensor]:
        keep = kept_teachers(batch) if mask else tf.ones([teacher.count])
        target = tf.reduce_sum(batch.teacher.logits * keep, -1) / tf.reduce_sum(keep)
        ce, kd = label_loss(batch, label_smoothing), tf.reduce_mean(distance(target, batch.logits), 1)
        return {"loss": ce_weight * ce + kd_weight * kd, "ce": ce, "kd": kd, "teachers_kept": tf.reduce_sum(keep)}

    return Loss(terms)
