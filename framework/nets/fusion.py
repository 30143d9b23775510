"""Layers of many small operations as one loop, which reads and writes memory once. XLA compiles these alone."""

import functools
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from .convolutions import runs_op_by_op

COMPOUND_ACTIVATIONS = (keras.activations.gelu, keras.activations.silu, keras.activations.hard_silu)
# A smaller tensor stays in the cache, and does not repay the compiling.
_FEWEST_NUMBERS = 2**18


def fused_activation(layer: Any, inputs: tf.Tensor) -> tf.Tensor:
    return _fused(layer.activation)(inputs) if _gains(inputs) else layer.activation(inputs)


def fused_layer_norm(layer: Any, inputs: tf.Tensor) -> tf.Tensor:
    is_plain = layer.scale and layer.center and not layer.rms_scaling and layer.axis in ([-1], [inputs.shape.rank - 1])
    if not (is_plain and _gains(inputs)):
        return type(layer).call(layer, inputs)
    operands = map(tf.convert_to_tensor, (inputs, layer.gamma.value, layer.beta.value, float(layer.epsilon)))
    return tf.cast(_fused(_layer_norm)(*operands), layer.compute_dtype)


def _layer_norm(inputs: tf.Tensor, gamma: tf.Tensor, beta: tf.Tensor, epsilon: tf.Tensor) -> tf.Tensor:
    centred = inputs - tf.reduce_mean(inputs, -1, True)
    return (
        centred * tf.math.rsqrt(tf.reduce_mean(centred * centred, -1, True) + tf.stop_gradient(epsilon)) * gamma + beta
    )


def _gains(inputs: tf.Tensor) -> bool:
    return runs_op_by_op(inputs) and inputs.dtype == tf.float32 and inputs.shape.num_elements() >= _FEWEST_NUMBERS


@functools.cache
def _fused(function: Callable[..., tf.Tensor]) -> Callable[..., tf.Tensor]:
    """The backward pass computes the steps in between again, which is cheaper than reading them."""
    compiled = tf.function(jit_compile=True, autograph=False)
    forward = compiled(function)
    backward = compiled(
        lambda given, slopes: tf.gradients(function(*given), given, slopes, unconnected_gradients="zero")
    )
    return tf.custom_gradient(lambda *given: (forward(*given), lambda slopes: backward(list(given), slopes)))
