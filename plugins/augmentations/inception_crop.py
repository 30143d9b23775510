import math
from typing import Annotated

import tensorflow as tf

from framework import Augmentation, Dataset, Draws, Probability, Range, decode_window, image_size, register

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

    def size_of(image: tf.Tensor) -> tf.Tensor:
        return image_size(image) if image.dtype == tf.string else tf.shape(image)[:2]

    def cut(image: tf.Tensor, window: tf.Tensor, mirrored: tf.Tensor) -> tf.Tensor:
        if image.dtype == tf.string:
            view = decode_window(image, window, shape, dataset.reading.antialias)
        else:
            view = tf.image.resize(tf.image.crop_to_bounding_box(image, *tf.unstack(window)), shape[:2])
        return tf.cond(mirrored, lambda: tf.reverse(view, [1]), lambda: view)

    def apply(images: tf.Tensor, draws: Draws) -> tf.Tensor:
        sizes = tf.map_fn(size_of, images, fn_output_signature=tf.int32)
        # A window is stretched about as much as evaluation stretches the image.
        aspect = tf.cast(sizes[:, 1:] / sizes[:, :1], tf.float32) if is_squeezed else shape[1] / shape[0]
        windows = random_windows(sizes, draws, min_area, aspect)
        images = tf.map_fn(
            lambda arguments: cut(*arguments),
            (images, windows, draws.uniform() < (0.5 if flip else 0.0)),
            fn_output_signature=tf.TensorSpec(shape),
            parallel_iterations=32,
        )
        images = jitter(images, draws, (brightness, contrast, saturation))
        return randaugment(images, draws, randaugment_operations, randaugment_magnitude)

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
