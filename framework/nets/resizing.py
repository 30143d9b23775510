"""Showing a network images of the size that it was made for."""

import functools
from collections.abc import Callable

import keras
import numpy as np
import tensorflow as tf

from ..contracts.views import as_bytes

Shape = tuple[int, int, int]

# A byte times a multiple of 1 / WEIGHT_STEPS fits the 24 bits of float32, and so does a weighted mean of bytes.
WEIGHT_STEPS = 2**16


def input_shape(model: keras.Model, given: Shape) -> Shape:
    """The shape of the images that `model` declares, with whatever it leaves open taken from `given`."""
    declared = tuple(model.inputs[0].shape[1:]) if getattr(model, "inputs", None) else ()
    if len(declared) != 3:
        return given
    height, width, channels = (size or usual for size, usual in zip(declared, given, strict=True))
    return height, width, channels


def resizer(
    source: Shape, target: Shape, keep_bytes: bool = False, method: str = "bilinear"
) -> Callable[[tf.Tensor], tf.Tensor]:
    """Resizing that averages when it shrinks, as Pillow's does. Grey images get as many channels as needed.

    It is two matrix products, since XLA cannot compile TensorFlow's own op for this. The result is float32, but
    with `keep_bytes` uint8 images are rounded after each product, as in Pillow, and stay uint8.
    """
    if source == target:
        return lambda images: images
    rows, columns = (_interpolation(old, new, method) for old, new in zip(source[:2], target[:2], strict=True))

    def product(equation: str, images: tf.Tensor, weights: np.ndarray) -> tf.Tensor:
        if not (keep_bytes and images.dtype == tf.uint8):
            return tf.einsum(equation, tf.cast(images, tf.float32), weights)
        # The sums are exact, so neither the processor nor the size of the batch can tip a pixel's rounding.
        weights = np.round(weights * WEIGHT_STEPS) / WEIGHT_STEPS
        return as_bytes(tf.einsum(equation, tf.cast(images, tf.float32), weights), images)

    def resize(images: tf.Tensor) -> tf.Tensor:
        images = product("nyxc,Yy->nYxc", product("nyxc,Xx->nyXc", images, columns), rows)
        images = images if method == "bilinear" else tf.clip_by_value(images, 0, 255)
        return tf.tile(images, [1, 1, 1, target[2]]) if source[2] == 1 else images

    return resize


@functools.cache
def _interpolation(old: int, new: int, method: str) -> np.ndarray:
    with tf.init_scope():
        return tf.image.resize(np.eye(old, dtype=np.float32)[..., None], (new, old), method, antialias=True).numpy()[
            ..., 0
        ]
