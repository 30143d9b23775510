from typing import Literal

import keras
import numpy as np
import tensorflow as tf

from framework import (
    Fraction,
    InputError,
    Loss,
    LossInputs,
    Network,
    NonNegative,
    Plan,
    Teacher,
    label_loss,
    on_views,
    register,
    resized_like,
)

from ._adapters import batch_norm, pytorch_defaults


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
    adapter: Literal["mdistiller", "linear"] = "mdistiller",
    label_smoothing: Fraction = 0.0,
) -> Loss:
    """Regresses one of the teacher's features from one of the student's, through a trained adapter.

    Romero et al., arXiv:1412.6550, in one stage as in mdistiller:

        loss = ce_weight * CE + hint_weight * mean (adapter(F_student) - F_teacher)^2

    `teacher_feature` defaults to the same layer name. Each teacher has its own adapter, and the term is their mean.
    The adapter is a convolution that changes the size, with batch norm and a ReLU. The `linear` one is a 1x1
    convolution, for which the teacher's feature is resized, and also takes vectors.
    """
    theirs = teacher_feature or feature
    shapes, own_shape = teacher.feature_shapes(theirs), student.feature_shape(feature)
    generator, weights, modules = np.random.RandomState(plan.seed), {}, {}
    for number, shape in enumerate(shapes):
        if adapter == "mdistiller":
            modules[f"adapter{number}"] = _regressor(own_shape, shape)
            continue
        if len(shape) != len(own_shape) or (len(shape) != 3 and shape[:-1] != own_shape[:-1]):
            raise InputError(f"a feature of shape {own_shape} cannot be adapted to {shape}. Choose other layers.")
        weights[f"kernel{number}"] = generator.normal(0, own_shape[-1] ** -0.5, (own_shape[-1], shape[-1]))
        weights[f"bias{number}"] = np.zeros(shape[-1])

    def adapted(batch: LossInputs, number: int) -> tf.Tensor:
        if modules:
            return on_views(modules[f"adapter{number}"], batch.features[feature])
        kernel, bias = batch.weights[f"kernel{number}"], batch.weights[f"bias{number}"]
        return tf.tensordot(batch.features[feature], kernel, 1) + bias

    def terms(batch: LossInputs) -> dict[str, tf.Tensor]:
        errors = []
        for number, target in enumerate(batch.teacher.features[theirs]):
            own = adapted(batch, number)
            errors.append(tf.reduce_mean(tf.square(own - resized_like(target, own)), list(range(1, own.shape.rank))))
        ce, hint = label_loss(batch, label_smoothing), tf.add_n(errors) / teacher.count
        return {"loss": ce_weight * ce + hint_weight * hint, "ce": ce, "hint": hint}

    return Loss(terms, student_features=[feature], teacher_features=[theirs], weights=weights, modules=modules)


def _regressor(own: tuple[int, ...], theirs: tuple[int, ...]) -> keras.Model:
    if len(own) != 3 or len(theirs) != 3 or (own[0] < theirs[0] and 2 * own[0] != theirs[0]):
        raise InputError(
            f"mdistiller's adapter cannot turn the shape {own} into {theirs}. Choose other layers, or adapter=linear."
        )
    layers, filters = keras.layers, theirs[2]
    if own[0] == 2 * theirs[0]:
        change = [layers.ZeroPadding2D(1), layers.Conv2D(filters, 3, 2, name="conv", **pytorch_defaults(9 * own[2]))]
    elif 2 * own[0] == theirs[0]:
        change = [layers.Conv2DTranspose(filters, 4, 2, "same", name="conv", **pytorch_defaults(16 * filters))]
    else:
        window = (1 + own[0] - theirs[0], 1 + own[1] - theirs[1])
        change = [layers.Conv2D(filters, window, name="conv", **pytorch_defaults(window[0] * window[1] * own[2]))]
    return keras.Sequential([keras.Input(own), *change, batch_norm("bn"), layers.ReLU()], name="adapter")
