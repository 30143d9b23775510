import math

from framework import InputError, NonNegative, Plan, Schedule, log, register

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
    """Multiplies the learning rate by `decay_rate` from each decay point on.

    A point below 1 is a fraction of the run, and any other is an epoch. A fraction is rounded down to a whole epoch,
    but not to epoch 0, so a short run too starts at `learning_rate`.
    """
    if 0 in decay_points:
        raise InputError("schedule.decay_points has a 0, which would lower the first learning rate. Leave it out.")

    def epoch_of(fraction: float) -> float:
        exact = round(fraction * plan.epochs, 9)  # Without the rounding, 0.7 * 90 would be 62.99999999999999.
        return math.floor(exact) if exact >= 1 else exact

    epochs = [epoch_of(point) if point < 1 else point for point in decay_points]
    for point in (point for point in decay_points if point >= plan.epochs):
        log.info("The decay point %g is not reached in %d epochs.", point, plan.epochs)

    def rate(step: int) -> float:
        return learning_rate * decay_rate ** sum(step / plan.steps_per_epoch >= epoch for epoch in epochs)

    return with_warmup(rate, plan, warmup_epochs)
