import io
import os
import struct
import subprocess
import sys
import threading

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image, ImageOps

from framework import Split, decode_window, map_images
from framework.data import pixels
from framework.internal import centre_crop, image_problem, process_images
from tests.support import ROOT, encoded, mutations, picture, refused

SQUARE = picture(0, 21, 21)


class Files(Split):
    encoded, fingerprint = True, ""

    def __init__(self, *files):
        self.files = np.array(files, object)

    def read(self, indices):
        return self.files[indices]


def decode(*files, size=21):
    crop = tf.function(lambda images: centre_crop(images, (size, size, 3)), autograph=False)
    return process_images(Files(*files), np.arange(len(files)), crop).numpy()


FORMS = {
    "JPEG": ("RGB", "L", "CMYK"),
    "PNG": ("RGB", "L", "LA", "RGBA", "P", "1"),
    "BMP": ("RGB", "L", "RGBA", "P", "1"),
    "WEBP": ("RGB", "RGBA"),
    "GIF": ("P",),
    "TIFF": ("RGB", "L", "CMYK", "RGBA", "P", "1"),
    "PPM": ("RGB", "L", "1"),
}


@pytest.mark.parametrize(("kind", "mode"), [(kind, mode) for kind, modes in FORMS.items() for mode in modes])
def test_each_format_decodes_as_pillow_does(kind, mode):
    file = encoded(SQUARE, kind, mode)
    expected = np.asarray(Image.open(io.BytesIO(file)).convert("RGB"))
    assert np.abs(decode(file)[0] - expected).mean() <= (2 if kind in ("JPEG", "WEBP") else 0)


def test_sixteen_bits_are_scaled_and_alpha_is_dropped():
    deep = encoded(SQUARE[..., 0].astype(np.uint16) * 257)
    translucent = np.dstack([SQUARE, np.full((21, 21), 100, np.uint8)])
    results = decode(deep, encoded(translucent), encoded(translucent, "WEBP", lossless=True))
    np.testing.assert_array_equal(results, [SQUARE[..., [0, 0, 0]], SQUARE, SQUARE])


def test_lossless_formats_give_back_the_pixels():
    by_hand = b"P6 21 21 255\n" + SQUARE.tobytes()
    files = [by_hand, encoded(SQUARE, "BMP"), encoded(SQUARE, "TIFF", compression="tiff_lzw")]
    np.testing.assert_array_equal(decode(*files), [SQUARE] * 3)
    deep = SQUARE[..., 0].astype(np.uint16) * 257
    files = [b"P5 21 21 65535\n" + deep.astype(">u2").tobytes(), encoded(deep, "TIFF")]
    np.testing.assert_array_equal(decode(*files), [SQUARE[..., [0, 0, 0]]] * 2)
    assert "range is unknown" in image_problem(encoded(deep.astype(np.float32), "TIFF"))


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied(kind, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    wide = picture(2, 21, 30)
    file = encoded(wide, kind, exif=exif, quality=95) if kind in ("JPEG", "WEBP") else encoded(wide, kind, exif=exif)
    upright = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(encoded(wide, exif=exif)))))
    seen = process_images(Files(file), np.arange(1), lambda images: centre_crop(images, upright.shape))[0]
    assert np.abs(seen - upright).mean() <= (3 if kind in ("JPEG", "WEBP") else 0)


def test_a_jpeg_that_needs_no_turning_reaches_the_graph_untouched():
    exif = Image.Exif()
    exif[0x0112] = 1
    files = [encoded(SQUARE, "JPEG", exif=data) for data in (exif, b"", b"Exif\0\0damaged")]
    assert process_images(Files(*files), np.arange(3), list) == files


@pytest.mark.parametrize(("kind", "mode"), [("PNG", "RGBA"), ("PNG", "LA"), ("TIFF", "RGBA")])
@pytest.mark.parametrize("ink", [0, 255])
def test_a_drawing_that_is_only_in_the_alpha_stays_visible(kind, mode, ink):
    alpha = np.zeros((21, 21), np.uint8)
    alpha[4:12, 7:9], alpha[4:12, 9] = 255, 100
    file = encoded(np.dstack([np.full((21, 21, 3), ink, np.uint8), alpha]), kind, mode)
    np.testing.assert_array_equal(decode(file)[0], np.dstack([alpha if ink else 255 - alpha] * 3))


