"""Teachers as they come: of another size, with other classes, in other files, or as a function."""

import threading
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

import framework
from framework.nets.resizing import resizer
from tests.known_teachers import NAMES, arrays, distilling, draw, expected_logits, folders, nearest_colour, stored
from tests.support import logged, refused, tiny

L = keras.layers
IMAGES = draw(6)[0].astype(np.float32)


def taught(config, images=IMAGES):
    teacher = framework.Experiment(config).teacher
    return teacher.predict(list(map(tf.constant, teacher.weights)), images[:, None], None, ()).logits[:, 0, :, 0]


def behind(*layers):
    return keras.Sequential([keras.Input((8, 8, 3)), L.Rescaling(1.0), *layers])


def with_outputs(model, *keys):
    return keras.Model(
        model.input, dict(zip(keys, [model.get_layer("pool").output, model.output][-len(keys) :], strict=True))
    )


def with_softmax_layer():
    model = nearest_colour()
    return keras.Model(model.input, L.Softmax()(model.output))


@pytest.mark.parametrize(
    ("make", "file"),
    [
        (lambda: nearest_colour(activation="sigmoid"), "t.keras"),
        (lambda: behind(nearest_colour(), L.Activation("sigmoid")), "t.keras"),
        (lambda: behind(nearest_colour(activation="softmax")), "t.keras"),
        (lambda: behind(behind(with_softmax_layer())), "t.keras"),
        (lambda: with_outputs(nearest_colour(activation="softmax"), "scores"), "t.keras"),
        (lambda: with_outputs(nearest_colour(), "embedding", "logits"), "t.keras"),
        (lambda: nearest_colour(activation="softmax"), "t.h5"),
        (lambda: nearest_colour(size=None), "t.keras"),
    ],
)
def test_ordinary_keras_files_give_their_logits(make, file):
    np.testing.assert_allclose(taught(distilling(arrays(), stored(make(), file))), expected_logits(IMAGES), atol=1e-3)


def test_a_binary_teacher_keeps_its_probability():
    model = keras.Sequential([keras.Input((8, 8, 3)), L.Rescaling(0.001), L.Flatten(), L.Dense(1, "sigmoid")])
    logits = taught(distilling(arrays([0, 1]), stored(model)))
    np.testing.assert_allclose(tf.nn.softmax(logits)[:, 1:], model(IMAGES), atol=1e-6)


def test_what_cannot_be_read_is_refused_with_its_cause():
    model = nearest_colour()
    model.export("exported", verbose=False)
    model.save_weights("t.weights.h5")
    strangers = eval("lambda pixels: pixels / 255 * 255")  # One in this file would count as the user's own.
    lambda_file = stored(behind(L.Lambda(strangers), model), "lambda.keras")
    cases = {
        "exported": ["is a SavedModel", "make_bank"],
        "t.weights.h5": ["weights without a network", "model.save"],
        lambda_file: ["Lambda", "Rescaling", "make_bank"],
        stored(with_outputs(model, "a", "b"), "dict.keras"): ["the outputs a, b", "model.output[KEY]"],
        stored(keras.Model(model.input, [model.output, model.output * 2]), "list.keras"): ["2 outputs"],
        stored(nearest_colour(range(5)), "fewer.keras"): ["5 outputs", "12 classes", "new_head=true"],
        stored(nearest_colour(range(20)), "more.keras"): ["20 outputs", "teacher.classes"],
    }
    for source, causes in cases.items():
        with refused(source, *causes):
            framework.check(distilling(arrays(), source))
    function = tf.saved_model.load("exported")
    framework.make_bank(framework.Experiment(tiny(dataset=arrays())), function.serve, Path("bank.npy"))
    np.testing.assert_allclose(np.load("bank.npy")[..., 0], expected_logits(draw(192)[0]), atol=1e-3)


@pytest.mark.parametrize(("old", "new"), [((8, 8), (20, 28)), ((30, 17), (8, 8))])
def test_resizing_is_pillows(old, new):
    image = np.random.default_rng(0).uniform(0, 255, old).astype(np.float32)
    expected = np.array(Image.fromarray(image).resize(new[::-1], Image.BILINEAR))
    resized = tf.function(resizer((*old, 1), (*new, 3)), jit_compile=True)(image[None, ..., None])
    np.testing.assert_allclose(resized[0], np.stack([expected] * 3, -1), atol=1e-2)


