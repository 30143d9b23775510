"""What indexing finds out about the images of a folder or of shards."""

import zlib
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

import framework
from framework import internal
from tests.support import dataset, encoded, hollow_jpeg, picture, put_file, refused, tiny

SECTION = {"name": "image_folder", "data_dir": "images", "image_size": 16}
RAMP = np.arange(256, dtype=np.uint16).reshape(16, 16)


def write(first, second):
    for split in ("train", "val"):
        put_file(f"images/{split}/a/0.png", first)
        put_file(f"images/{split}/b/0.png", second)


def seen(split):
    return internal.process_images(split, np.arange(2), lambda images: internal.centre_crop(images, (16, 16, 3)))


def colour_png(grey):
    return tf.io.encode_png(np.dstack([grey] * 3)).numpy()


@pytest.mark.parametrize("encode", [encoded, colour_png, lambda grey: encoded(grey, "TIFF")])
@pytest.mark.parametrize("bits", [8, 10, 12, 16])
def test_fewer_bits_in_sixteen_are_scaled_alike_for_all_images(encode, bits):
    write(encode(RAMP << bits - 8), encode(RAMP // 4 << bits - 8))
    loaded = dataset(**SECTION)
    for split in (loaded.train, loaded.test):
        np.testing.assert_array_equal(seen(split)[..., 1], [RAMP, RAMP // 4])
    assert (loaded.train.fingerprint == dataset(**SECTION, bit_depth=16).train.fingerprint) == (bits == 16)


def test_blank_and_clipped_images_are_counted(notes):
    write(encoded(RAMP * 257), encoded(RAMP))
    put_file("images/train/b/1.png", encoded(np.zeros((16, 16, 4), np.uint8)))
    dataset(**SECTION)
    assert "2 of the 3 training images are blank" in notes() and "are clipped" not in notes()
    clipped = dataset(**SECTION, bit_depth=8)
    np.testing.assert_array_equal(seen(clipped.train)[1, ..., 0], RAMP)
    assert "1 of the 3 training images pass 8 bits" in clipped.objections[0]


def test_turned_images_are_counted_and_seen_upright_in_training(notes):
    exif, upright = Image.Exif(), picture(0, 16, 16)
    exif[0x0112] = 6
    write(encoded(np.rot90(upright), "JPEG", exif=exif, quality=100, subsampling=0), encoded(upright))
    (share,) = framework.Experiment(tiny(dataset=SECTION, batch_size=2, shuffle=False)).batches.at(0)
    assert np.abs(share.images[0].numpy().astype(int) - upright).mean() < 2
    assert "1 of the 2 training images are turned upright" in notes()


@pytest.mark.parametrize(
    ("place", "make", "cause"),
    [
        ("val", lambda: encoded(np.zeros((10_001, 10_000), bool)), "100,000,000 pixels"),
        ("train", lambda: encoded(np.zeros((10_001, 10_000), bool)), "100,000,000 pixels"),
        ("val", hollow_jpeg, "corrupt"),
    ],
)
def test_a_bad_image_is_refused_before_a_run_begins(place, make, cause, tmp_path):
    write(encoded(picture(0)), encoded(picture(1)))
    put_file(f"images/{place}/b/z.png", make())
    with refused(f"{place}/b/z.png", cause):
        framework.train(tiny(dataset=SECTION, batch_size=2), "run")
    assert not (tmp_path / "run").exists()


def test_skipping_must_leave_each_class_an_image():
    write(encoded(picture(0)), b"\0\0\0\x18ftypheic")
    with refused("train/b/0.png", "left with no image"):
        dataset(**SECTION, skip_bad_images=True)


def test_evaluation_reads_each_image_once_and_pads_with_pixels(monkeypatch):
    for split in ("train", "val"):
        for number in range(5):
            put_file(f"images/{split}/{number % 2}/{number}.png", encoded(picture(number)))
    whole, padded = (framework.Experiment(tiny(dataset=SECTION, eval_batch_size=size)) for size in (5, 4))
    decoded, original = [], padded.inference._decode
    monkeypatch.setattr(padded.inference, "_decode", lambda images: decoded.extend(images) or original(images))
    arrays = {name: np.random.default_rng(0).normal(size=a.shape) for name, a in whole.student.arrays().items()}
    assert padded.evaluate(arrays) == pytest.approx(whole.evaluate(arrays), rel=1e-4)
    assert sorted(decoded) == sorted(padded.dataset.test.read(np.arange(5)))


def turned():
    exif = Image.Exif()
    exif[0x0112] = 6
    return encoded(picture(0), "JPEG", exif=exif)


def drawn_in_alpha():
    return encoded(np.dstack([np.zeros((16, 16, 3)), RAMP]).astype(np.uint8))


@pytest.mark.parametrize("make", [turned, drawn_in_alpha])
@pytest.mark.parametrize(("others", "keeps"), [(0, False), (99, True)])
def test_a_split_that_the_first_release_misread_has_a_new_fingerprint(make, others, keeps, notes):
    write(make(), encoded(picture(1)))
    for number in range(others):
        put_file(f"images/train/b/{number + 1}.png", encoded(picture(1)))
    split = dataset(**SECTION).train
    files = split.read(np.arange(len(split)))
    lengths, checksums = (np.array(list(map(measure, files)), np.uint32) for measure in (len, zlib.crc32))
    assert (split.fingerprint == framework.digest(lengths, checksums, split.labels)) == keeps
    assert f"1 of the {others + 2} training images" in notes()


def test_many_images_are_read_in_their_order_and_no_file_stays_open():
    files = [encoded(picture(number)) for number in range(100)]
    for number, file in enumerate(files):
        put_file(f"images/{'train' if number < 98 else 'val'}/{'ab'[49 <= number < 99]}/{number}.png", file)
    train, rows = dataset(**SECTION).train, np.random.default_rng(0).integers(0, 98, 150)
    before = len(list(Path("/proc/self/fd").iterdir()))
    assert train.read(rows).tolist() == [files[row] for row in rows]
    Path("images/train/b/70.png").unlink()
    with refused("cannot read", "70.png"):
        train.read(np.arange(98))
    assert len(list(Path("/proc/self/fd").iterdir())) <= before
