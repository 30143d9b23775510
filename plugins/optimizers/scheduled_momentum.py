from typing import Literal

import tensorflow as tf

from framework import Count, Fraction, Optimizer, Plan, register

from ._momentum import momentum_optimizer


@register("optimizer")
def scheduled_momentum(
    plan: Plan,
    *,
    start: Fraction = 0.5,
    end: Fraction = 0.95,
    nesterov: bool = True,
    ramp: Literal["linear", "sutskever"] = "linear",
    period: Count = 250,
) -> Optimizer:
    """SGD whose momentum rises from `start` to `end` during the run.

    linear:    mu[t] = start + (end - start) * t / total_steps
    sutskever: mu[t] = min(1 - (1 - start) / (floor(t / period) + 1), end)

    The second is the schedule of Sutskever et al., "On the importance of initialization and momentum in deep
    learning" (ICML 2013), where start is 0.5 and the period 250.
    """

    def momentum_at(step: tf.Tensor) -> tf.Tensor:
        if ramp == "linear":
            return start + (end - start) * step / plan.total_steps
        # The half keeps a reciprocal's rounding from moving the start of a period.
        return tf.minimum(1 - (1 - start) / (tf.floor((step + 0.5) / period) + 1), end)

    return momentum_optimizer(momentum_at, nesterov)
