"""One record goes with a network through every format, and the same checks apply wherever it is scored."""

import contextlib
import io
import json
import re
import shlex
import shutil
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from PIL import ExifTags, Image

import framework
from framework import InputError, Reading, StoredNetwork, internal
from framework.base.checksums import are_among, pack_checksums, unpack_checksums
from tests.known_teachers import CLASSES, NAMES, arrays, distilling, draw, folders, nearest_colour, stored
from tests.support import ROOT, encoded, picture, put_file, refused, tiny, tool

OUTPUTS = ["out.keras", "out.onnx", "out.tflite", "out"]
AS_TEXT = sorted(range(CLASSES), key=str)


def fields(network):
    return vars(network) | {"model": None, "source": None, "run": None, "trained_on": network.trained_on.tolist()}


@pytest.mark.parametrize("output", OUTPUTS)
def test_every_format_gives_the_same_record_back(output):
    reading = Reading("whole", False, 12, "bicubic", (-1.0, 1.0), "bgr")
    seen = np.arange(5, dtype=np.uint64) << np.uint64(40)
    for has_head in (True, False):
        names = ("café", *NAMES[1:]) if has_head else ()
        record = StoredNetwork(nearest_colour(), names, (8, 8), reading, has_head, seen, 7, "0123abcd")
        internal.write_keras_file(record.model, record.facts(), "net.keras")
        tool("export", "net.keras", f"--output={output}", "--overwrite")
        Path("out.classes.json").unlink(missing_ok=True)
        back = framework.load_stored(output)
        assert fields(back) == fields(record)
        images = draw(4)[0].astype(np.float32)
        np.testing.assert_allclose(back.model(images), record.model(images), rtol=1e-4, atol=1e-4)


@pytest.mark.slow
def test_a_runs_record_goes_with_its_files_and_banks_wherever_they_are_copied():
    images, labels = draw(96)
    np.savez("data.npz", x=images[..., ::-1] / 255, y=labels)
    data = {"name": "npz", "path": "data.npz", "pixel_range": (0, 1), "channel_order": "bgr", "class_names": NAMES}
    config = tiny(dataset=data, holdout=12, labels_per_class=5, seed=3, keep_every_epochs=1)
    framework.train(config, "run")
    record, experiment = framework.load_stored("run"), framework.Experiment(config)
    assert (record.class_names, record.image_size, record.label_seed) == (NAMES, (8, 8), 3)
    assert (record.reading.pixel_range, record.reading.channel_order) == ((0, 1), "bgr")
    assert (
        np.flatnonzero(are_among(experiment.dataset.train.checksums, record.trained_on)).tolist()
        == experiment.rows.train.tolist()
    )
    chances = tf.nn.softmax(record.model(images.astype(np.float32)))
    np.testing.assert_allclose(framework.Predictor("run")(images[..., ::-1] / 255), chances, atol=1e-4)

    shutil.copy("run/snapshots/epoch_0001.keras", "snapshot.keras")
    shutil.copy("run/model.keras", "copy.keras")
    tool("export", "--workdir=run", "--output=run.onnx")
    larger_holdout = tiny(dataset=data, holdout=48)
    for source in ("snapshot.keras", "copy.keras", "run.onnx", max(Path("run/checkpoints").glob("*.npz"))):
        assert fields(framework.load_stored(source)) == fields(record)
        with refused("has trained on 36 of the 48"):
            framework.evaluate(larger_holdout | {"model": "pretrained", "init_from": str(source)})
    framework.make_bank(experiment, "run.onnx", "bank.npy")
    taught = {"loss": "kd", "teacher": {"name": "bank", "path": "bank.npy", "scan": False}}
    with refused("has trained on 36 of the 48"):
        framework.check(larger_holdout | taught)
    with refused("label_seed=3"):
        framework.check(config | taught | {"seed": 4})
    assert framework.check(config | taught | {"seed": 4, "label_seed": 3})


