"""The contract of optimizers."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from .draws import HookDraws
from .plan import Tensors


@dataclass(frozen=True)
class Update:
    """The circumstances of one update."""

    # Updates done so far, as a float32.
    step: tf.Tensor
    learning_rate: tf.Tensor
    # The coefficient of each weight, which is 0 for those left out.
    weight_decay: Sequence[float]
    # In `update`: the gradient of each of the optimizer's `parts`, and as "rest" what they leave of the whole. A weight
    # that a part does not reach has None.
    parts: Mapping[str, Sequence[tf.Tensor | None]] = field(default_factory=dict)


@dataclass(frozen=True)
class GradientAt:
    """The first argument of a gradient hook: call it with weights for the gradient of one micro-batch's loss there.

    Metrics, moving statistics and the loss's proposals come from the first call. To hand a wrapped optimizer another
    `state` or `when`, use `dataclasses.replace`.
    """

    _take: Callable[[Tensors, tf.Tensor | None], Tensors]
    now: Update
    # As the step began: the state of `init` and `update`, and the optimizer's `statistics`.
    state: Any
    statistics: Mapping[str, Any]
    # `propose(name, value)` gives the next value of `statistics[name]`. The micro-batches' proposals are averaged.
    propose: Callable[[str, Any], None]
    # Random numbers, such as `draws.normal(*weight.shape)`, that a resume and another hardware split reproduce.
    draws: HookDraws
    # A condition on every call, besides that call's own.
    when: tf.Tensor | None = None

    def __call__(self, weights: Tensors, when: tf.Tensor | None = None) -> Tensors:
        """Unless the boolean `when` holds, the pass is skipped and the gradient is zero. The first is never skipped."""
        conditions = [each for each in (self.when, when) if each is not None]
        with tf.device("CPU:0"):  # It is the host that chooses a branch.
            when = tf.reduce_all(conditions) if conditions else None
        return self._take(weights, when)


def _plain_gradient(gradient_at: GradientAt, weights: Tensors) -> Tensors:
    return gradient_at(weights)


def _no_statistics(weights: Tensors) -> Mapping[str, Any]:
    return {}


@dataclass(frozen=True)
class Optimizer:
    """Pure functions over lists of tensors. The state, and each of the statistics, is any nest of float32 tensors.

    `init(weights)` gives the first state, and `update(weights, gradients, state, update)` the next weights and state.
    `gradient(gradient_at, weights)` takes one micro-batch's gradient, and may call `gradient_at` several times.
    `statistics(weights)` gives the first values, by name, of what that hook carries from step to step.

    `parts` groups terms of the loss, as in {"task": ["ce"]}, and `update` then gets each group's share of the gradient
    from the hook's last pass. A name also covers the terms that end in it, such as `first.ce` and `peer_ce`.
    `evaluated(weights, state)` gives the weights that are evaluated and exported, if those are not the trained ones.
    """

    init: Callable[[Tensors], Any]
    update: Callable[[Tensors, Tensors, Any, Update], tuple[Tensors, Any]]
    gradient: Callable[[GradientAt, Tensors], Tensors] = _plain_gradient
    statistics: Callable[[Tensors], Mapping[str, Any]] = _no_statistics
    parts: Mapping[str, Sequence[str]] = field(default_factory=dict)
    evaluated: Callable[[Tensors, Any], Tensors] | None = None
