import dataclasses
from typing import Annotated

from framework import GradientAt, InputError, NonNegative, Optimizer, Plan, Schedule, Section, Tensors, register

from ._vectors import across, length, plus

MAX_RATES_SAMPLED = 1_000_000


@register("optimizer", sharpness_aware=True)
def gsam(
    plan: Plan,
    schedule: Schedule,
    *,
    rho: NonNegative = 0.05,
    rho_min: NonNegative = 0.0,
    alpha: NonNegative = 0.4,
    base: Annotated[Optimizer, Section("optimizer", "nesterov")],
) -> Optimizer:
    """SAM that also narrows the surrogate gap, between the loss nearby and the loss here.

    Zhuang et al., arXiv:2203.08065. With g the gradient here and g' the gradient at w + rho_t * g / |g|, the base gets

        g' - alpha * (the part of g that is orthogonal to g')

    rho_t follows the learning rate linearly, from `rho_min` at the run's lowest rate to `rho` at its highest. With a
    constant rate it is `rho`.
    """
    if rho_min > rho:
        raise InputError(f"optimizer.rho_min is {rho_min}, above rho, which is {rho}. Lower it.")
    rates = [schedule(step) for step in range(0, plan.total_steps, 1 + plan.total_steps // MAX_RATES_SAMPLED)]
    lowest, span = min(rates), max(rates) - min(rates)

    def gradient(gradient_at: GradientAt, weights: Tensors) -> Tensors:
        radius = rho_min + (rho - rho_min) * (gradient_at.now.learning_rate - lowest) / span if span else rho
        here = gradient_at(weights)
        nearby = base.gradient(gradient_at, plus(weights, radius / length(here), here))
        return plus(nearby, -alpha, across(here, nearby))

    return dataclasses.replace(base, gradient=gradient)
