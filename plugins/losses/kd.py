import tensorflow as tf

from framework import (
    Fraction,
    Loss,
    LossInputs,
    NonNegative,
    Positive,
    Teacher,
    divergence,
    ensemble_logits,
    label_loss,
    register,
)


@register("loss")
def kd(
    teacher: Teacher,
    *,
    temperature: Positive = 4.0,
    ce_weight: NonNegative = 0.1,
    kd_weight: NonNegative = 0.9,
    standardise: bool = False,
    label_smoothing: Fraction = 0.0,
) -> Loss:
    """Classic distillation from the mean of the teachers' logits.

    Hinton et al., arXiv:1503.02531, with teacher logits t and student logits z:

        loss = ce_weight * CE(y, z) + kd_weight * T^2 * KL(softmax(t / T) || softmax(z / T))

    `standardise` (Sun et al., arXiv:2403.01427) first gives t and z, in the second term, mean 0 and sample deviation 1.
    """

    def soften(logits: tf.Tensor) -> tf.Tensor:
        if standardise:
            logits -= tf.reduce_mean(logits, -1, keepdims=True)
            variance = tf.reduce_sum(tf.square(logits), -1, keepdims=True) / max(logits.shape[-1] - 1, 1)
            logits *= tf.math.rsqrt(variance + 1e-7)
        return logits / temperature

    def terms(batch: LossInputs) -> dict[str, tf.Tensor]:
        ce = label_loss(batch, label_smoothing)
        soft = temperature**2 * tf.reduce_mean(divergence(soften(ensemble_logits(batch)), soften(batch.logits)), 1)
        return {"loss": ce_weight * ce + kd_weight * soft, "ce": ce, "kd": soft}

    return Loss(terms)
