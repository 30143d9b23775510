import tensorflow as tf

from framework import Fraction, Optimizer, Tensors, Update, register


@register("optimizer")
def sgd(*, momentum: Fraction = 0.9, nesterov: bool = False) -> Optimizer:
    """PyTorch's SGD: the learning rate stays outside the velocity, so a change takes full effect at once.

    With g = gradient + weight_decay * w: v = momentum * v + g, then w -= lr * v, or w -= lr * (g + momentum * v) with
    `nesterov`.
    """

    def update(weights: Tensors, gradients: Tensors, velocities: Tensors, now: Update) -> tuple[Tensors, Tensors]:
        moved, new_velocities = [], []
        for weight, gradient, velocity, decay in zip(weights, gradients, velocities, now.weight_decay, strict=True):
            slope = gradient + decay * weight
            velocity = momentum * velocity + slope
            moved.append(weight - now.learning_rate * (slope + momentum * velocity if nesterov else velocity))
            new_velocities.append(velocity)
        return moved, new_velocities

    return Optimizer(lambda weights: [tf.zeros_like(weight) for weight in weights], update)