def test_a_bank_remembers_training_images_that_its_own_dataset_lacks():
    framework.train(tiny(dataset=arrays()), "run")
    seen = np.load("data.npz")
    images, labels = draw(96, seed=5)
    np.savez("other.npz", x_train=images, y_train=labels, x_test=seen["x_train"], y_test=seen["y_train"])
    other = {"name": "npz", "path": "other.npz"}
    framework.make_bank(framework.Experiment(tiny(dataset=other)), "run", "bank.npy")
    with refused("has trained on 192 of the 192"):
        framework.check(distilling(other, path="bank.npy"))


@pytest.mark.parametrize("count", [0, 1, 50_000])
def test_a_set_of_images_is_stored_exactly_in_three_bytes_an_image(count):
    seen, others = np.random.default_rng(0).integers(2**64, size=(2, count), dtype=np.uint64)
    text = pack_checksums(seen)
    assert are_among(seen, unpack_checksums(text)).all() and are_among(others, unpack_checksums(text)).sum() <= 5
    assert len(text) < 3.3 * count + 20


def test_marks_in_the_names_of_stored_networks_become_fields():
    for name, has_head, cut_from in (("net_headless", False, ""), ("net_cut_from_0123abcd", True, "0123abcd")):
        model = nearest_colour()
        loaded = framework.load_stored(stored(keras.Model(model.input, model.output, name=name)))
        assert (loaded.model.name, loaded.has_head, loaded.cut_from) == ("net", has_head, cut_from)


def refusal_of(call, *arguments):
    with pytest.raises(InputError) as caught:
        call(*arguments)
    return str(caught.value)


def follow_command(message, file):
    words = shlex.split(re.search(r"python -m tools.convert FILE (.*?\.keras)", message)[1])
    tool("convert", file, *words)
    return words[-1].partition("=")[2]


def bgr(scale=1.0):
    model = nearest_colour(scale=scale)
    model.get_layer("stage1").kernel.assign(model.get_layer("stage1").kernel.numpy()[:, :, ::-1])
    return model


def scored_as(role, section, file):
    if role == "teacher":
        return framework.check(distilling(section, file)) and 1.0
    if role == "predict":
        predictor, files = framework.Predictor(file), sorted(Path("images/train").rglob("*.png"))
        return np.mean(
            [predictor.class_names[own.argmax()] == path.parent.name for path, own in predictor.probabilities(files)]
        )
    config = tiny(dataset=section, model="pretrained", init_from=file)
    return framework.evaluate(config)["accuracy"] if role == "eval" else framework.check(config) and 1.0


@pytest.mark.slow
@pytest.mark.parametrize("role", ["teacher", "init_from", "eval", "predict"])
@pytest.mark.parametrize("network", [bgr, lambda: nearest_colour(scale=1 / 127.5, offset=-1)], ids=["bgr", "unit"])
def test_missing_preprocessing_is_refused_everywhere_with_a_command_that_mends_it(role, network):
    section = folders(names=list(map(str, range(CLASSES))))
    message = refusal_of(scored_as, role, section, stored(network()))
    assert scored_as(role, section, follow_command(message, "teacher.keras")) == 1


@pytest.mark.parametrize("role", ["init_from", "eval", "predict"])
def test_classes_in_another_order_are_refused_everywhere_with_the_names_that_mend_it(role):
    section = folders(names=list(map(str, range(CLASSES))))
    message = refusal_of(scored_as, role, section, stored(nearest_colour(AS_TEXT)))
    file, names = re.search(r"sorted as text.* in (\S+): (\[.*\])", message).groups()
    put_file(file, names)
    assert scored_as(role, section, "teacher.keras") == 1


def test_a_head_that_is_discarded_is_neither_checked_nor_evaluated():
    config = tiny(dataset=arrays(), model="pretrained", init_from=stored(bgr()), new_head=True, optimizer="adamw")
    assert framework.check(config)
    with refused("random", "--workdir"):
        framework.evaluate(config)
    assert framework.train(config, "run")["final"]["accuracy"] == framework.evaluate(config, "run")["accuracy"]


