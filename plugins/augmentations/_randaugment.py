"""RandAugment (Cubuk et al., arXiv:1909.13719) on a batch, each image with operations of its own.

An operation takes float images from 0 to 255 and a signed level for each, from -1 to 1.
"""

import math
from collections.abc import Callable
from typing import Annotated

import tensorflow as tf

from framework import Draws, Range

from . import _colour

MAX_MAGNITUDE = 30
Operations = Annotated[int, Range(at_least=0, at_most=10)]
Magnitude = Annotated[float, Range(at_least=0, at_most=MAX_MAGNITUDE)]
Operation = Callable[[tf.Tensor, tf.Tensor], tf.Tensor]


def randaugment(images: tf.Tensor, draws: Draws, operations: int, magnitude: float) -> tf.Tensor:
    for _ in range(operations):
        choices = draws.integers(below=len(OPERATIONS))
        levels = tf.where(draws.uniform() < 0.5, -1.0, 1.0) * (magnitude / MAX_MAGNITUDE)
        rows = tf.dynamic_partition(tf.range(images.shape[0]), choices, len(OPERATIONS))
        results = [
            operation(tf.gather(images, own), tf.gather(levels, own))
            for operation, own in zip(OPERATIONS.values(), rows, strict=True)
        ]
        images = tf.ensure_shape(tf.dynamic_stitch(rows, results), images.shape)
    return images


def _autocontrast(images: tf.Tensor, _levels: tf.Tensor) -> tf.Tensor:
    low, high = tf.reduce_min(images, [1, 2], keepdims=True), tf.reduce_max(images, [1, 2], keepdims=True)
    return tf.where(high > low, (images - low) / tf.maximum(high - low, 1e-6) * 255, images)


def _equalize(images: tf.Tensor, _levels: tf.Tensor) -> tf.Tensor:
    """Flattens each channel's histogram by Pillow's rule."""
    _, height, width, channels = images.shape
    planes = tf.reshape(tf.cast(tf.round(tf.transpose(images, [0, 3, 1, 2])), tf.int32), [-1, height * width])
    bins = planes + 256 * tf.range(tf.shape(planes)[0])[:, None]
    counts = tf.reshape(tf.math.unsorted_segment_sum(tf.ones_like(bins), bins, 256 * tf.shape(planes)[0]), [-1, 256])
    step = tf.reduce_sum(tf.cast(planes < tf.reduce_max(planes, 1, keepdims=True), tf.int32), 1, keepdims=True) // 255
    table = tf.minimum((tf.cumsum(counts, 1, exclusive=True) + step // 2) // tf.maximum(step, 1), 255)
    planes = tf.where(step > 0, tf.gather(tf.reshape(table, [-1]), bins), planes)
    return tf.transpose(tf.reshape(tf.cast(planes, tf.float32), [-1, channels, height, width]), [0, 2, 3, 1])


def _solarize(images: tf.Tensor, levels: tf.Tensor) -> tf.Tensor:
    return tf.where(images >= 256 * (1 - tf.abs(levels))[:, None, None, None], 255 - images, images)


def _posterize(images: tf.Tensor, levels: tf.Tensor) -> tf.Tensor:
    step = 2 ** tf.round(4 * tf.abs(levels))[:, None, None, None]
    return tf.floor(tf.round(images) / step) * step


def _sharpness(images: tf.Tensor, factors: tf.Tensor) -> tf.Tensor:
    _, height, width, _ = images.shape
    padded = tf.pad(images, [[0, 0], [1, 1], [1, 1], [0, 0]], "SYMMETRIC")
    around = tf.add_n([padded[:, y : y + height, x : x + width] for y in range(3) for x in range(3)])
    return _colour.blend(images, (around + 4 * images) / 13, factors)


def _by_factor(change: Operation) -> Operation:
    return lambda images, levels: change(images, 1 + 0.9 * levels)


def _affine(matrix: Callable[[tf.Tensor], list[tf.Tensor | float]]) -> Operation:
    """`matrix(levels)` is [a, b, dx, c, d, dy]: a pixel's source, about the centre, with dx and dy in image sizes."""

    def operation(images: tf.Tensor, levels: tf.Tensor) -> tf.Tensor:
        _, height, width, _ = images.shape
        zero, x, y = tf.zeros_like(levels), (width - 1) / 2, (height - 1) / 2
        a, b, dx, c, d, dy = (entry + zero for entry in matrix(levels))
        transforms = [a, b, x - a * x - b * y + dx * width, c, d, y - c * x - d * y + dy * height, zero, zero]
        moved = tf.raw_ops.ImageProjectiveTransformV3(
            images=images,
            transforms=tf.stack(transforms, 1),
            output_shape=[height, width],
            fill_value=128.0,
            interpolation="NEAREST",
        )
        return tf.ensure_shape(moved, images.shape)

    return operation


def _rotation(levels: tf.Tensor) -> list[tf.Tensor | float]:
    cos, sin = tf.cos(levels * math.radians(30)), tf.sin(levels * math.radians(30))
    return [cos, -sin, 0, sin, cos, 0]


OPERATIONS: dict[str, Operation] = {
    "identity": lambda images, _: images,
    "autocontrast": _autocontrast,
    "equalize": _equalize,
    "solarize": _solarize,
    "posterize": _posterize,
    "saturation": _by_factor(_colour.saturation),
    "contrast": _by_factor(_colour.contrast),
    "brightness": _by_factor(_colour.brightness),
    "sharpness": _by_factor(_sharpness),
    "rotate": _affine(_rotation),
    "shear_x": _affine(lambda levels: [1, 0.3 * levels, 0, 0, 1, 0]),
    "shear_y": _affine(lambda levels: [1, 0, 0, 0.3 * levels, 1, 0]),
    "translate_x": _affine(lambda levels: [1, 0, 0.45 * levels, 0, 1, 0]),
    "translate_y": _affine(lambda levels: [1, 0, 0, 0, 1, 0.45 * levels]),
}
