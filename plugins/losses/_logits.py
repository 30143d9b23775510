"""What the losses on logits share."""

import tensorflow as tf


def softened(logits: tf.Tensor, temperature: float, standardise: bool) -> tf.Tensor:
    """Logits over the temperature. `standardise` first gives them mean 0 and sample deviation 1."""
    if standardise:
        logits -= tf.reduce_mean(logits, -1, keepdims=True)
        variance = tf.reduce_sum(tf.square(logits), -1, keepdims=True) / max(logits.shape[-1] - 1, 1)
        logits *= tf.math.rsqrt(variance + 1e-7)
    return logits / temperature