def test_a_backbone_that_ends_in_a_map_teaches_once_it_is_marked():
    model = nearest_colour()
    file = stored(keras.Model(model.input, model.get_layer("stage1").output))
    message = refusal_of(framework.check, distilling(arrays(), file))
    assert "(8, 8, 3)" in message
    assert framework.train(distilling(arrays(), follow_command(message, file)), "run")["teacher_accuracy"][0] > 0.95


def test_a_record_in_memory_says_that_a_teacher_has_no_head():
    model = nearest_colour()
    backbone = StoredNetwork(keras.Model(model.input, model.get_layer("pool").output), has_head=False)
    assert (
        framework.train(tiny(dataset=arrays(), loss="kd", epochs=1), "run", teacher=backbone)["teacher_accuracy"][0]
        > 0.95
    )


def test_without_the_scan_other_class_names_are_still_refused():
    config = distilling(folders(), stored(nearest_colour(), names=["lion", *NAMES[1:]]), scan=False)
    with refused("other class names", "teacher.classes"):
        framework.check(config)
    with refused("other class names"):
        framework.make_bank(framework.Experiment(config), "teacher.keras", "bank.npy", scan="off")
    config["teacher"]["classes"] = [*sorted(NAMES)[:-1], "lion"]
    assert framework.check(config)


def test_an_option_that_cannot_act_is_refused():
    file = stored(nearest_colour())
    with refused("teacher.image_size=nearest"):
        framework.check(distilling(arrays(), file, image_size=16))
    assert framework.check(distilling(arrays(), file, image_size="nearest"))
    put_file("names.txt", "\n".join(NAMES))
    for cause, *flags in [
        ("no 'best'", "export", file, "--output=a.keras", "--weights=best"),
        ("no 'peer'", "export", file, "--output=a.keras", "--classifier=peer"),
        ("--config.epochs", "export", file, "--output=a.keras", "--config.epochs=3"),
        ("image_size", "convert", file, "--output=a.keras", "--image_size=16"),
        ("no classifier", "convert", file, "--output=a.keras", "--headless", "--class_names=names.txt"),
        ("for each", "convert", file, "--output=a.keras", "--mean=0.5", "--deviation=0.5"),
        ("--config.dataset.crop", "predict", file, "names.txt", "--config.dataset.crop=1"),
    ]:
        with refused(cause):
            tool(*flags)


def test_the_engine_leaves_a_users_teacher_as_it_is():
    @framework.register("teacher", "mine")
    class Mine(framework.Teacher):
        fingerprint, count, vetting = "mine", 2, framework.Vetting(["weak", "strong"])

        def predict(self, weights, views, stored, features):
            models = nearest_colour([0, *range(CLASSES - 1)]), nearest_colour()
            return framework.TeacherOutputs(tf.stack([framework.on_views(each, views) for each in models], -1))

    assert vars(framework.Experiment(tiny(dataset=arrays(), loss="kd", teacher="mine")).teacher) == {}


def with_exif(image):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    return encoded(image, exif=exif)


def drawn_in_alpha(image):
    return encoded(
        np.dstack([np.zeros_like(image), np.where(image[..., 0] > image[..., 0].mean(), 255, 0).astype(np.uint8)])
    )


