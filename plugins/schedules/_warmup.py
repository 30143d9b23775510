"""The linear warm-up that every schedule offers."""

from framework import Plan, Schedule, log


def warmup_steps(plan: Plan, warmup_epochs: float) -> int:
    return round(warmup_epochs * plan.steps_per_epoch)


def with_warmup(schedule: Schedule, plan: Plan, warmup_epochs: float) -> Schedule:
    """Scales update t of the first W by (t + 1) / W, so that none is wasted on a rate of 0."""
    if warmup_epochs > plan.epochs:
        log.warning("The run ends within its warm-up of %g epochs, below its full learning rate.", warmup_epochs)
    steps = max(warmup_steps(plan, warmup_epochs), 1)
    return lambda step: schedule(step) * min((step + 1) / steps, 1.0)
