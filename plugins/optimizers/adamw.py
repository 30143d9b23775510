from typing import NamedTuple

import tensorflow as tf

from framework import Fraction, Optimizer, Positive, Tensors, Update, register


class Moments(NamedTuple):
    # 1 - beta^t for each average. It is state, so that updates skipped under float16 do not count.
    mass: tf.Tensor
    first: Tensors
    second: Tensors


@register("optimizer")
def adamw(*, beta1: Fraction = 0.9, beta2: Fraction = 0.999, epsilon: Positive = 1e-8) -> Optimizer:
    """Adam with decoupled weight decay.

    Loshchilov and Hutter, arXiv:1711.05101. With m and v the bias-corrected averages of g and g^2:

        w -= lr * (m / (sqrt(v) + epsilon) + weight_decay * w)
    """

    def init(weights: Tensors) -> Moments:
        zeros = [tf.zeros_like(weight) for weight in weights]
        return Moments(tf.zeros([2]), zeros, zeros)

    def update(weights: Tensors, gradients: Tensors, state: Moments, now: Update) -> tuple[Tensors, Moments]:
        mass = state.mass * [beta1, beta2] + [1 - beta1, 1 - beta2]
        first = [beta1 * m + (1 - beta1) * g for m, g in zip(state.first, gradients, strict=True)]
        second = [beta2 * v + (1 - beta2) * tf.square(g) for v, g in zip(state.second, gradients, strict=True)]
        first_mass, second_mass = tf.unstack(mass)
        moved = [
            w - now.learning_rate * (m / first_mass / (tf.sqrt(v / second_mass) + epsilon) + decay * w)
            for w, m, v, decay in zip(weights, first, second, now.weight_decay, strict=True)
        ]
        return moved, Moments(mass, first, second)

    return Optimizer(init, update)
