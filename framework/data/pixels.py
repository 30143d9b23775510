"""Reading on the host, with Pillow, the images that TensorFlow's decoders cannot read or would misread."""

import contextlib
import io
import warnings
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import tensorflow as tf
from PIL import ExifTags, Image, UnidentifiedImageError

MAX_PIXELS = 100_000_000
TOO_LARGE = f"it is above the limit of {MAX_PIXELS:,} pixels"
CORRUPT = "it is truncated or corrupt"
JPEG, PNG = b"\xff\xd8\xff", b"\x89PNG\r\n\x1a\n"

_FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "GIF", "TIFF", "PPM", "AVIF")
_HEIC = (b"ftypheic", b"ftypheix", b"ftyphevc", b"ftypmif1", b"ftypmsf1")
# Pillow tells neither the depth of a colour PNG nor its low bytes.
_PNG_DEPTH = slice(24, 25)
# EXIF comes first in a JPEG, or after one other segment of at most 64 KiB.
_EXIF_WITHIN = 66_000
# Colours that differ by no more than this share of the range look alike.
_ALIKE = 1 / 16

# MAX_PIXELS does this warning's job.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


class BadImageError(Exception):
    """Its text completes "the image cannot be decoded: ..."."""


class Header(NamedTuple):
    rotated: bool
    # Whether it is an upright JPEG or PNG of 8 bits without transparency.
    plain: bool
    aspect: float


class Picture(NamedTuple):
    # Upright and opaque: [height, width, 3] of uint8, or of uint16 as stored.
    pixels: np.ndarray
    # Whether TensorFlow's decoders see the same, if all 16 bits are in use.
    as_stored: bool
    # Whether it was laid on white or black, since dropping alpha would have hidden it.
    backed: bool


def read_header(file: bytes) -> Header:
    with _opened(file) as image:
        rotated = _orientation(image) != 1
        simple_png = file.startswith(PNG) and not _is_deep_png(file) and not image.has_transparency_data
        return Header(rotated, not rotated and (file.startswith(JPEG) or simple_png), image.width / image.height)


def read_picture(file: bytes) -> Picture:
    with _opened(file) as image:
        orientation, stored = _orientation(image), _samples(image, file)
    drawing = _drawing_on_a_ground(stored)
    pixels = _upright(stored[..., :3] if drawing is None else drawing, orientation)
    return Picture(pixels, file.startswith((JPEG, PNG)) and orientation == 1 and drawing is None, drawing is not None)


def may_need_converting(file: bytes) -> bool:
    if not file.startswith((JPEG, PNG)):
        return True
    if file.startswith(JPEG) and file.find(b"Exif\0\0", 0, _EXIF_WITHIN) < 0:  # Far quicker than its header.
        return False
    try:
        return not read_header(file).plain
    except BadImageError:  # TensorFlow's decoders forgive more, and have the last word.
        return False


def convert(file: bytes, bit_depth: int) -> bytes:
    """A JPEG or PNG that TensorFlow's decoders read rightly. Samples of 16 bits are taken to use `bit_depth`."""
    pixels, as_stored, _ = read_picture(file)
    if as_stored and (pixels.dtype == np.uint8 or bit_depth == 16):
        return file
    if pixels.dtype == np.uint16:
        pixels = np.minimum(pixels >> (bit_depth - 8), 255).astype(np.uint8)
    converted = io.BytesIO()
    if file.startswith(JPEG):  # A batch of photographs would take gigabytes as PNG.
        Image.fromarray(pixels).save(converted, "JPEG", quality=97, subsampling=0)
    else:
        Image.fromarray(pixels).save(converted, "PNG", compress_level=0)
    return converted.getvalue()


@contextlib.contextmanager
def _opened(file: bytes) -> Iterator[Image.Image]:
    try:
        with Image.open(io.BytesIO(file), formats=_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise BadImageError(f"{TOO_LARGE}, with {image.width} x {image.height}")
            yield image
    except BadImageError:
        raise
    except Image.DecompressionBombError:
        raise BadImageError(TOO_LARGE) from None
    except UnidentifiedImageError:
        if file[4:12] in _HEIC:
            raise BadImageError("it is HEIC, which must first be converted, as to JPEG with heif-convert") from None
        unknown = "it is not JPEG, PNG, BMP, WebP, AVIF, GIF, TIFF, PPM or PGM, or is a damaged or rare form of one"
        raise BadImageError(unknown if file else "it is empty") from None
    except Exception:  # A damaged file can make a decoder raise nearly anything.
        raise BadImageError(CORRUPT) from None


def _is_deep_png(file: bytes) -> bool:
    return file.startswith(PNG) and file[_PNG_DEPTH] == b"\x10"


def _orientation(image: Image.Image) -> int:
    """EXIF's number, from 1 to 8. A TIFF has none here, since Pillow turns it while loading."""
    if not image.info.get("exif"):
        return 1
    exif = Image.Exif()
    try:
        exif.load(image.info["exif"])
        orientation = int(exif.get(ExifTags.Base.Orientation, 1))
    except Exception:  # Damaged metadata does not spoil the picture.
        return 1
    return orientation if 1 <= orientation <= 8 else 1


def _upright(pixels: np.ndarray, orientation: int) -> np.ndarray:
    if orientation >= 5:
        pixels = pixels.swapaxes(0, 1)
    return pixels[:: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]


def _samples(image: Image.Image, file: bytes) -> np.ndarray:
    """RGB or RGBA, in 8 or 16 bits."""
    if _is_deep_png(file):
        return tf.io.decode_png(file, 4 if image.mode in ("LA", "RGBA") else 3, tf.uint16).numpy()
    if not image.mode.startswith(("I", "F")):
        return np.asarray(image.convert("RGBA" if image.has_transparency_data else "RGB"))
    grey = np.asarray(image)
    if image.mode == "F" or grey.min() < 0 or grey.max() > 0xFFFF:
        raise BadImageError("its samples are not whole numbers from 0 to 65,535, so their range is unknown")
    return np.dstack([grey.astype(np.uint16)] * 3)


def _drawing_on_a_ground(pixels: np.ndarray) -> np.ndarray | None:
    """The image on white, or on black if it is light, where dropping alpha would hide most of what is drawn."""
    if pixels.shape[2] == 3 or (alpha := pixels[..., 3]).min() == alpha.max():
        return None
    colours, white = pixels[..., :3].astype(np.float32), np.iinfo(pixels.dtype).max
    clearest = alpha == alpha.min()
    hidden, ground = colours[clearest], colours[clearest][0]
    if np.abs(hidden - ground).max() > _ALIKE * white:  # The picture goes on beneath a mask.
        return None
    lost = np.abs(colours[~clearest] - ground).max(1) <= _ALIKE * white
    if np.average(lost, weights=alpha[~clearest].astype(np.float32)) <= 0.5:
        return None
    opacity = alpha[..., None] / np.float32(white)
    return (
        (colours * opacity + (white if ground.mean() < white / 2 else 0) * (1 - opacity)).round().astype(pixels.dtype)
    )
