import dataclasses
import hashlib
import http.server
import io
import pickle
import tarfile
import threading
from pathlib import Path

import numpy as np
import pytest

import framework
from framework import InputError
from plugins.datasets import _cifar_files, cifar
from tests.support import dataset, encoded, mutations, refused, tiny
from tools.records import write_shards

IMAGES = np.random.default_rng(0).integers(0, 256, (14, 32, 32, 3), np.uint8)
LABELS = np.arange(14) * 7 % 10


def files(classes=10, binary=True):
    """Eleven training images and three test images, by path."""
    names = [f"data_batch_{n}" for n in range(1, 6)] if classes == 10 else ["train"]
    parts = dict(zip(names, np.array_split(np.arange(11), len(names)), strict=True))
    parts["test_batch" if classes == 10 else "test"] = np.arange(11, 14)
    folder = {10: ["cifar-10-batches-py", "cifar-10-batches-bin"], 100: ["cifar-100-python", "cifar-100-binary"]}
    contents = {}
    for name, rows in parts.items():
        planes, labels = IMAGES[rows].transpose(0, 3, 1, 2).reshape(len(rows), -1), LABELS[rows]
        if binary:
            coarse = [] if classes == 10 else [19 - labels]
            contents[f"{name}.bin"] = np.column_stack([*coarse, labels, planes]).astype(np.uint8).tobytes()
        else:
            contents[name] = pickle.dumps(
                {b"data": planes, b"labels" if classes == 10 else b"fine_labels": labels.tolist()}
            )
    return {f"{folder[classes][binary]}/{name}": data for name, data in contents.items()}


def unpack(contents, root="data"):
    for name, data in contents.items():
        Path(root, name).parent.mkdir(parents=True, exist_ok=True)
        Path(root, name).write_bytes(data)


def archive(contents):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as tar:
        for name, data in contents.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            tar.addfile(member, io.BytesIO(data))
    return packed.getvalue()


def assert_right(loaded):
    np.testing.assert_array_equal(np.concatenate([loaded.train.images, loaded.test.images]), IMAGES)
    np.testing.assert_array_equal(loaded.train.labels, LABELS[:11])
    np.testing.assert_array_equal(loaded.test.labels, LABELS[11:])


@pytest.mark.parametrize("binary", [True, False])
@pytest.mark.parametrize("classes", [10, 100])
def test_every_form_and_place(classes, binary):
    contents = files(classes, binary)
    unpack(contents, "root")
    packed = f"cifar-{classes}-{'binary' if binary else 'python'}.tar.gz"
    unpack({packed: archive(contents | {"../escaped": b"x", "/escaped": b"x"})}, "packed")
    for place in ("root", Path("root", next(iter(contents))).parent, "packed", f"packed/{packed}"):
        assert_right(loaded := dataset(name=f"cifar{classes}", data_dir=place))
        assert loaded.classes == classes
    assert not list(Path().rglob("escaped"))
    with refused("holds no CIFAR"):
        dataset(name=f"cifar{110 - classes}", data_dir="root")


def test_tfds():
    import tensorflow as tf

    def record(row):
        example = tf.train.Example()
        example.features.feature["id"].bytes_list.value.append(b"train_1")
        example.features.feature["image"].bytes_list.value.append(encoded(IMAGES[row]))
        example.features.feature["label"].int64_list.value.append(LABELS[row])
        return example.SerializeToString()

    folder = Path("home/tensorflow_datasets/cifar10/3.0.2")
    folder.mkdir(parents=True)
    write_shards(folder, "cifar10-train.tfrecord", [map(record, range(11))])
    write_shards(folder, "cifar10-test.tfrecord", [map(record, range(11, 14))])
    for place in (None, folder, "home/tensorflow_datasets"):
        assert_right(dataset(name="cifar10", data_dir=place))


