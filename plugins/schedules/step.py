import math

from framework import NonNegative, Plan, Schedule, log, register

from ._warmup import with_warmup


@register("schedule")
def step(
    plan: Plan,
    *,
    learning_rate: NonNegative = 0.1,
    decay_points: tuple[NonNegative, ...] = (0.3, 0.6, 0.9),
    decay_rate: NonNegative = 0.1,
    warmup_epochs: NonNegative = 0.0,
) -> Schedule:
    """Multiplies the rate by `decay_rate` from each decay point on.

    A point below 1 is a fraction of the run, rounded down to a whole epoch; any other is an epoch.
    """
    # Without the rounding, 0.7 * 90 would be 62.99999999999999.
    epochs = [math.floor(round(point * plan.epochs, 9)) if point < 1 else point for point in decay_points]
    for point, epoch in zip(decay_points, epochs, strict=True):
        if epoch == 0:
            log.warning("The decay point %g lands on epoch 0, so the run starts at a lowered rate.", point)
        elif epoch >= plan.epochs:
            log.warning("The decay point %g is not reached in %d epochs.", point, plan.epochs)

    def rate(step: int) -> float:
        return learning_rate * decay_rate ** sum(step / plan.steps_per_epoch >= epoch for epoch in epochs)

    return with_warmup(rate, plan, warmup_epochs)
