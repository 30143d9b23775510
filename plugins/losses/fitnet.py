import numpy as np
import tensorflow as tf

from framework import InputError, Loss, LossInputs, Network, NonNegative, Plan, Teacher, register

from ._terms import label_loss, resized_like


@register("loss")
def fitnet(
    student: Network,
    teacher: Teacher,
    plan: Plan,
    *,
    feature: str = "stage2",
    teacher_feature: str = "",
    ce_weight: NonNegative = 1.0,
    hint_weight: NonNegative = 100.0,
) -> Loss:
    """Regresses one of the teacher's features from one of the student's, through a trained adapter.

    Romero et al., arXiv:1412.6550, here in one stage and with a 1x1 convolution (W, b) as the adapter:

        loss = ce_weight * CE + hint_weight * mean (F_student W + b - F_teacher)^2

    `teacher_feature` defaults to the same layer name. Each teacher has its own adapter, and the term is their mean.
    """
    theirs = teacher_feature or feature
    shapes, own_shape = teacher.feature_shapes(theirs), student.feature_shape(feature)
    generator, weights = np.random.RandomState(plan.seed), {}
    for number, shape in enumerate(shapes):
        if len(shape) != len(own_shape) or (len(shape) != 3 and shape[:-1] != own_shape[:-1]):
            raise InputError(f"a feature of shape {own_shape} cannot be adapted to {shape}. Choose other layers.")
        weights[f"kernel{number}"] = generator.normal(0, own_shape[-1] ** -0.5, (own_shape[-1], shape[-1]))
        weights[f"bias{number}"] = np.zeros(shape[-1])

    def terms(batch: LossInputs) -> dict[str, tf.Tensor]:
        own, errors = batch.features[feature], []
        for number, target in enumerate(batch.teacher.features[theirs]):
            adapted = tf.tensordot(own, batch.weights[f"kernel{number}"], 1) + batch.weights[f"bias{number}"]
            errors.append(
                tf.reduce_mean(tf.square(adapted - resized_like(target, own)), list(range(1, own.shape.rank)))
            )
        ce, hint = label_loss(batch), tf.add_n(errors) / teacher.count
        return {"loss": ce_weight * ce + hint_weight * hint, "ce": ce, "hint": hint}

    return Loss(terms, student_features=[feature], teacher_features=[theirs], weights=weights)
