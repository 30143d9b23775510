"""Momentum in the form of Sutskever et al. (ICML 2013), with the rate inside the velocity."""

from collections.abc import Callable

import tensorflow as tf

from framework import Optimizer, Tensors, Update


def momentum_optimizer(momentum_at: Callable[[tf.Tensor], tf.Tensor | float], nesterov: bool) -> Optimizer:
    """With g = gradient + decay * w: v = mu[t] * v - lr * g, then w += mu[t+1] * v - lr * g, or plainly w += v."""

    def update(weights: Tensors, gradients: Tensors, velocities: Tensors, now: Update) -> tuple[Tensors, Tensors]:
        current, upcoming = momentum_at(now.step), momentum_at(now.step + 1)
        moved, new_velocities = [], []
        for weight, gradient, velocity, decay in zip(weights, gradients, velocities, now.weight_decay, strict=True):
            descent = now.learning_rate * (gradient + decay * weight)
            velocity = current * velocity - descent
            moved.append(weight + (upcoming * velocity - descent if nesterov else velocity))
            new_velocities.append(velocity)
        return moved, new_velocities

    return Optimizer(lambda weights: [tf.zeros_like(weight) for weight in weights], update)