def test_a_cut_out_keeps_the_ground_that_it_was_stored_with():
    cut_out = np.dstack([SQUARE // 2 + 100, np.full((21, 21), 255, np.uint8)])
    cut_out[:8] = 0
    np.testing.assert_array_equal(decode(encoded(cut_out))[0], cut_out[..., :3])


def test_the_centre_crop_is_the_middle_seven_eighths():
    wide = picture(1, 64, 100)
    np.testing.assert_array_equal(decode(encoded(wide), size=56)[0], wide[4:60, 22:78])
    assert decode(encoded(wide[:1, :1]), encoded(wide[:1], "JPEG")).shape == (2, 21, 21, 3)


def test_a_centre_that_ends_in_half_a_pixel_is_rounded_as_stored_runs_had_it():
    """The extents are those that the releases took."""
    extents = {44: 39, 60: 53, 124: 109, 172: 151, 204: 179, 220: 193, 228: 200, 236: 206, 300: 262, 332: 290}
    noise = np.random.default_rng(0).integers(0, 256, (332, 332, 3), np.uint8)
    views = decode(*(encoded(noise[:side, :side]) for side in extents), size=224)
    for view, (side, extent) in zip(views, extents.items(), strict=True):
        centre = slice((side - extent) // 2, (side + extent) // 2)
        np.testing.assert_allclose(view, tf.image.resize(noise[centre, centre], (224, 224), antialias=True), atol=0.02)


def test_a_bad_image_is_named():
    jpeg, png = encoded(picture(0, 99, 99), "JPEG"), encoded(SQUARE)
    at = jpeg.index(b"\xff\xc0") + 5
    cases = {
        jpeg[:700]: "truncated",
        png[:-30]: "truncated",
        b"": "empty",
        b"<html>": "not JPEG",
        jpeg[:at] + struct.pack(">HH", 20_000, 20_000) + jpeg[at + 4 :]: "100,000,000 pixels",
        png[:16] + struct.pack(">II", 20_000, 20_000) + png[24:]: "100,000,000 pixels",
    }
    for file, cause in cases.items():
        with refused("example 1", cause):
            decode(jpeg, file)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(("kind", "mode"), [("BMP", "P"), ("BMP", "RGB"), ("TIFF", "RGB"), ("PPM", "L"), ("PNG", "LA")])
def test_a_mutated_image_never_raises(kind, mode):
    files = [encoded(SQUARE, kind, mode), *mutations(encoded(SQUARE, kind, mode), seed=0, count=200)]
    problems = [image_problem(file) for file in files]
    assert None in problems and any(problems)


@pytest.mark.parametrize(
    ("size", "shape"),
    [((90, 131), (32, 48, 3)), ((20, 131), (32, 48, 3)), ((90, 1), (32, 48, 1)), ((700, 900), (33, 20, 3))],
)
def test_a_window_shrinks_as_pillow_and_tensorflow_shrink_it(size, shape):
    noise = np.random.default_rng(0).integers(0, 256, (size[0] + 3, size[1] + 2, shape[2]), np.uint8)
    seen = decode_window(tf.io.encode_png(noise), tf.constant([3, 2, *size]), shape)
    planes = [Image.fromarray(each) for each in noise[3:, 2:].transpose(2, 0, 1).astype(np.float32)]
    np.testing.assert_allclose(
        seen, np.dstack([each.resize(shape[1::-1], Image.BILINEAR) for each in planes]), atol=5e-3
    )
    np.testing.assert_allclose(seen, tf.image.resize(noise[3:, 2:], shape[:2], antialias=True), atol=1e-4)


def test_map_images_keeps_the_order_eagerly_within_a_loop_and_for_any_count():
    def scaled(images, offset):
        return map_images(lambda image, factor: image * factor + offset, images, images[:, 0])

    images = np.arange(600).reshape(3, 100, 2)
    expected = images * images[..., :1] + np.arange(3)[:, None, None]
    np.testing.assert_array_equal(scaled(images[1], tf.constant(1, tf.int64)), expected[1])
    looped = tf.function(lambda *given: tf.map_fn(lambda each: scaled(*each), given, fn_output_signature=tf.int64))
    np.testing.assert_array_equal(looped(tf.constant(images), tf.range(3, dtype=tf.int64)), expected)
    any_count = tf.function(lambda each: scaled(each, 0), input_signature=[tf.TensorSpec([None, 2], tf.int64)])
    for count in (0, 1, 7):
        np.testing.assert_array_equal(any_count(images[0, :count]), expected[0, :count], strict=True)


def test_as_many_images_are_converted_at_once_as_the_process_has_cores(monkeypatch):
    everyone, convert = threading.Barrier(40, timeout=20), pixels.convert
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(40)))
    monkeypatch.setattr(pixels, "convert", lambda *given: (everyone.wait(), convert(*given))[1])
    np.testing.assert_array_equal(decode(*[encoded(SQUARE, "BMP")] * 40), [SQUARE] * 40)


@pytest.mark.slow
def test_as_many_images_are_mapped_at_once_as_the_process_has_cores():
    script = """
import os, threading, framework, tensorflow as tf
os.sched_getaffinity, everyone = lambda _: set(range(40)), threading.Barrier(40, timeout=20)
tf.config.threading.set_inter_op_parallelism_threads(40)
meet = lambda _: tf.reshape(tf.numpy_function(everyone.wait, [], tf.int64), [])
assert sorted(framework.map_images(meet, tf.range(40)).numpy()) == list(range(40))
"""
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)
