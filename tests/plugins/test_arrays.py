"""The datasets npz and digits."""

import numpy as np
import pytest

import framework
from framework import ArraySplit
from tests.support import DATA, dataset, refused, tiny


@pytest.mark.parametrize(
    ("changes", "fragments"),
    [
        ({"y_test": np.r_[DATA["y_test"][:-1], 10]}, ["example 36", "label 10"]),
        ({"y_train": np.r_[DATA["y_train"][:-1], 255]}, ["example 63", "label 255"]),
        ({"y_train": np.r_[-2, DATA["y_train"][1:]]}, ["example 0", "label -2"]),
        ({"y_train": DATA["y_train"][1:]}, ["64 images but 63 labels"]),
        ({"y_train": np.eye(10)[DATA["y_train"]] * 0.9 + 0.01}, ["not one-hot", "one whole number"]),
        ({"y_train": np.eye(10)[DATA["y_train"]] + np.eye(10)[3]}, ["not one-hot"]),
        ({"y_train": np.eye(10)[DATA["y_train"]], "y_test": np.eye(11)[DATA["y_test"]]}, ["11 one-hot columns"]),
        ({"y_train": np.array(["a", "b"] * 32)}, ["numbers for labels"]),
        ({"y_train": np.array(["a", "b"] * 32), "y_test": np.array(["c"] * 37)}, ["example 0", "class 'c'"]),
        ({"y_train": np.array(["a", "b"] * 32, object)}, ["astype(str)"]),
        ({"y_train": np.array(["a", "b"] * 32), "y_test": np.array(["a", "nan"] * 19)[:37]}, ["example 1", "no label"]),
        ({"y_train": np.array(["a", "b"] * 32), "y_test": np.eye(2)[[0] * 37]}, ["numbers for labels"]),
        ({"y_train": np.arange(64) % 3 + 1, "y_test": np.arange(37) % 3}, ["from 1 to 3", "from 0 to 2"]),
        ({"y_train": np.ones(64)}, ["one class"]),
        ({"x_test": DATA["x_test"] // 200}, ["up to 1 ", "alike"]),
        ({"x_train": DATA["x_train"] / 255}, ["0 to 255"]),
        ({"x_train": DATA["x_train"].transpose(0, 3, 1, 2)}, ["channels first"]),
        ({"x_test": DATA["x_test"][:, :5]}, ["one shape"]),
        ({"x_test": DATA["x_test"][:0], "y_test": DATA["y_test"][:0]}, ["empty"]),
    ],
)
def test_a_bad_npz(changes, fragments):
    np.savez("data.npz", **DATA | changes)
    with refused("data.npz", *fragments):
        dataset(name="npz", path="data.npz")


def test_an_npz_as_keras_gives_its_data():
    np.savez(
        "data.npz", **{key: array[..., 0] / 1.0 if key[0] == "x" else array[:, None] for key, array in DATA.items()}
    )
    loaded = dataset(name="npz", path="data.npz")
    assert (loaded.image_shape, loaded.classes) == ((6, 6, 1), 10)
    np.testing.assert_array_equal(loaded.train.read(np.arange(64)), DATA["x_train"][..., :1])


def saved_with(images=lambda x: x, labels=lambda y: y):
    np.savez("data.npz", **{key: (images if key[0] == "x" else labels)(array) for key, array in DATA.items()})
    return {"name": "npz", "path": "data.npz"}


@pytest.mark.parametrize(
    ("stored", "pixel_range"),
    [
        (lambda x: x / 255, (0, 1)),
        (lambda x: np.where(x == 255, 1.01, x / 255), (0, 1)),
        (lambda x: x / 127.5 - 1, (-1, 1)),
        (lambda x: x.astype(np.uint16) * 16, (0, 4080)),
    ],
)
def test_another_range_is_asked_for_and_then_read(stored, pixel_range):
    section = saved_with(stored)
    with refused("dataset.pixel_range"):
        dataset(**section)
    loaded = dataset(**section, pixel_range=pixel_range)
    np.testing.assert_allclose(loaded.train.images, DATA["x_train"], atol=1e-3)
    np.testing.assert_allclose(loaded.test.images, DATA["x_test"], atol=1e-3)


def test_a_stated_range_is_checked_and_the_usual_one_changes_nothing():
    with refused("do not fit the pixel_range 0,1"):
        dataset(**saved_with(), pixel_range=(0, 1))
    for section in (saved_with(), saved_with(lambda x: x / 1.0)):
        stated = dataset(**section, pixel_range=(0, 255), axes="nhwc")
        assert stated.train.fingerprint == dataset(**section).train.fingerprint


def test_images_of_two_levels():
    assert np.array_equal(dataset(**saved_with(lambda x: x > 99)).train.images, (DATA["x_train"] > 99) * 255)
    with refused("pixel_range=0,1"):
        dataset(**saved_with(lambda x: (x > 99).astype(np.uint8)))


@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        *(((16, 16, channels), "nchw") for channels in (1, 2, 3, 4, 13, 16, 40)),
        ((12, 20, 4), "nchw"),
        ((8, 9, 3), "hwcn"),
    ],
)
def test_another_order_of_axes_is_asked_for_and_then_read(shape, axes):
    images, labels = np.random.default_rng(0).integers(0, 256, (6, *shape), np.uint8), np.arange(6) % 2
    stored = np.einsum(f"nhwc->{axes}", images)
    np.savez("data.npz", x_train=stored, y_train=labels, x_test=stored, y_test=labels)
    with refused(f"dataset.axes={axes}"):
        dataset(name="npz", path="data.npz")
    np.testing.assert_array_equal(dataset(name="npz", path="data.npz", axes=axes).test.images, images)
    with refused("'nhw' do not describe"):
        dataset(name="npz", path="data.npz", axes="nhw")


