import dataclasses
from collections.abc import Mapping
from typing import Annotated, Any

import tensorflow as tf

from framework import Count, GradientAt, InputError, NonNegative, Optimizer, Section, Tensors, register

from ._vectors import across, length, plus


@register("optimizer", sharpness_aware=True)
def look_sam(
    *,
    rho: NonNegative = 0.05,
    k: Count = 5,
    alpha: NonNegative = 0.7,
    base: Annotated[Optimizer, Section("optimizer", "nesterov")],
) -> Optimizer:
    """SAM on every k-th step, whose direction toward flatness is reused on the steps between.

    Liu et al., arXiv:2203.02714. On steps 0, k, 2k, ... the base gets SAM's gradient g', and v becomes the part of g'
    that is orthogonal to the plain gradient g, averaged over the micro-batches. On the others, which take one pass:

        g + alpha * |g| / |v| * v
    """

    def statistics(weights: Tensors) -> Mapping[str, Any]:
        if "look_sam" in (inner := base.statistics(weights)):
            raise InputError("look_sam cannot wrap itself. Choose another optimizer.base.")
        return {**inner, "look_sam": [tf.zeros_like(weight) for weight in weights]}

    def gradient(gradient_at: GradientAt, weights: Tensors) -> Tensors:
        with tf.device("CPU:0"):  # The host chooses the branch, and need not wait for a GPU to do so.
            is_due = tf.cast(gradient_at.now.step, tf.int32) % k == 0
        flatter = gradient_at.statistics["look_sam"]

        def when_due(new: Tensors, otherwise: Tensors) -> Tensors:
            return [tf.where(is_due, a, b) for a, b in zip(new, otherwise, strict=True)]

        here = gradient_at(weights)
        nearby = base.gradient(dataclasses.replace(gradient_at, when=is_due), plus(weights, rho / length(here), here))
        gradient_at.propose("look_sam", when_due(across(nearby, here), flatter))
        return when_due(nearby, plus(here, alpha * length(here) / length(flatter), flatter))

    return dataclasses.replace(base, gradient=gradient, statistics=statistics)
