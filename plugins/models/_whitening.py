"""A frozen first convolution that whitens the small patches of the training images."""

import math

import keras
import numpy as np
import tensorflow as tf

from framework import Dataset
from framework.internal import centre_crop, process_images

MAX_IMAGES, MAX_VALUES, IMAGES_AT_ONCE = 5000, 20_000_000, 100
# Added to each variance, so that directions in which images hardly vary are not blown up.
EPSILON = 5e-4


def whitened(x: keras.KerasTensor, dataset: Dataset, rows: np.ndarray, size: int, name: str) -> keras.KerasTensor:
    """`x` is the pixels, normalised. Each principal direction comes with its negative, so an activation loses none."""
    variances, directions = np.linalg.eigh(_second_moments(dataset, rows, size))
    # An eigenvector's sign is the library's choice, and must not differ between machines.
    directions *= np.sign(np.linspace(1, 2, len(directions)) ** 2 @ directions)
    kernel = (directions / np.sqrt(variances + EPSILON)).reshape(size, size, x.shape[-1], -1)
    layer = keras.layers.Conv2D(2 * kernel.shape[-1], size, use_bias=False, trainable=False, name=name)
    outputs = layer(x)
    layer.kernel.assign(np.concatenate([kernel, -kernel], -1))
    return outputs


def _second_moments(dataset: Dataset, rows: np.ndarray, size: int) -> np.ndarray:
    split, count = dataset.train, max(min(MAX_IMAGES, MAX_VALUES // math.prod(dataset.image_shape)), 1)
    # Spread over the rows, which may be stored by class.
    rows = rows[np.unique(np.linspace(0, len(rows) - 1, count).astype(int))]

    def pixels(images: np.ndarray) -> np.ndarray:
        return centre_crop(tf.constant(images), dataset.image_shape).numpy() if split.encoded else images

    moments = []
    for start in range(0, len(rows), IMAGES_AT_ONCE):
        batch = rows[start : start + IMAGES_AT_ONCE]
        images = (process_images(split, batch, pixels) - np.array(dataset.mean)) / dataset.deviation
        windows = np.lib.stride_tricks.sliding_window_view(images, (size, size), (1, 2))
        patches = np.moveaxis(windows, 3, -1).reshape(-1, size * size * images.shape[-1])
        moments.append(patches.T @ patches / len(patches) * len(batch))
    return np.sum(moments, 0) / len(rows)
