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
    pooled_to,
    register,
)

from ._adapters import batch_norm, pytorch_defaults
from ._warmup import WarmUp

MAX_FUSED_CHANNELS = 512
GRIDS = (4, 2, 1)


@register("loss")
def review_kd(
    student: Network,
    teacher: Teacher,
    plan: Plan,
    *,
    features: tuple[str, ...] = ("stage1", "stage2", "stage3", "pool"),
    teacher_features: tuple[str, ...] = (),
    ce_weight: NonNegative = 1.0,
    review_weight: NonNegative = 5.0,
    warmup_epochs: NonNegative | None = None,
    label_smoothing: Fraction = 0.0,
) -> Loss:
    """Knowledge review: each of the teacher's stages teaches the student's stage and, through fusion, all deeper ones.

    Chen et al., arXiv:2104.09044. From the deepest feature up, each is projected, blended with the one below it by
    two attention maps, and convolved into the teacher's shape. H compares that with the teacher's feature: the mean
    squared error, plus half of it on a 4x4 grid, a quarter on 2x2 and an eighth on 1x1, over the sum of those weights.
    In epoch e, counted from 1:

        loss = ce_weight * CE + review_weight * min(e / warmup_epochs, 1) * sum_features H

    `teacher_features` defaults to the same layers, before their activations. Each teacher has its own modules.
    By default the warm-up is a fifth of the run, and at most 20 epochs.
    """
    warm_up = WarmUp(plan, warmup_epochs)
    theirs = teacher_features or tuple(f"{name}:preactivation" for name in features)
    if not features or len(theirs) != len(features):
        raise InputError("loss.features and loss.teacher_features must pair up. List as many names in each.")
    own_shapes = [_as_map(student.feature_shape(name)) for name in features]
    their_shapes = zip(*(map(_as_map, teacher.feature_shapes(name)) for name in theirs), strict=True)
    reviewers = [_reviewer(own_shapes, shapes) for shapes in their_shapes]

    def terms(batch: LossInputs) -> dict[str, tf.Tensor]:
        def as_maps(values: tf.Tensor) -> tf.Tensor:
            return tf.reshape(values, [-1, *_as_map(values.shape[2:])])

        errors = []
        for number, reviewer in enumerate(reviewers):
            reviewed = tf.nest.flatten(reviewer([as_maps(batch.features[name]) for name in features]))
            targets = (as_maps(batch.teacher.features[name][number]) for name in theirs)
            errors += [_pyramid_error(own - target) for own, target in zip(reviewed, targets, strict=True)]
        review = tf.reduce_mean(tf.reshape(tf.add_n(errors), batch.logits.shape[:2]), 1) / teacher.count
        ramp = warm_up(batch.epoch)
        ce = label_loss(batch, label_smoothing)
        return {"loss": ce_weight * ce + review_weight * ramp * review, "ce": ce, "review": review}

    modules = {f"review{number}": each for number, each in enumerate(reviewers)}
    return Loss(terms, features, theirs, modules=modules, objections=warm_up.objections)


def _as_map(shape: tuple[int, ...]) -> tuple[int, ...]:
    if len(shape) not in (1, 3):
        raise InputError(f"review_kd cannot use a feature of shape {shape}. Choose maps or vectors.")
    return (1, 1, *shape) if len(shape) == 1 else tuple(shape)


def _reviewer(own_shapes: list[tuple[int, ...]], their_shapes: tuple[tuple[int, ...], ...]) -> keras.Model:
    def unit(x: keras.KerasTensor, filters: int, size: int, name: str) -> keras.KerasTensor:
        options = {"padding": "same", "use_bias": False, "kernel_initializer": "lecun_uniform", "name": name}
        return batch_norm(f"{name}_bn")(keras.layers.Conv2D(filters, size, **options)(x))

    inputs, below = [keras.Input(shape) for shape in own_shapes], None
    outputs: list[keras.KerasTensor] = []
    channels = min(own_shapes[-1][-1], MAX_FUSED_CHANNELS)
    for level in reversed(range(len(inputs))):
        x = unit(inputs[level], channels, 1, f"project{level}")
        if below is not None:
            below = _nearest(below, x.shape[1:3])
            attend = keras.layers.Conv2D(
                2, 1, activation="sigmoid", name=f"attend{level}", **pytorch_defaults(2 * channels)
            )
            attention = attend(keras.ops.concatenate([x, below], -1))
            x = x * attention[..., :1] + below * attention[..., 1:]
        below = _nearest(x, their_shapes[level][:2])
        outputs.insert(0, unit(below, their_shapes[level][2], 3, f"output{level}"))
    return keras.Model(inputs, outputs)


def _nearest(maps: keras.KerasTensor, size: tuple[int, ...]) -> keras.KerasTensor:
    """PyTorch's nearest-neighbour resizing, as matrix products, whose gradients are deterministic on every device."""
    for axis, equation in ((1, "yh,nhwc->nywc"), (2, "xw,nhwc->nhxc")):
        old, new = maps.shape[axis], size[axis - 1]
        if old != new:
            maps = keras.ops.einsum(equation, np.eye(old, dtype=np.float32)[np.arange(new) * old // new], maps)
    return maps


def _pyramid_error(difference: tf.Tensor) -> tf.Tensor:
    levels = [difference, *(pooled_to(difference, grid, grid) for grid in GRIDS if grid < difference.shape[1])]
    errors = [tf.reduce_mean(tf.square(level), [1, 2, 3]) / 2**depth for depth, level in enumerate(levels)]
    return tf.add_n(errors) / (2 - 2 ** (1 - len(levels)))