@pytest.mark.parametrize("shape", [(16, 16, 13), (9, 9, 200), (32, 16, 5), (2, 40, 3)])
def test_many_channels_that_are_plainly_last_need_no_option(shape):
    assert ArraySplit(np.zeros((2, *shape), np.uint8), np.arange(2)).images.shape[1:] == shape


@pytest.mark.parametrize(("images", "labels"), [("{}_images", "{}_labels"), ("X_{}", "Y_{}"), ("{}X", "{}Y")])
def test_the_usual_keys(images, labels):
    rows = {"train": slice(0, 40), "val": slice(40, 50), "test": slice(50, 64)}
    arrays = {images.format(name): DATA["x_train"][part] for name, part in rows.items()}
    np.savez("data.npz", **arrays, **{labels.format(name): DATA["y_train"][part, None] for name, part in rows.items()})
    loaded = dataset(name="npz", path="data.npz", classes=10)
    for split, part in zip((loaded.train, loaded.validation, loaded.test), rows.values(), strict=True):
        assert np.array_equal(split.images, DATA["x_train"][part])
        assert np.array_equal(split.labels, DATA["y_train"][part])


def test_a_refusal_lists_the_keys():
    np.savez("data.npz", DATA["x_train"], DATA["y_train"])
    with refused("['arr_0', 'arr_1']", "x_train"):
        dataset(name="npz", path="data.npz")
    np.savez("data.npz", images=DATA["x_train"], labels=DATA["y_train"])
    with refused("['images', 'labels']", "holdout"):
        dataset(name="npz", path="data.npz")


@pytest.mark.parametrize("kind", ["U", "S", "one-hot"])
def test_labels_as_text_or_one_hot(kind):
    names = [f"class {number + 5}" for number in range(10)]
    table = np.eye(10) if kind == "one-hot" else np.array(names, kind)
    loaded = dataset(**saved_with(labels=table.__getitem__))
    assert loaded.class_names == tuple(map(str, range(10)) if kind == "one-hot" else names)
    assert np.array_equal(loaded.train.labels, DATA["y_train"]) and np.array_equal(loaded.test.labels, DATA["y_test"])


def test_digits():
    loaded = dataset(name="digits")
    assert (len(loaded.train), len(loaded.test), loaded.classes, loaded.train.images.max()) == (1438, 359, 10, 255)


@pytest.mark.parametrize(
    ("images", "option"),
    [(np.full((2, 8, 8, 1), 3.5, np.float32), "pixel_range"), (np.ones((2, 8, 8, 8), np.uint8), "axes")],
)
def test_a_plugins_doubtful_arrays_are_refused_until_an_argument_says_what_holds(images, option):
    with refused(f"`{option}` is an argument of ArraySplit"):
        ArraySplit(images, np.arange(2))
    stated = ArraySplit(images, np.arange(2), **{option: (0, 255) if option == "pixel_range" else "nhwc"})
    np.testing.assert_array_equal(stated.images, images)


@pytest.mark.parametrize("images", [np.full((2, 8, 8), 0.5), np.full((2, 8, 8), np.nan), np.ones((2, 3, 8, 8), int)])
def test_a_plugins_wrong_arrays_are_refused(images):
    with refused("ArraySplit"):
        ArraySplit(images, np.arange(2))


def test_labels_from_one_are_refused_unless_the_classes_are_stated():
    section = saved_with(labels=lambda y: y + 1)
    with refused("begin at 1", "dataset.classes=11"):
        framework.check(tiny(dataset=section))
    assert np.array_equal(dataset(**section, classes=11).train.labels, DATA["y_train"] + 1)


def test_more_than_slight_clipping_is_told(notes):
    dataset(**saved_with(), pixel_range=(0, 250))
    assert "clipped" not in notes()
    dataset(**saved_with(), pixel_range=(0, 200))
    assert "clipped to 0,200" in notes()
