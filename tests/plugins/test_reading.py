"""How image files become pixels, and that a run reads all later ones in the same way."""

import io
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

import framework
from framework import Experiment, Predictor, internal
from framework.internal import image_problem
from tests.support import command, dataset, encoded, picture, put_file, refused, tiny

WEAVE = np.dstack([128 + 100 * np.sin(np.indices((256, 256))[1] * 2 * np.pi / 2.7)] * 3).astype(np.uint8)


def write(make, root="data", count=4, **options):
    for offset, split in enumerate(("train", "test")):
        for number in range(count):
            put_file(f"{root}/{split}/{'ab'[number % 2]}/{number}.png", encoded(make(number + count * offset)))
    return {"name": "image_folder", "data_dir": root, "image_size": 8} | options


def pillows(pixels, box, size):
    return np.asarray(Image.fromarray(pixels).crop(box).resize(size, Image.BILINEAR))


def test_shrinking_averages_as_pillow_does_on_every_path():
    section = write(lambda number: WEAVE + np.uint8(number), image_size=16)
    expected = pillows(WEAVE, (16, 16, 240, 240), (16, 16))
    assert expected.std() < 3
    experiment = Experiment(tiny(dataset=section, batch_size=4, shuffle=False))
    np.testing.assert_allclose(experiment.inference.images(experiment.dataset.train, np.arange(1))[0], expected, atol=1)
    np.testing.assert_allclose(experiment.batches.at(0)[0].images[0, 0], expected, atol=1)
    crop = {"name": "inception_crop", "min_area": 0.5}
    assert np.std(experiment.replace(augmentation=crop).batches.at(0)[0].images) < 5
    aliased = Experiment(tiny(dataset=section | {"antialias": False}, batch_size=4, augmentation=crop))
    assert np.std(aliased.batches.at(0)[0].images) > 20

    picking = keras.Sequential([keras.Input((16, 16, 3)), keras.layers.Flatten(), keras.layers.Dense(2)])
    picking.save("model.keras")
    ((_, probabilities),) = Predictor("model.keras").probabilities([Path("data/train/a/0.png")])
    seen = internal.centre_crop(tf.constant([encoded(WEAVE)]), (16, 16, 3))
    np.testing.assert_allclose(probabilities, tf.nn.softmax(picking(seen))[0], atol=1e-4)
    large = Experiment(tiny(dataset=section | {"image_size": 256})).dataset
    shrunk = framework.TeacherNetwork("model.keras", large).resize(tf.constant(WEAVE[None], tf.float32))
    np.testing.assert_allclose(shrunk[0], pillows(WEAVE, None, (16, 16)), atol=1)


def test_wide_images_are_refused_until_it_is_said_how_to_see_them():
    section, whole = write(lambda number: picture(number, 16, 64), image_size=16), picture(0, 16, 64)
    with refused("would hide 81%", "dataset.image_size=8,32", "dataset.crop=whole", "dataset.crop=0.875"):
        framework.check(tiny(dataset=section, batch_size=4))
    for flags, box, size in (
        ({"dataset.image_size": "7,28"}, (4, 1, 60, 15), (28, 7)),
        ({"dataset.image_size": "16,64"}, None, (64, 16)),
        ({"dataset.crop": "whole"}, None, (16, 16)),
        ({"dataset.crop": "1"}, (24, 0, 40, 16), (16, 16)),
    ):
        experiment = Experiment(framework.resolve_config(tiny(dataset=section, batch_size=4), flags))
        assert not experiment.dataset.objections
        seen = experiment.inference.images(experiment.dataset.train, np.arange(1))[0]
        np.testing.assert_allclose(seen, pillows(whole, box, size), atol=1)
    assert not dataset(**write(lambda number: picture(number, 20, 30), "photos")).objections


@pytest.mark.parametrize("options", [{"image_size": (8, 64)}, {"image_size": 8, "crop": "whole"}])
def test_inception_crop_stretches_a_wide_image_about_as_evaluation_does(options):
    ramp = np.dstack([np.indices((32, 250))[1]] * 3).astype(np.uint8)
    section, crop = (
        write(lambda number: ramp + np.uint8(number % 5), **options),
        {"name": "inception_crop", "min_area": 0.9},
    )
    views = Experiment(tiny(dataset=section, augmentation=crop, batch_size=4)).batches.at(0)[0].images[0]
    assert np.ptp(views, axis=(1, 2, 3)).min() > 150


