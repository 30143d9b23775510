import dataclasses
import math
import re
from typing import Annotated, Any

import tensorflow as tf

from framework import (
    Count,
    Fraction,
    InputError,
    Network,
    NonNegative,
    Optimizer,
    Range,
    Section,
    Tensors,
    Update,
    register,
)
from framework.internal import heads_of

from ._wrapping import around, refuse_averaging

# Of the odd polynomial that each iteration applies to every singular value.
A, B, C = 3.4445, -4.7750, 2.0315
# Shapes do not tell: attention's biases, embeddings and class tokens are matrices too.
KERNEL = re.compile(r"kernel(#\d+)?$")
# These are [inputs, heads, size]. Any other kernel has its outputs on the last axis alone.
INTO_HEADS = re.compile(r"/(query|key|value)/kernel")


@register("optimizer")
def muon(
    student: Network,
    weight_names: list[str],
    *,
    momentum: Fraction = 0.95,
    iterations: Annotated[Count, Range(at_most=10)] = 5,
    normalise: bool = False,
    base_rate: NonNegative = 1.0,
    base: Annotated[Optimizer, Section("optimizer", "nesterov", adopts=False)],
) -> Optimizer:
    """Nesterov momentum whose update of each hidden kernel is made nearly orthogonal.

    Jordan et al., Muon, 2024. With the kernel as a matrix [inputs, outputs], and O a few Newton-Schulz iterations:

        v  = momentum * v + g
        w -= lr * (sqrt(max(1, outputs / inputs)) * O(g + momentum * v) + weight_decay * w)

    With `normalise`, as in airbench, w is scaled to a norm of sqrt(outputs) before it moves by -lr * O(...), and
    does not decay. A hidden kernel is a weight named `kernel`, other than a depthwise one, a head's and the last
    of a loss's module. The other weights are left to `base`, at `base_rate` times the learning rate. Every
    iteration multiplies the rounding errors in a gradient of low rank by 3.4, so hardware splits agree less closely.
    """
    refuse_averaging(base, "muon")
    kernels = [place for place, name in enumerate(weight_names) if KERNEL.search(name)]
    last_kernels = {_owner(weight_names[place]): place for place in kernels}
    if _has_frozen_classifier(student):
        last_kernels.pop("model", None)

    of_heads = {id(weight) for head in heads_of(student.model) if hasattr(head, "kernel") for weight in head.weights}
    spared = {place for place, weight in enumerate(student.model.trainable_weights) if id(weight) in of_heads}

    def hidden(weights: Tensors) -> list[int]:
        matrices = [place for place in kernels if len(weights[place].shape) > 1 and weights[place].shape[-1] > 1]
        return [place for place in matrices if place not in {*last_kernels.values(), *spared}]

    def init(weights: Tensors) -> Tensors:
        if not hidden(weights):
            raise InputError("the model has no hidden kernel to train, so muon would move none. Use its base alone.")
        return [tf.zeros_like(weights[place]) for place in hidden(weights)]

    def update(weights: Tensors, gradients: Tensors, state: Any, now: Update) -> tuple[Tensors, Any]:
        # The base gets every weight, so that its own names and hooks line up.
        scaled = dataclasses.replace(now, learning_rate=base_rate * now.learning_rate)
        moved, base_state = base.update(weights, gradients, state[0], scaled)
        moved, velocities = list(moved), []
        for place, velocity in zip(hidden(weights), state[1], strict=True):
            weight = weights[place]
            has_heads = len(weight.shape) == 3 and INTO_HEADS.search(weight_names[place])
            outputs = math.prod(weight.shape[-2 if has_heads else -1 :])
            velocities.append(momentum * velocity + gradients[place])
            matrix = tf.reshape(gradients[place] + momentum * velocities[-1], [-1, outputs])
            direction = tf.reshape(_orthogonalised(matrix, iterations), weight.shape)
            if normalise:
                weight = tf.math.divide_no_nan(math.sqrt(outputs) * weight, tf.norm(weight))
            else:
                direction = math.sqrt(max(1, outputs / matrix.shape[0])) * direction + now.weight_decay[place] * weight
            moved[place] = weight - now.learning_rate * direction
        return moved, (base_state, velocities)

    return around(base, init, update)


def _owner(weight_name: str) -> str:
    return "/".join(weight_name.split("/")[:2]) if weight_name.startswith("loss/") else "model"


def _has_frozen_classifier(student: Network) -> bool:
    kernels = [weight for weight in student.model.weights if KERNEL.search(weight.name)]
    return bool(kernels) and not any(weight is kernels[-1] for weight in student.model.trainable_weights)


def _orthogonalised(matrix: tf.Tensor, iterations: int) -> tf.Tensor:
    if matrix.shape[0] < matrix.shape[1]:  # The square products below are then the smaller ones.
        return tf.transpose(_orthogonalised(tf.transpose(matrix), iterations))
    x = matrix / (tf.norm(matrix) + 1e-7)
    for _ in range(iterations):
        gram = tf.matmul(x, x, transpose_a=True)
        x = A * x + x @ (B * gram + C * gram @ gram)
    return x
