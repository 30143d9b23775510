import math
from typing import Annotated

import tensorflow as tf

from framework import (
    Augmentation,
    Dataset,
    Draws,
    Probability,
    Range,
    as_bytes,
    decode_window,
    image_size,
    map_images,
    register,
)

from ._colour import jitter
from ._randaugment import Magnitude, Operations, randaugment

ATTEMPTS = 10
MAX_LOG_ASPECT = math.log(4 / 3)


@register("augmentation")
def inception_crop(
    dataset: Dataset,
    *,
    min_area: Annotated[float, Range(above=0, at_most=1)] = 0.08,
    flip: bool = True,
    brightness: Probability = 0.0,
    contrast: Probability = 0.0,
    saturation: Probability = 0.0,
    randaugment_operations: Operations = 0,
    randaugment_magnitude: Magnitude = 9.0,
) -> Augmentation:
    """A window of random area and shape, resized and flipped. Of a JPEG, only the window is decoded.

    Szegedy et al., arXiv:1409.4842: from `min_area` to all of the image, with 3/4 to 4/3 of the view's aspect.
    """
    shape, is_squeezed = dataset.image_shape, dataset.reading.crop == "whole"

    def sizes_of(images: tf.Tensor) -> tf.Tensor:
        if images.dtype == tf.string:
            return tf.map_fn(image_size, images, fn_output_signature=tf.int32)
        return tf.repeat([tf.shape(images)[1:3]], tf.shape(images)[0], 0)

    def cut(image: tf.Tensor, window: tf.Tensor, mirrored: tf.Tensor) -> tf.Tensor:
        if image.dtype == tf.string:
            view = decode_window(image, window, shape, dataset.reading.antialias, dataset.reading.interpolation)
        else:
            top, left, height, width = tf.unstack(window)
            view = tf.image.resize(tf.slice(image, [top, left, 0], [height, width, shape[2]]), shape[:2])
        view = as_bytes(view, image)
        return tf.cond(mirrored, lambda: tf.reverse(view, [1]), lambda: view)

    def apply(images: tf.Tensor, draws: Draws) -> tf.Tensor:
        images = as_bytes(images)
        sizes = sizes_of(images)
        # A window is stretched about as much as evaluation stretches the image.
        aspect = tf.cast(sizes[:, 1:] / sizes[:, :1], tf.float32) if is_squeezed else shape[1] / shape[0]
        windows = random_windows(sizes, draws, min_area, aspect)
        views = map_images(cut, images, windows, draws.uniform() < (0.5 if flip else 0.0))
        views = jitter(tf.cast(views, tf.float32), draws, (brightness, contrast, saturation))
        views = randaugment(views, draws, randaugment_operations, randaugment_magnitude)
        return tf.cast(as_bytes(views, images), tf.float32)

    return Augmentation(apply, decodes=True)


def random_windows(sizes: tf.Tensor, draws: Draws, min_area: float, aspect: tf.Tensor | float = 1.0) -> tf.Tensor:
    """[top, left, height, width] for images of `sizes` [n, 2]: the first attempt that fits, or the largest that can."""
    sizes = tf.cast(sizes, tf.float32)
    areas = draws.uniform(ATTEMPTS, low=min_area) * tf.reduce_prod(sizes, 1, keepdims=True)
    aspects = aspect * tf.exp(draws.uniform(ATTEMPTS, low=-MAX_LOG_ASPECT, high=MAX_LOG_ASPECT))
    attempts = tf.sqrt(tf.stack([areas / aspects, areas * aspects], -1))
    largest = tf.minimum(sizes, tf.concat([sizes[:, 1:] / aspect, sizes[:, :1] * aspect], 1) * 4 / 3)
    extents = tf.maximum(tf.round(tf.concat([attempts, largest[:, None]], 1)), 1.0)
    fits = tf.cast(tf.reduce_all(extents <= sizes[:, None], -1), tf.int32)
    extent = tf.gather(extents, tf.argmax(fits * tf.range(ATTEMPTS + 1, 0, -1), 1), batch_dims=1)
    corner = tf.minimum(tf.floor(draws.uniform(2) * (sizes - extent + 1)), sizes - extent)
    return tf.cast(tf.concat([corner, extent], 1), tf.int32)
