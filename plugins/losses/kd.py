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

from ._logits import softened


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

    def terms(batch: LossInputs) -> dict[str, tf.Tensor]:
        ce = label_loss(batch, label_smoothing)
        theirs, own = (softened(each, temperature, standardise) for each in (ensemble_logits(batch), batch.logits))
        soft = temperature**2 * tf.reduce_mean(divergence(theirs, own), 1)
        return {"loss": ce_weight * ce + kd_weight * soft, "ce": ce, "kd": soft}

    return Loss(terms)
