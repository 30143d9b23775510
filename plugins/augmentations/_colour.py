"""Colour changes of float images from 0 to 255, each image with a factor of its own. A factor of 1 changes nothing."""

import tensorflow as tf

from framework import Draws


def blend(images: tf.Tensor, neutral: tf.Tensor | float, factors: tf.Tensor) -> tf.Tensor:
    return tf.clip_by_value(neutral + factors[:, None, None, None] * (images - neutral), 0.0, 255.0)


def grey(images: tf.Tensor) -> tf.Tensor:
    if images.shape[-1] != 3:
        return tf.reduce_mean(images, -1, keepdims=True)
    red, green, blue = tf.split(images, 3, -1)
    return 0.299 * red + 0.587 * green + 0.114 * blue


def brightness(images: tf.Tensor, factors: tf.Tensor) -> tf.Tensor:
    return blend(images, 0.0, factors)


def contrast(images: tf.Tensor, factors: tf.Tensor) -> tf.Tensor:
    return blend(images, tf.reduce_mean(grey(images), [1, 2], keepdims=True), factors)


def saturation(images: tf.Tensor, factors: tf.Tensor) -> tf.Tensor:
    return blend(images, grey(images), factors)


def jitter(images: tf.Tensor, draws: Draws, strengths: tuple[float, float, float]) -> tf.Tensor:
    """Scales brightness, contrast and saturation, each by a factor from 1 - strength to 1 + strength."""
    for change, strength in zip((brightness, contrast, saturation), strengths, strict=True):
        if strength:
            images = change(images, draws.uniform(low=1 - strength, high=1 + strength))
    return images
