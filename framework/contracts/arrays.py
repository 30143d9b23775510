"""Bringing arrays of images and labels into the contract's form, without guessing."""

import numpy as np

from ..base.console import log
from ..base.errors import InputError

# The label of a training example that has none.
UNLABELLED = -1
# Floats that stay below this are 0 to 1 with some overshoot far more often than they are very dark images.
LOWEST_PLAIN_PEAK = 4
# Resizing and noise pass a stated range by a slight share of its span. Beyond the maximum, the statement is wrong.
SLIGHT_OVERSHOOT, MAX_OVERSHOOT = 0.1, 0.5


def checked_images(images: np.ndarray, source: str, pixel_range: tuple[float, float] | None, axes: str) -> np.ndarray:
    """[n, height, width, channels] from 0 to 255, as uint8 or float32."""
    if images.ndim not in (3, 4) or images.dtype.kind not in "buif":
        raise InputError(
            f"{source} has images of type {images.dtype} and shape {images.shape}. "
            "Store numbers of shape [examples, height, width, channels]."
        )
    if images.size == 0:
        raise InputError(f"{source} is empty. Give each split at least one example.")
    images = _channels_last(images, source, axes.lower())
    if images.dtype == bool:
        return images * np.uint8(255)
    return _scaled(images, source, *pixel_range) if pixel_range else _unscaled(images, source)


def _channels_last(images: np.ndarray, source: str, axes: str) -> np.ndarray:
    wanted = "nhwc"[: images.ndim]
    if axes:
        if sorted(axes) != sorted(wanted):
            raise InputError(
                f"{source} has shape {images.shape}, which the axes '{axes}' do not describe. Put the letters of "
                f"'{wanted}' in the stored order: n for examples, h for height, w for width and c for channels."
            )
        images = np.ascontiguousarray(images.transpose([axes.index(letter) for letter in wanted]))
    elif images.ndim == 4:
        _, first, middle, last = images.shape
        if min(middle, last) > 4 and (middle == last or first == 3 or 2 * first <= min(middle, last)):
            raise InputError(
                f"{source} has shape {images.shape}, which may have the channels first. State the order: "
                f"dataset.axes=nchw for {first} channel(s), or dataset.axes=nhwc for {last}. In a plugin, `axes` is an "
                "argument of ArraySplit."
            )
    return images if images.ndim == 4 else images[..., None]


def _unscaled(images: np.ndarray, source: str) -> np.ndarray:
    if images.dtype == np.uint8:
        return images
    low, high = images.min(), images.max()
    if not (low >= 0 and high <= 255) or (images.dtype.kind == "f" and 0 < high < LOWEST_PLAIN_PEAK):
        raise InputError(
            f"{source} has pixels from {low:g} to {high:g}. State the values of black and white, as in "
            "dataset.pixel_range=0,1, or scale them to 0 to 255; models normalise them. In a plugin, `pixel_range` is "
            "an argument of ArraySplit."
        )
    return images.astype(np.float32 if images.dtype.kind == "f" else np.uint8)


def _scaled(images: np.ndarray, source: str, black: float, white: float) -> np.ndarray:
    low, high, slack = float(images.min()), float(images.max()), MAX_OVERSHOOT * (white - black)
    if not (black < white and low >= black - slack and high <= white + slack):
        raise InputError(
            f"{source} has pixels from {low:g} to {high:g}, which do not fit the pixel_range {black:g},{white:g}. "
            "Give the value of black, then that of white."
        )
    margin = SLIGHT_OVERSHOOT * (white - black)
    if low < black - margin or high > white + margin:
        log.warning("%s has pixels from %g to %g, which are clipped to %g,%g.", source, low, high, black, white)
    if (black, white) == (0, 255) and images.dtype.kind != "f":
        return images.clip(0, 255).astype(np.uint8)
    pixels = images.astype(np.float32)
    pixels -= black
    pixels *= 255 / (white - black)
    return pixels.clip(0, 255, out=pixels)


def checked_labels(labels: np.ndarray, source: str) -> np.ndarray:
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    if labels.ndim != 1 or labels.dtype.kind not in "buif" or not np.all(np.isfinite(labels) & (labels % 1 == 0)):
        raise InputError(
            f"{source} has labels of type {labels.dtype} and shape {labels.shape}. Store one whole number an image."
        )
    refuse_signs(labels, source)
    return labels.astype(np.int64)


def refuse_signs(labels: np.ndarray, source: object) -> None:
    """Refuses labels that may be the two classes -1 and 1, as well as one class among unlabelled examples."""
    if np.array_equal(np.unique(labels), [UNLABELLED, 1]):
        raise InputError(
            f"{source} has only the labels -1 and 1, and -1 marks an unlabelled example. If they are two classes, "
            "store them as 0 and 1."
        )
