from typing import Annotated, Any

import tensorflow as tf

from framework import Optimizer, Plan, Positive, Probability, Section, Tensors, Update, register

from ._wrapping import around


@register("optimizer")
def swa(
    plan: Plan,
    *,
    start: Probability = 0.75,
    period_epochs: Positive = 1.0,
    base: Annotated[Optimizer, Section("optimizer", "nesterov")],
) -> Optimizer:
    """Stochastic weight averaging: the base trains, and the mean of its late weights is evaluated and exported.

    Izmailov et al., arXiv:1803.05407. Once the share `start` of the run is done, the weights join the mean every
    `period_epochs`, counted back from the run's end. The paper holds the rate high meanwhile, as the schedule `swa`
    does.
    """
    period, first = max(round(period_epochs * plan.steps_per_epoch), 1), round(start * plan.total_steps)

    def of_the_base(weights: Tensors, state: Any) -> Tensors:
        return base.evaluated(weights, state) if base.evaluated else weights

    def update(weights: Tensors, gradients: Tensors, state: Any, now: Update) -> tuple[Tensors, Any]:
        base_state, (count, means) = state
        moved, base_state = base.update(weights, gradients, base_state, now)
        done = tf.cast(now.step, tf.int64) + 1
        is_due = tf.cast((done >= first) & ((plan.total_steps - done) % period == 0), tf.float32)
        share, pairs = is_due / (count + 1), zip(means, of_the_base(moved, base_state), strict=True)
        return moved, (base_state, (count + is_due, [mean + share * (weight - mean) for mean, weight in pairs]))

    def evaluated(weights: Tensors, state: Any) -> Tensors:
        base_state, (count, means) = state
        pairs = zip(means, of_the_base(weights, base_state), strict=True)
        return [tf.where(count > 0, mean, weight) for mean, weight in pairs]

    return around(base, lambda weights: (tf.zeros([]), [tf.zeros_like(w) for w in weights]), update, evaluated)
