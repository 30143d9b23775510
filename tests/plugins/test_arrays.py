"""The datasets npz and digits."""

import numpy as np
import pytest

from tests.support import DATA, dataset, refused


@pytest.mark.parametrize(
    ("changes", "fragments"),
    [
        ({"y_test": np.r_[DATA["y_test"][:-1], 10]}, ["example 36", "label 10"]),
        ({"y_train": np.r_[DATA["y_train"][:-1], 255]}, ["example 63", "label 255"]),
        ({"y_train": np.r_[-1, DATA["y_train"][1:]]}, ["example 0", "label -1"]),
        ({"y_train": DATA["y_train"][1:]}, ["64 images but 63 labels"]),
        ({"y_train": np.eye(10)[DATA["y_train"]]}, ["one whole number"]),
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


def test_digits():
    loaded = dataset(name="digits")
    assert (len(loaded.train), len(loaded.test), loaded.classes, loaded.train.images.max()) == (1438, 359, 10, 255)
