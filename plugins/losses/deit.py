import dataclasses

import tensorflow as tf

from framework import Fraction, Loss, LossInputs, Network, Probability, Teacher, ensemble_logits, label_loss, register
from framework.internal import layers_by_path

HEADS = ("fc", "fc_distillation")


@register("loss")
def deit(student: Network, teacher: Teacher, *, alpha: Probability = 0.5, label_smoothing: Fraction = 0.0) -> Loss:
    """Hard-label distillation: the teacher's top class is a second label.

    Touvron et al., DeiT, arXiv:2012.12877:

        loss = (1 - alpha) * CE(y, z) + alpha * CE(argmax t, z')

    A `vit` with a `distillation_token` has a head for each of z and z'. In any other model both are its logits.
    """
    names = {path.rpartition("/")[2] for path in layers_by_path(student.model)}
    heads = HEADS if names.issuperset(HEADS) else ()

    def terms(batch: LossInputs) -> dict[str, tf.Tensor]:
        for_labels, for_teacher = (batch.features[name] for name in heads) if heads else (batch.logits, batch.logits)
        ce = label_loss(dataclasses.replace(batch, logits=for_labels), label_smoothing)
        guesses = tf.one_hot(tf.argmax(ensemble_logits(batch), -1), batch.labels.shape[1])
        hard = -tf.reduce_mean(tf.reduce_sum(guesses * tf.nn.log_softmax(for_teacher), -1), 1)
        return {"loss": (1 - alpha) * ce + alpha * hard, "ce": ce, "hard": hard}

    return Loss(terms, student_features=heads)
