"""Decoding image files. The graph knows JPEG, which it crops as it decodes, and PNG; the host converts the rest."""

import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from ..base.errors import InputError
from ..contracts import Dataset, Reading, Split
from . import pixels
from .jpeg import is_garbled
from .pixels import CORRUPT, JPEG, MAX_PIXELS, PNG, TOO_LARGE, BadImageError

CONVERTING_THREADS = min(8, os.cpu_count() or 1)


class ImageFacts(NamedTuple):
    """What a dataset's index can remember of an image file."""

    # Why it cannot be decoded, or None.
    problem: str | None = None
    # See `Split.as_stored`.
    as_stored: bool = True
    rotated: bool = False
    # Whether it is laid on white or black, since dropping alpha would hide it.
    backed: bool = False
    # Whether it has samples of 16 bits.
    deep: bool = False
    # The highest sample, or 0 if all pixels are the same. It is -1 for a plain JPEG or PNG, which is not measured.
    peak: int = -1
    # Its width over its height, once it is upright.
    aspect: float = 1.0
    # Whether the problem is one that decoders pass over, and fill in.
    garbled: bool = False


def image_size(image: tf.Tensor) -> tf.Tensor:
    """The height and width of an encoded image, from its header."""
    size = tf.cond(_is_jpeg(image), lambda: tf.io.extract_jpeg_shape(image)[:2], lambda: _png_size(image))
    with tf.control_dependencies([tf.Assert(tf.reduce_prod(tf.cast(size, tf.int64)) <= MAX_PIXELS, [TOO_LARGE])]):
        return tf.ensure_shape(tf.identity(size), [2])


def decode_window(
    image: tf.Tensor, window: tf.Tensor, shape: tuple[int, int, int], antialias: bool = True
) -> tf.Tensor:
    """The `window` [top, left, height, width] of an encoded image, resized to `shape`, as float32."""

    def from_png() -> tf.Tensor:
        return tf.image.crop_to_bounding_box(tf.io.decode_png(image, shape[2]), *tf.unstack(window, 4))

    cut = tf.cond(_is_jpeg(image), lambda: tf.io.decode_and_crop_jpeg(image, window, shape[2]), from_png)
    resize = functools.partial(tf.image.resize, cut, shape[:2])
    averages = antialias & tf.reduce_any(window[2:] > shape[:2])  # It is slower, and changes nothing in an enlargement.
    return tf.ensure_shape(tf.cond(averages, lambda: resize(antialias=True), resize), shape)


def as_evaluated(dataset: Dataset, images: tf.Tensor) -> tf.Tensor:
    """The pixels that evaluation sees of a batch of images, whether or not they are encoded."""
    is_encoded = images.dtype == tf.string
    return centre_crop(images, dataset.image_shape, dataset.reading, dataset.whole_size) if is_encoded else images


def centre_crop(
    images: tf.Tensor,
    shape: tuple[int, int, int],
    reading: Reading = Reading(),  # noqa: B008
    whole_size: tuple[int, int] | None = None,
) -> tf.Tensor:
    """Encoded images as evaluation sees them: their centres, or all of one that already has the right size."""

    def crop(image: tf.Tensor) -> tf.Tensor:
        size = image_size(image)
        if reading.crop == "whole":
            return decode_window(image, tf.concat([[0, 0], size], 0), shape, reading.antialias)
        scale = reading.crop * tf.reduce_min(tf.cast(size, tf.float32) / shape[:2])
        extent = tf.maximum(tf.cast(tf.round(scale * shape[:2]), tf.int32), 1)
        extent = tf.where(tf.reduce_all(size == (whole_size or shape[:2])), size, extent)
        return decode_window(image, tf.concat([(size - extent) // 2, extent], 0), shape, reading.antialias)

    return tf.map_fn(crop, images, fn_output_signature=tf.TensorSpec(shape), parallel_iterations=32)


def process_images(split: Split, indices: np.ndarray, function: Callable[[np.ndarray], tf.Tensor]) -> tf.Tensor:
    """`function(images)` for these examples. If one does not decode, the error says which."""
    images = split.read(indices)
    if not split.encoded:
        return function(images)
    try:
        return function(_for_the_graph(split, indices, images))
    except (tf.errors.OpError, BadImageError):
        for index, image in zip(indices, images, strict=True):
            if problem := image_problem(image):
                raise InputError(
                    f"{split.describe(int(index))} cannot be decoded: {problem}. Replace or remove it, "
                    "or use the dataset's option to skip bad images."
                ) from None
        raise


def image_problem(image: bytes) -> str | None:
    """Why the whole of an image file cannot be decoded, or None if it can."""
    return inspect_image(image).problem


def inspect_image(image: bytes, thorough: bool = True) -> ImageFacts:
    """Unless `thorough`, a plain JPEG or PNG that ends as it should is not decoded in full."""
    try:
        header = pixels.read_header(image)
    except BadImageError as error:
        return ImageFacts(_graph_problem(image) if image.startswith((JPEG, PNG)) else str(error))
    if header.plain:
        ends_well = image.endswith(b"\xff\xd9") if image.startswith(JPEG) else image[-8:-4] == b"IEND"
        facts = ImageFacts(_graph_problem(image) if thorough or not ends_well else None, aspect=header.aspect)
    else:
        try:
            values, as_stored, backed = pixels.read_picture(image)
        except BadImageError as error:
            return ImageFacts(str(error))
        peak, (height, width, _) = 0 if (values == values[0, 0]).all() else int(values.max()), values.shape
        problem = _graph_problem(image) if as_stored and thorough else None
        facts = ImageFacts(problem, as_stored, header.rotated, backed, values.dtype == np.uint16, peak, width / height)
    if not facts.problem and image.startswith(JPEG) and is_garbled(image):
        return facts._replace(problem="its data is truncated or zeroed in part", garbled=True)
    return facts


def _for_the_graph(split: Split, indices: np.ndarray, images: np.ndarray) -> np.ndarray:
    images = np.array(images, object)
    if split.as_stored is None:
        pending = np.flatnonzero([pixels.may_need_converting(image) for image in images])
    else:
        pending = np.flatnonzero(~split.as_stored[indices])
    if len(pending):
        with ThreadPoolExecutor(CONVERTING_THREADS) as pool:
            converted = pool.map(lambda image: pixels.convert(image, split.bit_depth), images[pending])
            images[pending] = np.array(list(converted), object)
    return images


def _graph_problem(image: bytes) -> str | None:
    try:
        size = tf.io.extract_jpeg_shape(image) if image.startswith(JPEG) else _png_size(image)
        height, width = size.numpy()[:2].tolist()
        if height * width > MAX_PIXELS:
            return f"{TOO_LARGE}, with {width} x {height}"
        tf.io.decode_image(image, channels=3)
    except (tf.errors.OpError, ValueError):
        return CORRUPT
    return None


def _is_jpeg(image: tf.Tensor) -> tf.Tensor:
    return tf.strings.substr(image, 0, len(JPEG)) == JPEG


def _png_size(image: tf.Tensor) -> tf.Tensor:
    return tf.io.decode_raw(tf.strings.substr(image, 16, 8), tf.int32, little_endian=False)[::-1]
