import tensorflow as tf

from framework import (
    Fraction,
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
from ._warmup import WarmUp

# Far below any logit, yet finite: an infinity would make 0 * inf in the divergence.
MASKED = -1e30


@register("loss")
def dkd(
    teacher: Teacher,
    plan: Plan,
    *,
    temperature: Positive = 4.0,
    ce_weight: NonNegative = 1.0,
    alpha: NonNegative = 1.0,
    beta: NonNegative = 8.0,
    warmup_epochs: NonNegative | None = None,
    standardise: bool = False,
    label_smoothing: Fraction = 0.0,
) -> Loss:
    """Decoupled distillation: the target class and the other classes weigh separately.

    Zhao et al., arXiv:2203.08679. At temperature T, b is the pair of probabilities (target, not target), and q the
    distribution over the other classes. In epoch e, counted from 1:

        loss = ce_weight * CE + min(e / warmup_epochs, 1) * T^2 * (alpha * KL(b_t || b_s) + beta * KL(q_t || q_s))

    Under a mix, both terms are averaged over the two labels by their shares. An unlabelled example's target is the
    teacher's top class. `standardise` is as in `kd`. By default the warm-up is a fifth of the run, and at most
    20 epochs.
    """
    warm_up = WarmUp(plan, warmup_epochs)

    def split(logits: tf.Tensor, is_target: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """The logits of b and of q."""
        target, others = tf.where(is_target, logits, 0.0), tf.where(is_target, MASKED, logits)
        return tf.stack([tf.reduce_sum(target, -1), tf.reduce_logsumexp(others, -1)], -1), others

    def terms(batch: LossInputs) -> dict[str, tf.Tensor]:
        theirs, own = (softened(each, temperature, standardise) for each in (ensemble_logits(batch), batch.logits))
        guesses = tf.one_hot(tf.argmax(tf.reduce_mean(theirs, 1), -1), batch.labels.shape[1])
        targets = batch.labels + (1 - tf.reduce_sum(batch.labels, -1, keepdims=True)) * guesses
        shares, classes = tf.math.top_k(targets, 2 if plan.mixed else 1)
        tckd = nckd = 0.0
        are_targets = tf.one_hot(classes, batch.labels.shape[1])[:, :, None] > 0
        for place, share in enumerate(tf.unstack(shares, axis=1)):
            is_target = are_targets[:, place]
            teacher_b, teacher_q = split(theirs, is_target)
            student_b, student_q = split(own, is_target)
            tckd += share * temperature**2 * tf.reduce_mean(divergence(teacher_b, student_b), 1)
            nckd += share * temperature**2 * tf.reduce_mean(divergence(teacher_q, student_q), 1)
        ramp = warm_up(batch.epoch)
        ce = label_loss(batch, label_smoothing)
        return {"loss": ce_weight * ce + ramp * (alpha * tckd + beta * nckd), "ce": ce, "tckd": tckd, "nckd": nckd}

    return Loss(terms, objections=warm_up.objections)
