"""What the optimizers share that keep a state of their own beside their base's."""

import dataclasses
from collections.abc import Callable
from typing import Any

from framework import GradientAt, InputError, Optimizer, Tensors, Update


def around(
    base: Optimizer,
    init: Callable[[Tensors], Any],
    update: Callable[[Tensors, Tensors, Any, Update], tuple[Tensors, Any]],
    evaluated: Callable[[Tensors, Any], Tensors] | None = None,
) -> Optimizer:
    """An optimizer whose state is the pair of its base's and what `init` gives."""

    def gradient(gradient_at: GradientAt, weights: Tensors) -> Tensors:
        return base.gradient(dataclasses.replace(gradient_at, state=gradient_at.state[0]), weights)

    return dataclasses.replace(
        base,
        init=lambda weights: (base.init(weights), init(weights)),
        update=update,
        gradient=gradient,
        evaluated=evaluated,
    )


def refuse_averaging(base: Optimizer, name: str) -> None:
    """For a wrapper that moves the weights elsewhere than its base has, which the base's average would not follow."""
    if base.evaluated:
        raise InputError(
            f"{name} cannot wrap an optimizer that averages its weights. Make {name} the base of that one."
        )
