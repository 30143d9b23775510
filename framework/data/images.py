"""Decoding image files. The graph knows JPEG, which it crops as it decodes, and PNG; the host converts the rest."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from ..base.errors import InputError
from ..base.scopes import MACHINE_DEPENDENT
from ..contracts import Dataset, Reading, Split
from ..contracts.datasets import Interpolation
from ..contracts.views import as_bytes
from . import pixels
from .jpeg import is_garbled
from .pixels import CORRUPT, JPEG, MAX_PIXELS, PNG, TOO_LARGE, BadImageError

MAX_COPIED_VALUES = 1 << 20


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
    image: tf.Tensor,
    window: tf.Tensor,
    shape: tuple[int, int, int],
    antialias: bool = True,
    interpolation: Interpolation = "bilinear",
) -> tf.Tensor:
    """The `window` [top, left, height, width] of an encoded image, resized to `shape`, as float32."""

    def from_png() -> tf.Tensor:
        return tf.image.crop_to_bounding_box(tf.io.decode_png(image, shape[2]), *tf.unstack(window, 4))

    cut = tf.cond(_is_jpeg(image), lambda: tf.io.decode_and_crop_jpeg(image, window, shape[2]), from_png)
    if interpolation == "bicubic":
        resized = _averaged(cut, shape, "bicubic") if antialias else tf.image.resize(cut, shape[:2], "bicubic")
        return tf.ensure_shape(tf.clip_by_value(resized, 0, 255), shape)
    averages = antialias & tf.reduce_any(window[2:] > shape[:2])  # It is slower, and changes nothing in an enlargement.
    return tf.ensure_shape(
        tf.cond(averages, lambda: _averaged(cut, shape), lambda: tf.image.resize(cut, shape[:2])), shape
    )


def as_evaluated(dataset: Dataset, images: tf.Tensor, rounded: bool = False) -> tf.Tensor:
    """The pixels that evaluation sees of a batch of images, whether or not they are encoded.

    With `rounded`, those of image files are whole values, as an augmentation receives them.
    """
    if images.dtype != tf.string:
        return images
    return centre_crop(images, dataset.image_shape, dataset.reading, dataset.whole_size, rounded)


def centre_crop(
    images: tf.Tensor,
    shape: tuple[int, int, int],
    reading: Reading = Reading(),  # noqa: B008
    whole_size: tuple[int, int] | None = None,
    rounded: bool = False,
) -> tf.Tensor:
    """Encoded images as evaluation sees them: their centres, or all of one that already has the right size.

    The result is float32. With `rounded`, it is a cast of bytes.
    """

    def window_in(size: tf.Tensor) -> tf.Tensor:
        if reading.crop == "whole":
            return tf.concat([[0, 0], size], 0)
        # Many extents end in a half. The order of these products decides their rounding, and so stored runs' scores.
        sides = np.array(shape[:2], np.float32)
        scale = tf.reduce_min(tf.cast(size, tf.float32) * (1 / sides))
        extent = tf.maximum(tf.cast(tf.round(scale * (np.float32(reading.crop) * sides)), tf.int32), 1)
        extent = tf.where(tf.reduce_all(size == (whole_size or shape[:2])), size, extent)
        return tf.concat([(size - extent) // 2, extent], 0)

    def crop(image: tf.Tensor) -> tf.Tensor:
        if reading.crop_mode == "window" or reading.crop == "whole":
            view = decode_window(image, window_in(image_size(image)), shape, reading.antialias, reading.interpolation)
        else:
            view = _resized_then_cut(image, shape, reading)
        return as_bytes(view, image) if rounded else view

    return tf.cast(map_images(crop, images), tf.float32)


def _resized_then_cut(image: tf.Tensor, shape: tuple[int, int, int], reading: Reading) -> tf.Tensor:
    size, least = image_size(image), np.int32(np.array(shape[:2]) / reading.crop + 1e-6)
    if reading.crop_mode == "squash":
        resized = tf.constant(least)
    else:
        binding = tf.argmax(least / tf.cast(size, tf.float64))
        resized = tf.maximum(size * tf.gather(least, binding) // tf.gather(size, binding), least)
    spare = resized - shape[:2]
    corner = spare // 2 if reading.crop_mode == "transformers" else tf.cast(tf.round(spare / 2), tf.int32)
    whole = tf.cond(
        _is_jpeg(image),
        lambda: tf.io.decode_jpeg(image, shape[2], dct_method="INTEGER_ACCURATE"),  # As Pillow decodes.
        lambda: tf.io.decode_png(image, shape[2]),
    )
    pixels = tf.image.resize(whole, resized, reading.interpolation, antialias=reading.antialias)
    return tf.ensure_shape(tf.clip_by_value(tf.slice(pixels, tf.pad(corner, [[0, 1]]), shape), 0, 255), shape)


def map_images(function: Callable[..., tf.Tensor], images: tf.Tensor, *arguments: tf.Tensor) -> tf.Tensor:
    """`function(image, *its arguments)` for each image, stacked. The results must have one static shape.

    It uses all the process's cores, and keeps each image on one. `tf.map_fn` would split every operation among all
    cores, which costs more than it gains, and would stack the results in a further pass.
    """
    batches = [tf.convert_to_tensor(each) for each in (images, *arguments)]
    specs = [tf.TensorSpec(each.shape[1:], each.dtype) for each in batches]
    traced = tf.function(function, autograph=False).get_concrete_function(*specs)
    (result,), count = traced.outputs, tf.shape(batches[0], tf.int64)[0]
    stacked = {"output_types": [result.dtype], "output_shapes": [[batches[0].shape[0], *result.shape]]}

    def run() -> tf.Tensor:
        # The operations are raw, since `get_single_element` applies none of the options that would ask for them.
        traced.add_to_graph()
        dataset = tf.raw_ops.MapAndBatchDataset(
            input_dataset=tf.raw_ops.TensorSliceDataset(
                components=batches, output_shapes=[each.shape for each in specs]
            ),
            f=traced,
            other_arguments=traced.captured_inputs,
            batch_size=count,
            # No core waits for its next image, and the step's own operations do not queue behind a whole batch.
            num_parallel_calls=tf.constant(2 * _usable_cores(), tf.int64, name=MACHINE_DEPENDENT),
            drop_remainder=True,
            preserve_cardinality=True,
            **stacked,
        )
        dataset = tf.raw_ops.MaxIntraOpParallelismDataset(input_dataset=dataset, max_intra_op_parallelism=1, **stacked)
        return tf.raw_ops.DatasetToSingleElement(dataset=dataset, **stacked)[0]

    return tf.cond(count > 0, run, lambda: tf.zeros([batches[0].shape[0] or 0, *result.shape], result.dtype))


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


def _averaged(image: tf.Tensor, shape: tuple[int, int, int], method: Interpolation = "bilinear") -> tf.Tensor:
    """The values of `tf.image.resize` with `antialias`, several times faster.

    Its kernel is vectorised over the channels, and three are too few. So each axis is resized alone, as a strip of
    pixels that have the whole of the other axis as their channels.
    """
    (height, width, channels), old = shape, tf.shape(image)

    def as_row(lines: tf.Tensor, count: int) -> tf.Tensor:
        return tf.image.resize(lines[None], (1, count), method, antialias=True)[0]

    def as_column(lines: tf.Tensor, count: int) -> tf.Tensor:
        return tf.image.resize(lines[:, None], (count, 1), method, antialias=True)[:, 0]

    def transposed(matrix: tf.Tensor) -> tf.Tensor:
        # oneDNN takes over `tf.transpose`. It ignores a limit on threads, and compiles a kernel for each shape.
        return tf.einsum("ab->ba", matrix)

    # The kernel splits a column among all cores, whatever the limit. It first copies the whole of a row to floats.
    lines = tf.reshape(image, [old[0], -1])
    lines = tf.cond(
        tf.size(lines) <= MAX_COPIED_VALUES, lambda: as_row(lines, height), lambda: as_column(lines, height)
    )
    lines = as_row(tf.reshape(transposed(lines), [old[1], channels * height]), width)
    return tf.reshape(transposed(tf.reshape(lines, [width * channels, height])), shape)


def _usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _for_the_graph(split: Split, indices: np.ndarray, images: np.ndarray) -> np.ndarray:
    images = np.array(images, object)
    if split.as_stored is None:
        pending = np.flatnonzero([pixels.may_need_converting(image) for image in images])
    else:
        pending = np.flatnonzero(~split.as_stored[indices])
    if len(pending):
        with ThreadPoolExecutor(_usable_cores()) as pool:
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
