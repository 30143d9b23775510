import dataclasses
from typing import Annotated

from framework import GradientAt, NonNegative, Optimizer, Section, Tensors, register

from ._vectors import length


@register("optimizer", sharpness_aware=True)
def sam(*, rho: NonNegative = 0.05, base: Annotated[Optimizer, Section("optimizer", "nesterov")]) -> Optimizer:
    """Sharpness-aware minimisation: the base optimizer gets the gradient at a nearby point of higher loss.

    Foret et al., arXiv:2010.01412. On each micro-batch the gradient is taken at w + e, with one norm over all weights:

        e = rho * g / (|g| + 1e-12)
    """

    def gradient(gradient_at: GradientAt, weights: Tensors) -> Tensors:
        ascent = gradient_at(weights)
        norm = length(ascent)
        return base.gradient(gradient_at, [w + rho * (up / norm) for w, up in zip(weights, ascent, strict=True)])

    return dataclasses.replace(base, gradient=gradient)
