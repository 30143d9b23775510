"""Showing a network images of the size that it was made for."""

import functools
from collections.abc import Callable

import keras
import numpy as np
import tensorflow as tf

Shape = tuple[int, int, int]


def input_shape(model: keras.Model, given: Shape) -> Shape:
    """The shape of the images that `model` declares, with whatever it leaves open taken from `given`."""
    declared = tuple(model.inputs[0].shape[1:]) if getattr(model, "inputs", None) else ()
    if len(declared) != 3:
        return given
    height, width, channels = (size or usual for size, usual in zip(declared, given, strict=True))
    return height, width, channels


def resizer(source: Shape, target: Shape) -> Callable[[tf.Tensor], tf.Tensor]:
    """Bilinear resizing that averages when it shrinks, as Pillow's does. Grey images get as many channels as needed.

    It is two matrix products, since XLA cannot compile TensorFlow's own op for this.
    """
    if source == target:
        return lambda images: images
    rows, columns = (_interpolation(old, new) for old, new in zip(source[:2], target[:2], strict=True))

    def resize(images: tf.Tensor) -> tf.Tensor:
        images = tf.einsum("nyxc,Yy->nYxc", tf.cast(images, tf.float32), rows)
        images = tf.einsum("nyxc,Xx->nyXc", images, columns)
        return tf.tile(images, [1, 1, 1, target[2]]) if source[2] == 1 else images

    return resize


@functools.cache
def _interpolation(old: int, new: int) -> np.ndarray:
    with tf.init_scope():
        return tf.image.resize(np.eye(old, dtype=np.float32)[..., None], (new, old), antialias=True).numpy()[..., 0]