@pytest.mark.slow
@pytest.mark.parametrize(("size", "feature"), [(16, (16, 16, 3)), (None, (8, 8, 3))])
def test_a_teacher_of_another_or_of_any_size_keeps_its_features(size, feature):
    config = distilling(arrays(count=48), stored(nearest_colour(size=size)))
    config |= {
        "model": {"name": "resnet", "depth": 8},
        "loss": {"name": "fitnet", "feature": "stage1", "hint_weight": 1e-4},
    }
    assert framework.Experiment(config).teacher.feature_shapes("stage1") == [feature]
    assert framework.train(config, "run")["teacher_accuracy"] == [1]
    assert all(hint > 1000 for hint in logged("run", key="hint"))


def test_classes_are_matched_and_cut_down_by_name():
    source = stored(nearest_colour(), names=[name.upper() for name in NAMES])
    config = distilling(folders([0, 4, 1]), source, scan=False)
    np.testing.assert_allclose(taught(config), expected_logits(IMAGES, [1, 4, 0]), atol=1e-3)
    (model,) = framework.Experiment(config).teacher.keras_models()
    np.testing.assert_allclose(model(IMAGES), expected_logits(IMAGES, [1, 4, 0]), atol=1e-3)
    other = config | {"teacher": config["teacher"] | {"classes": [4, 1, 0]}}
    assert framework.Experiment(other).teacher.fingerprint != framework.Experiment(config).teacher.fingerprint
    for classes, cause in (([1, 1, 0], "2 of them distinct"), ([1, 2, 12], "has '12'"), (["a", 1, 2], "has 'a'")):
        with refused(cause):
            framework.check(distilling(config["dataset"], source, classes=classes))


def test_imagenets_classes_are_found_by_their_wordnet_ids(monkeypatch):
    """With a made-up list in the place of timm's."""
    source = stored(nearest_colour([number % 27 for number in range(1000)]))
    config = distilling(folders([0, 1], ["n00000900-one", "n00000031"]), source)
    monkeypatch.setenv("STILLHOUSE_TORCH_PYTHON", "false")
    with refused("pip install --no-deps timm", "teacher.classes"):
        framework.check(config)
    Path("site/timm/data/_info").mkdir(parents=True)
    Path("site/timm/__init__.py").write_text("raise ImportError")
    Path("site/timm/data/_info/imagenet_synsets.txt").write_text("\n".join(f"n{number:08}" for number in range(1000)))
    Path("site/timm/data/_info/imagenet_synset_to_lemma.txt").write_text(
        "".join(f"n{n:08}\tthing\n" for n in range(1000))
    )
    monkeypatch.syspath_prepend(Path("site").absolute())
    np.testing.assert_allclose(taught(config), expected_logits(IMAGES, [31 % 27, 900 % 27]), atol=1e-3)


def test_a_function_makes_a_bank():
    busy = threading.Lock()

    def teacher(pixels):
        assert isinstance(pixels, np.ndarray) and pixels.dtype == np.float32 and busy.acquire(blocking=False)
        logits = expected_logits(pixels, range(20))
        pixels[:] = 0
        busy.release()
        return logits

    experiment = framework.Experiment(tiny(dataset=arrays([7, 3]), eval_batch_size=16))
    framework.make_bank(experiment, [teacher, teacher], Path("bank.npy"), classes=[7, 3])
    expected = expected_logits(draw(192, [7, 3])[0], [7, 3])
    np.testing.assert_allclose(np.load("bank.npy"), np.stack([expected] * 2, -1), atol=1e-3)
    assert framework.train(distilling(arrays([7, 3]), path="bank.npy"), "run")["teacher_accuracy"] == [1, 1]
    for wrong, cause in (
        (teacher, "20 outputs"),
        (lambda pixels: pixels, "[images, classes]"),
        (lambda pixels: {"logits": pixels}, "[images, classes]"),
        (lambda pixels: np.full((len(pixels), 2), 0.5), "probabilities"),
    ):
        with refused(cause):
            framework.make_bank(experiment, wrong, Path("wrong.npy"))