KINDS_OF_PHOTO = {
    "wide": (encoded, {}),
    "whole and bicubic": (encoded, {"crop": "whole", "interpolation": "bicubic"}),
    "not averaged": (encoded, {"antialias": False, "image_size": (8, 12), "crop": 1.0}),
    "rotated": (with_exif, {}),
    "grey": (lambda image: encoded(image[..., 0]), {}),
    "palette": (lambda image: encoded(image, mode="P"), {}),
    "16 bits": (lambda image: encoded(image[..., 0].astype(np.uint16) << 8), {}),
    "12 bits": (lambda image: encoded(image[..., 0].astype(np.uint16) << 4, "TIFF"), {}),
    "10 bits of colour": (lambda image: tf.io.encode_png(image.astype(np.uint16) << 2).numpy(), {}),
    "a drawing": (drawn_in_alpha, {}),
    "a mask": (lambda image: encoded(np.dstack([image, image[..., :1] // 128 * 255])), {}),
}


def manuals_lines(*numbers):
    """Runs these blocks of the manual, and returns what they print and the pixels that they classify."""
    blocks, names = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "export.md").read_text(), re.DOTALL), {}
    definitions, _, last = blocks[0].rstrip().rpartition("\n")
    exec(definitions, names)
    classify, shown = names["classify"], []
    names["classify"] = lambda pixels: shown.append(pixels) or classify(pixels)
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        for number in numbers:
            exec(blocks[number] if number else last, names)
    return printed.getvalue().strip(), shown[0]


def export_untrained(section, **changes):
    experiment = framework.Experiment(tiny(dataset=section, holdout=1, batch_size=2, **changes))
    record = experiment.student_as_stored()
    internal.write_keras_file(record.model, record.facts(), "student.keras")
    tool("export", "student.keras", "--output=student.onnx")
    return experiment, experiment.inference.images(experiment.dataset.train, np.arange(1)).numpy()


@pytest.mark.parametrize("kind", KINDS_OF_PHOTO)
def test_the_manuals_lines_see_a_photo_as_the_run_does(kind):
    encode, options = KINDS_OF_PHOTO[kind]
    for number in range(4):
        put_file(f"data/{'ab'[number // 2]}/{number}.png", encode(picture(number, 30, 50)))
    shutil.copy("data/a/0.png", "photo.jpg")
    experiment, expected = export_untrained({"name": "image_folder", "data_dir": "data", "image_size": 8} | options)
    name, pixels = manuals_lines(0)
    np.testing.assert_allclose(pixels, expected[0], atol=1.51)
    assert name == "ab"[np.argmax(experiment.student.model(expected))]


@pytest.mark.parametrize("mode", ["torchvision", "transformers", "squash"])
@pytest.mark.parametrize("shape", [(37, 50), (61, 30)])
def test_the_manuals_lines_crop_as_a_hub_models_library_does(mode, shape):
    for number in range(4):
        put_file(f"data/{'ab'[number // 2]}/{number}.png", encoded(picture(number, *shape)))
    shutil.copy("data/a/0.png", "photo.jpg")
    options = {"image_size": 16, "crop": 0.875, "crop_mode": mode, "interpolation": "bicubic"}
    _, expected = export_untrained({"name": "image_folder", "data_dir": "data"} | options)
    np.testing.assert_allclose(manuals_lines(0)[1], expected[0], atol=1.51)


@pytest.mark.parametrize(
    ("stored_as", "options"),
    [
        (lambda x: x[..., ::-1] / 127.5 - 1, {"pixel_range": (-1, 1), "channel_order": "bgr"}),
        (lambda x: x[..., 0] > 128, {}),
        (lambda x: np.concatenate([x, x[..., :2]], -1) * 16.0, {"pixel_range": (0, 4080), "axes": "nhwc"}),
    ],
)
def test_the_manuals_lines_see_an_array_as_the_run_does(stored_as, options):
    images, labels = draw(24)
    np.savez("data.npz", x=stored_as(images), y=labels)
    np.save("image.npy", stored_as(images)[0])
    experiment, expected = export_untrained({"name": "npz", "path": "data.npz"} | options)
    name, pixels = manuals_lines(1)
    np.testing.assert_allclose(pixels, expected[0], atol=1e-3)
    assert name == str(np.argmax(experiment.student.model(expected)))
    assert json.dumps(framework.load_stored("student.onnx").reading) == json.dumps(experiment.dataset.reading)
