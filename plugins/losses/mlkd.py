import tensorflow as tf

from framework import (
    Fraction,
    InputError,
    Loss,
    LossInputs,
    NonNegative,
    Plan,
    Positive,
    Teacher,
    divergence,
    ensemble_logits,
    label_loss,
    register,
)

from ._logits import softened
from ._relations import Grouping, GroupSize

# The temperatures beside the option, each with the view that stands for the strong one in the authors' code.
FURTHER_TEMPERATURES = ((3.0, 1), (5.0, 1), (2.0, 0), (6.0, 0))


@register("loss")
def mlkd(
    plan: Plan,
    teacher: Teacher,
    *,
    temperature: Positive = 4.0,
    ce_weight: NonNegative = 0.1,
    kd_weight: NonNegative = 0.9,
    group_size: GroupSize = 64,
    standardise: bool = False,
    label_smoothing: Fraction = 0.0,
) -> Loss:
    """Multi-level logit distillation: matches single outputs, and how a group's examples and classes correlate.

    Jin et al., CVPR 2023, as their code computes it, from a weak and a strong view: see the augmentation `per_view`.
    With P a group's probabilities [examples, classes] on the weak view, summed over `temperature`, 2, 3, 5 and 6:

        instance = T^2 * (KL_weak / 2 + KL_strong)
        batch    = |P_t P_t' - P_s P_s'|^2 / examples / 2
        class    = |P_t' P_t - P_s' P_s|^2 / classes / 2
        loss     = ce_weight * (CE_weak + CE_strong) + kd_weight * (instance + batch + class)

    Each half is the share of the examples, or of the classes, in which the teacher's confidence is at most the median.
    At 2 and 6, the weak view stands for the strong one. `standardise` is as in `kd`, and applies to the first term.
    """
    if plan.views != 2:
        raise InputError(
            f"the loss mlkd needs a weak and a strong view, and views is {plan.views}. Set views=2, and "
            "augmentation.name=per_view with its `first` and `others`."
        )
    grouping = Grouping(plan, group_size)

    def terms(batch: LossInputs) -> dict[str, tf.Tensor]:
        # [groups, examples, classes] for each view
        own, theirs = (tf.split(grouping.split(each), 2) for each in (batch.logits, ensemble_logits(batch)))
        confidence = tf.nn.softmax(theirs[0])
        of_examples, of_classes = map(
            _share_to_the_median, (tf.reduce_max(confidence, 2), tf.reduce_sum(confidence, 1))
        )
        instance = by_batch = by_class = tf.zeros(own[0].shape[:2])
        for heat, strong in ((temperature, 1), *FURTHER_TEMPERATURES):
            gaps = [divergence(*(softened(z[view], heat, standardise) for z in (theirs, own))) for view in (0, strong)]
            instance += heat**2 * (of_examples * gaps[0] + gaps[1])
            p, q = (tf.nn.softmax(z[0] / heat) for z in (theirs, own))
            by_batch += of_examples * _gram_error(p, q)
            by_class += of_classes * _gram_error(*map(tf.linalg.matrix_transpose, (p, q)))
        levels = {"instance": instance, "batch": by_batch, "class": by_class}
        levels, ce = {name: tf.reshape(each, [-1]) for name, each in levels.items()}, label_loss(batch, label_smoothing)
        return {"loss": 2 * ce_weight * ce + kd_weight * tf.add_n(list(levels.values())), "ce": ce, **levels}

    return Loss(terms)


def _share_to_the_median(values: tf.Tensor) -> tf.Tensor:
    median = tf.sort(values)[:, (values.shape[1] - 1) // 2, None]
    return tf.reduce_mean(tf.cast(values <= median, tf.float32), 1, keepdims=True)


def _gram_error(p: tf.Tensor, q: tf.Tensor) -> tf.Tensor:
    difference = tf.matmul(p, p, transpose_b=True) - tf.matmul(q, q, transpose_b=True)
    return tf.reduce_sum(tf.square(difference), [1, 2])[:, None] / p.shape[1]
