from framework import Fraction, Optimizer, register

from ._momentum import momentum_optimizer


@register("optimizer")
def nesterov(*, momentum: Fraction = 0.9) -> Optimizer:
    """SGD with Nesterov momentum, and weight decay as an L2 term.

    With g = gradient + weight_decay * w: v = momentum * v - lr * g, then w += momentum * v - lr * g.
    """
    return momentum_optimizer(lambda _: momentum, nesterov=True)
