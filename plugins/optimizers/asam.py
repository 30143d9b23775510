import dataclasses
import re
from typing import Annotated

import tensorflow as tf

from framework import GradientAt, NonNegative, Optimizer, Section, Tensors, register

from ._vectors import length, plus

BIAS = re.compile(r"(bias|beta)[^/]*$")


@register("optimizer", sharpness_aware=True)
def asam(
    weight_names: list[str],
    *,
    rho: NonNegative = 0.5,
    eta: NonNegative = 0.01,
    scale_biases: bool = False,
    base: Annotated[Optimizer, Section("optimizer", "nesterov")],
) -> Optimizer:
    """Adaptive SAM: each weight is perturbed in proportion to its size.

    Kwon et al., arXiv:2102.11600. With t = |w| + eta, but t = 1 for biases and for a norm's beta, the base gets the
    gradient at

        w + rho * t^2 * g / |t * g|

    `scale_biases` with an `eta` of 0 gives the variant of davda54/sam.
    """
    are_scaled = [scale_biases or not BIAS.search(name) for name in weight_names]

    def gradient(gradient_at: GradientAt, weights: Tensors) -> Tensors:
        scales = [tf.abs(w) + eta if is_scaled else 1.0 for is_scaled, w in zip(are_scaled, weights, strict=True)]
        scaled = [scale * slope for scale, slope in zip(scales, gradient_at(weights), strict=True)]
        ascent = [scale * slope for scale, slope in zip(scales, scaled, strict=True)]
        return base.gradient(gradient_at, plus(weights, rho / length(scaled), ascent))

    return dataclasses.replace(base, gradient=gradient)
