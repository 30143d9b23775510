from typing import Annotated, Any, NamedTuple

import tensorflow as tf

from framework import InputError, Optimizer, Range, Section, Tensors, Update, register

from ._vectors import plus
from ._wrapping import around
from .sgd import sgd


class State(NamedTuple):
    # The sum of the weights that the iterates have in the average.
    total: tf.Tensor
    highest_rate: tf.Tensor
    z: Tensors


@register("optimizer")
def schedule_free(
    *,
    momentum: Annotated[float, Range(above=0, below=1)] = 0.9,
    base: Annotated[Optimizer | None, Section("optimizer", adopts=False)] = None,
) -> Optimizer:
    """Schedule-free learning: an average of the iterates takes the place of a decaying learning rate.

    Defazio et al., arXiv:2405.15682. Gradients and weight decay are taken at y, and x is evaluated and exported:

        z += the base's step from y
        x += c * (z - x),  with c = (highest rate so far)^2 / its sum over the steps
        y  = momentum * x + (1 - momentum) * z

    Use the schedule `constant`, with a warm-up. Without a `base` this is the authors' SGD, and with `adamw` at a
    `beta1` of 0 it is their AdamW.
    """
    inner = base or sgd(momentum=0.0)
    if inner.evaluated:
        raise InputError("schedule_free cannot wrap an optimizer that averages its weights. Put swa around it instead.")

    def update(y: Tensors, gradients: Tensors, state: Any, now: Update) -> tuple[Tensors, Any]:
        base_state, (total, highest, z) = state
        moved, base_state = inner.update(y, gradients, base_state, now)
        highest = tf.maximum(highest, now.learning_rate)
        total += highest**2
        c, step = tf.math.divide_no_nan(highest**2, total), plus(moved, -1, y)
        y = plus(plus(y, c, plus(z, -1, y)), 1 - momentum * (1 - c), step)
        return y, (base_state, State(total, highest, plus(z, 1, step)))

    def evaluated(y: Tensors, state: Any) -> Tensors:
        return plus(y, 1 - 1 / momentum, plus(state[1].z, -1, y))

    return around(inner, lambda weights: State(tf.zeros([]), tf.zeros([]), list(weights)), update, evaluated)
