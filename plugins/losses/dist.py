import tensorflow as tf

from framework import (
    Fraction,
    Loss,
    LossInputs,
    NonNegative,
    Plan,
    Positive,
    Teacher,
    ensemble_logits,
    label_loss,
    register,
)

from ._logits import softened
from ._relations import Grouping, GroupSize


@register("loss")
def dist(
    plan: Plan,
    teacher: Teacher,
    *,
    temperature: Positive = 4.0,
    ce_weight: NonNegative = 1.0,
    inter_weight: NonNegative = 2.0,
    intra_weight: NonNegative = 2.0,
    group_size: GroupSize = 64,
    standardise: bool = False,
    label_smoothing: Fraction = 0.0,
) -> Loss:
    """Makes the student's probabilities correlate with the teacher's, by example and, in a group, by class.

    Huang et al., DIST, arXiv:2205.10536. With p = softmax(logits / T), inter is 1 minus the mean Pearson correlation
    of an example's p over the classes, and intra is the same of a class's p over the examples:

        loss = ce_weight * CE + T^2 * (inter_weight * inter + intra_weight * intra)

    `standardise` is as in `kd`.
    """
    grouping = Grouping(plan, group_size)

    def uncorrelated(a: tf.Tensor, b: tf.Tensor, axis: int) -> tf.Tensor:
        a, b = (values - tf.reduce_mean(values, axis, keepdims=True) for values in (a, b))
        a_length, b_length = (tf.sqrt(tf.maximum(tf.reduce_sum(values**2, axis), 1e-30)) for values in (a, b))
        return 1 - tf.reduce_sum(a * b, axis) / (a_length * b_length + 1e-8)

    def terms(batch: LossInputs) -> dict[str, tf.Tensor]:
        both = (softened(each, temperature, standardise) for each in (batch.logits, ensemble_logits(batch)))
        own, other = (tf.nn.softmax(grouping.split(each)) for each in both)
        inter, intra = grouping.by_example(uncorrelated(own, other, 2)), tf.reduce_mean(uncorrelated(own, other, 1))
        ce, relations = label_loss(batch, label_smoothing), inter_weight * inter + intra_weight * intra
        return {"loss": ce_weight * ce + temperature**2 * relations, "ce": ce, "inter": inter, "intra": intra}

    return Loss(terms)