def photo(seed, **options):
    noise = np.random.default_rng(seed).integers(0, 64, (96, 128, 3), np.uint8)
    return encoded(picture(seed, 96, 128) // 4 * 3 + noise, "JPEG", quality=92, **options)


@pytest.mark.parametrize(
    "options", [{}, {"optimize": True}, {"restart_marker_rows": 1}, {"mode": "L"}, {"mode": "CMYK"}]
)
@pytest.mark.parametrize("seed", range(4))
def test_a_jpeg_is_refused_if_data_is_lost_and_not_for_padding(seed, options):
    file = photo(seed, **options)
    half = len(file) // 2
    for damaged in (file[:half] + file[-2:], file[:half] + bytes(half) + file[-2:]):
        assert "truncated" in image_problem(damaged)
    assert "truncated" in image_problem(file[:half] + bytes(300) + file[half + 300 :])
    for harmless in (file, file + bytes(500), file[:-2] + bytes(500) + file[-2:], file + b"a motion photo's video"):
        assert image_problem(harmless) is None


@pytest.mark.parametrize("progressive", [False, True])
def test_a_flat_jpeg_is_all_zeros_by_right(progressive):
    file = encoded(np.full((512, 512, 3), 128, np.uint8), "JPEG", optimize=True, progressive=progressive)
    assert bytes(64) in file[300:] and image_problem(file) is None
    cut = photo(0, progressive=progressive)
    assert "truncated" in image_problem(cut[: len(cut) * 3 // 4] + cut[-2:])


@pytest.mark.parametrize("split", ["train", "test"])
def test_a_cut_jpeg_is_named_before_training_and_in_prediction(split):
    section, file = write(picture), photo(0)
    put_file(f"data/{split}/a/cut.jpg", file[: len(file) // 2] + file[-2:])
    with refused(f"{split}/a/cut.jpg", "truncated", "skip_bad_images"):
        framework.check(tiny(dataset=section, batch_size=4))
    skipping = dataset(**section, skip_bad_images=True)
    assert len(skipping.train) == len(skipping.test) == 4 and not skipping.objections
    keras.Sequential([keras.Input((8, 8, 3)), keras.layers.Flatten(), keras.layers.Dense(2)]).save("model.keras")
    with refused("cut.jpg", "truncated"):
        list(Predictor("model.keras").probabilities([Path(f"data/{split}/a/cut.jpg")]))


def test_avif_is_read_heic_is_named_and_the_rest_is_counted(notes):
    section, avif = write(picture), encoded(picture(9, 8, 8), "AVIF")
    for name, data in {"a/new.avif": avif, "b/no_ending": avif, "a/notes.txt": "x", "b/.hidden.png": "x"}.items():
        put_file(f"data/train/{name}", data)
    experiment = Experiment(tiny(dataset=section))
    seen = experiment.inference.images(experiment.dataset.train, np.array([2, 5]))
    np.testing.assert_array_equal(seen, [np.asarray(Image.open(io.BytesIO(avif)).convert("RGB"))] * 2)
    assert "passing over 2 file(s)" in notes()
    for name in ("IMG.HEIC", "IMG.jpg", "IMG"):
        put_file(f"data/train/a/{name}", b"\0\0\0\x18ftypheic\0\0\0\0mif1heic" + bytes(99))
        with refused(name, "it is HEIC"):
            dataset(**section)
        Path("data/train/a", name).unlink()


@pytest.mark.slow
def test_other_data_and_predictions_are_read_as_the_run_read_its_own():
    def deep(peak):
        def make(number):
            pixels = (picture(number, 12, 20)[..., 0] + np.uint16(500 * (number % 2))).astype(np.uint16)
            pixels[0, 0] = peak if number == 0 else 0
            return pixels

        return make

    own = write(deep(4000), "own", image_size=(4, 6), crop=0.7, antialias=False)
    loss = framework.train(tiny(dataset=own, batch_size=4), "run")["final"]["loss"]
    other = {key: write(deep(1000), "other")[key] for key in ("name", "data_dir")}
    assert dataset(**other).reading.bit_depth == 10
    assert framework.evaluate(tiny(dataset=other, batch_size=4), "run")["loss"] == pytest.approx(loss)
    stored = framework.resolve_config(framework.load_config("run/config.json"), {"dataset.data_dir": "other"})
    assert framework.evaluate(stored, "run")["loss"] == pytest.approx(loss)

    command("--workdir=run", "--output=student.keras", module="tools.export")
    put_file("copied.keras", Path("run/model.keras").read_bytes())
    for source in ("run", "run/checkpoints/step_000000002.npz", "student.keras", "copied.keras"):
        assert framework.evaluate(tiny(dataset=other, init_from=source))["loss"] == pytest.approx(loss)
        answers = Predictor(source).probabilities(sorted(Path("other/test").glob("*/*")))
        given = [each["ab".index(file.parent.name)] for file, each in answers]
        assert -np.log(given).mean() == pytest.approx(loss, rel=1e-4)