@pytest.mark.parametrize("root", ["home/.keras/datasets/cifar-10-batches-py-target", "home/.keras/datasets", "data"])
def test_the_usual_caches(root, server):
    unpack(files(binary=False), root)
    assert_right(dataset(name="cifar10"))
    assert not server.asked


@pytest.mark.parametrize(
    ("edit", "fragments"),
    [
        (lambda data: data[:-1], ["data_batch_2.bin", "truncated"]),
        (lambda data: b"", ["data_batch_2.bin", "truncated"]),
        (lambda data: data[:3073] + b"\x0a" + data[3074:], ["data_batch_2.bin, record 1", "label 10"]),
        (lambda data: None, ["no data_batch_2.bin"]),
    ],
)
def test_a_bad_file(edit, fragments):
    unpack({name: kept for name, data in files().items() if (kept := edit(data) if "_2" in name else data) is not None})
    with refused(*fragments):
        dataset(name="cifar10", data_dir="data")


def test_a_mutated_binary_file_is_read_as_it_stands_or_refused():
    unpack(files())
    path, outcomes = Path("data/cifar-10-batches-bin/test_batch.bin"), set()
    for data in mutations(path.read_bytes(), seed=0, count=100):
        path.write_bytes(data)
        valid = len(data) > 0 and len(data) % 3073 == 0 and max(data[::3073]) < 10
        outcomes.add(valid)
        if valid:
            test = dataset(name="cifar10", data_dir="data").test
            assert np.c_[test.labels, test.images.transpose(0, 3, 1, 2).reshape(-1, 3072)].ravel().tolist() == list(
                data
            )
        else:
            with refused("test_batch.bin"):
                dataset(name="cifar10", data_dir="data")
    assert outcomes == {True, False}


def test_a_mutated_archive_is_read_right_or_refused():
    refusals = 0
    for data in mutations(archive(files(binary=False)), seed=0, count=100):
        Path("cifar.tar.gz").write_bytes(data)
        try:
            assert_right(dataset(name="cifar10", data_dir="cifar.tar.gz"))
        except InputError as error:
            refusals += "cifar.tar.gz" in str(error)
    assert refusals > 90


@pytest.fixture
def server(monkeypatch):
    """Two mirrors on loopback, which act as `server.behaviour` says."""
    data = archive(files(binary=False))

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            behaviour = httpd.behaviour[len(httpd.asked)]
            httpd.asked.append(self.path)
            self.send_response(404 if behaviour == "absent" else 200)
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            self.wfile.write({"cut": data[:999], "altered": data[::-1]}.get(behaviour, data))

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as httpd:
        httpd.asked = []
        monkeypatch.setattr(_cifar_files, "MIRRORS", [f"http://127.0.0.1:{httpd.server_port}/{n}/" for n in "ab"])
        monkeypatch.setattr(
            cifar, "CIFAR10", dataclasses.replace(cifar.CIFAR10, sha256=hashlib.sha256(data).hexdigest())
        )
        threading.Thread(target=httpd.serve_forever, args=[0.01]).start()
        yield httpd
        httpd.shutdown()


def test_the_download_tries_the_next_mirror_and_is_cached(server):
    server.behaviour = ["absent", "whole"]
    assert_right(dataset(name="cifar10"))
    assert_right(dataset(name="cifar10"))
    assert server.asked == ["/a/cifar-10-python.tar.gz", "/b/cifar-10-python.tar.gz"]


def test_a_failed_download_leaves_nothing(server):
    server.behaviour = ["cut", "altered"]
    with refused("cut off", "wrong checksum", "dataset.data_dir"):
        dataset(name="cifar10")
    assert not list(Path("cache/downloads").iterdir())


def test_neither_a_wrong_data_dir_nor_a_check_downloads(server):
    with refused("does not exist"):
        dataset(name="cifar10", data_dir="nowhere")
    with refused("a check writes nothing"):
        framework.check(tiny(dataset="cifar10"))
    assert not server.asked
