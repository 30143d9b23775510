import numpy as np

from framework import NonNegative, Plan, Probability, Schedule, register

from ._warmup import with_warmup


@register("schedule")
def swa(
    plan: Plan,
    *,
    learning_rate: NonNegative = 0.1,
    final_share: Probability = 0.5,
    start: Probability = 0.75,
    warmup_epochs: NonNegative = 0.0,
) -> Schedule:
    """The learning rate of stochastic weight averaging, which ends at a constant `final_share` of itself.

    Izmailov et al., arXiv:1803.05407. It falls, epoch by epoch, between 50% and 90% of the way to `start`, which is
    the share of the run after which the optimizer `swa` averages.
    """
    corners = np.array([0.5, 0.9]) * start * plan.epochs

    def rate(step: int) -> float:
        return learning_rate * float(np.interp(step // plan.steps_per_epoch, corners, [1, final_share]))

    return with_warmup(rate, plan, warmup_epochs)
