from framework import NonNegative, Plan, Schedule, register

from ._warmup import with_warmup


@register("schedule")
def constant(plan: Plan, *, learning_rate: NonNegative = 0.1, warmup_epochs: NonNegative = 0.0) -> Schedule:
    """One learning rate throughout."""
    return with_warmup(lambda _: learning_rate, plan, warmup_epochs)
