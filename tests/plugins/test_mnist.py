import gzip
import shutil
import struct
from pathlib import Path

import numpy as np
import pytest

import framework
from framework import internal
from plugins.datasets import mnist
from tests.support import dataset, refused, tiny

IMAGES, LABELS = np.random.default_rng(0).integers(0, 256, (30, 28, 28), np.uint8), np.uint8(np.arange(30) * 7 % 10)


def write_idx(folder="data", separator="-", ending=""):
    Path(folder).mkdir(parents=True)
    for split, rows in (("train", slice(20)), ("t10k", slice(20, 30))):
        for kind, magic, array in (("images", 2051, IMAGES[rows]), ("labels", 2049, LABELS[rows])):
            data = struct.pack(f">{array.ndim + 1}i", magic, *array.shape) + array.tobytes()
            path = Path(folder, f"{split}-{kind}{separator}idx{array.ndim}-ubyte{ending}")
            path.write_bytes(gzip.compress(data) if ending else data)


def write_npz(path):
    np.savez(path, x_train=IMAGES[:20], y_train=LABELS[:20], x_test=IMAGES[20:], y_test=LABELS[20:])


def assert_right(found):
    np.testing.assert_array_equal(np.concatenate([found.train.images, found.test.images]), IMAGES[..., None])
    assert [*found.train.labels, *found.test.labels] == LABELS.tolist()
    assert found.class_names == tuple("0123456789")


@pytest.mark.parametrize("form", [("data",), ("data", "."), ("data", "-", ".gz"), ("data/MNIST/raw",), ("data/raw",)])
def test_the_files_as_people_have_them(form):
    write_idx(*form)
    Path(form[0], "t10k-labels-idx1-ubyte" if "." in form else "other").mkdir()
    assert_right(dataset(name="mnist", data_dir="data"))


def test_a_file_that_was_unpacked_under_its_name_may_stand_for_its_folder():
    write_idx(ending=".gz")
    path = Path("data/train-images-idx3-ubyte.gz")
    path.write_bytes(gzip.decompress(path.read_bytes()))
    assert_right(dataset(name="mnist", data_dir=str(path)))


def test_a_page_in_place_of_keras_file_is_named():
    Path("mnist.npz").write_text("<html>" * 9)
    with refused("mnist.npz", "not a zip file"):
        dataset(name="mnist", data_dir="mnist.npz")


def test_keras_file_is_named_or_found_or_downloaded_once(monkeypatch):
    write_npz("mnist.npz")
    assert_right(dataset(name="mnist", data_dir="mnist.npz"))
    monkeypatch.setenv("KERAS_HOME", "keras")
    with refused("a check writes nothing"):
        framework.check(tiny(dataset="mnist"))
    asked = []
    monkeypatch.setattr(mnist, "download", lambda urls, target, _: asked.append(shutil.copy("mnist.npz", target)))
    for _ in range(2):
        assert_right(dataset(name="mnist"))
    shutil.rmtree("cache/downloads")
    Path("keras/datasets").mkdir(parents=True)
    shutil.copy("mnist.npz", "keras/datasets")
    assert_right(dataset(name="mnist"))
    assert len(asked) == 1


@pytest.mark.parametrize("ending", ["", ".gz"])
def test_a_damaged_or_missing_file_is_named(ending):
    write_idx(ending=ending)
    path = Path(f"data/t10k-images-idx3-ubyte{ending}")
    whole = path.read_bytes()
    for data in (b"", whole[:10], whole[:-5], whole + b"more", b"<html>" * 9):
        path.write_bytes(data)
        with refused(path.name, "Fetch it again"):
            dataset(name="mnist", data_dir="data")
    path.unlink()
    with refused("lacks the file t10k"):
        dataset(name="mnist", data_dir="data")
    with refused("nowhere has neither"):
        dataset(name="mnist", data_dir="nowhere")


@pytest.mark.slow
def test_the_papers_experiment_trains_and_the_limit_on_the_weights_holds():
    write_idx()
    short = {"epochs": 2, "batch_size": 10, "micro_batch_size": 5}
    flags = short | {f"teacher.experiment.{key}": value for key, value in short.items()} | {"dataset.data_dir": "data"}
    flags = {key: str(value) for key, value in flags.items()} | {"teacher.scan": "false", "model.max_norm": "0.5"}
    summary = framework.train(internal.config_from_flags("experiments/mnist_hinton.py", flags), "run")
    assert summary["parameters"] == 785 * 800 + 801 * 800 + 801 * 10
    lengths = np.linalg.norm(framework.load_network("run").get_layer("stage2").kernel.numpy(), axis=0)
    assert 0.45 < lengths.min() <= lengths.max() < 0.5001
