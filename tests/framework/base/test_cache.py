"""Every kind of entry is made again when it is damaged."""

import os
import re
import resource
import shutil
from pathlib import Path

import numpy as np
import pytest

import framework
from framework import StillhouseError
from framework.internal import CacheEntry, cached
from plugins.readers import hugging_face
from plugins.teachers import _store
from tests.known_teachers import arrays, draw, folders, nearest_colour
from tests.plugins.test_replay import replaying, seen_in_training
from tests.support import BANK, DATA, encoded, put_file, refused, tiny, tool


def index():
    return framework.Experiment(
        tiny(dataset=folders(range(2)) if not Path("images").exists() else FOLDER)
    ).dataset.train.fingerprint


FOLDER = {"name": "image_folder", "data_dir": "images", "image_size": 8}


def checksums():
    class Plain(framework.Split):
        labels, fingerprint = DATA["y_train"], "plain"

        def read(self, indices):
            return DATA["x_train"][indices]

    return Plain().checksums


def scan():
    return framework.Experiment(tiny(loss="kd", teacher=BANK)).teacher.fingerprint


def conversion():
    put_file("hub/config.json", '{"architecture": "any", "mean": [0.5], "std": [0.5], "input_size": [3, 8, 8]}')
    put_file("hub/model.safetensors", "")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            hugging_face, "by_graph", lambda *_: framework.StoredNetwork(nearest_colour(), tuple("abcdefghijkl"))
        )
        network = framework.load_stored("hub/config.json")
    return network.class_names, network.model.get_weights()


def probe():
    return framework.Experiment(replaying(classes=0)).teacher.probes


def features():
    shutil.rmtree("cache/probes", ignore_errors=True)
    return probe()


def replayed():
    return [outputs.logits.numpy() for *_, outputs in seen_in_training(replaying(epochs=1))]


def teacher():
    nested = {"model": "linear", "epochs": 1, "batch_size": 32, "schedule": {"name": "constant", "learning_rate": 0.05}}
    experiment = framework.Experiment(tiny(loss="kd", teacher={"name": "snapshots", "experiment": nested, "count": 1}))
    experiment.prepare_teacher()
    return experiment.teacher.read(np.arange(64))


def flip_a_byte(file):
    data = bytearray(file.read_bytes() or b"0")
    data[len(data) // 2] ^= 0x40
    file.write_bytes(data)


KINDS = {
    "indexes": index,
    "checksums": checksums,
    "scanned-banks": scan,
    "converted": conversion,
    "probes": probe,
    "features": features,
    "replays": replayed,
}
DAMAGES = [Path.unlink, lambda file: os.truncate(file, file.stat().st_size // 2), flip_a_byte]


@pytest.mark.parametrize("kind", [*KINDS, pytest.param("teachers", marks=pytest.mark.slow)])
def test_an_entry_that_is_missing_cut_or_altered_is_made_again(kind):
    use = KINDS.get(kind, teacher)
    expected = use()
    for damage in DAMAGES:
        for with_checksums in (False, True):
            files = [each for each in Path("cache", kind).rglob("*") if each.is_file() and each.suffix != ".lock"]
            files = [each for each in files if with_checksums or each.name != ".checksums.json"]
            assert files
            for file in files:
                damage(file)
            np.testing.assert_equal(use(), expected)
            assert all(
                CacheEntry(kind, str(each.parent.relative_to(f"cache/{kind}"))).is_whole()
                for each in Path("cache", kind).rglob(".checksums.json")
            )


@pytest.mark.slow
def test_a_teacher_whose_snapshot_is_altered_is_trained_again(notes):
    expected = teacher()
    shutil.rmtree(next(Path("cache/teachers").glob("*/bank-*")))
    flip_a_byte(min(Path("cache/teachers").glob("*/run/snapshots/*.keras")))
    np.testing.assert_equal(teacher(), expected)
    assert notes().count("Training the teacher first") == 2


def test_a_full_disk_is_named_and_costs_no_earlier_work(monkeypatch, notes):
    monkeypatch.setattr(_store, "SECONDS_BETWEEN_SAVES", 0)
    limits, save, saves = resource.getrlimit(resource.RLIMIT_FSIZE), _store.OutputStore._save, []

    def until_the_disk_is_full(*arguments):
        saves.append(arguments)
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]) if len(saves) == 3 else limits)
        try:
            save(*arguments)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    monkeypatch.setattr(_store.OutputStore, "_save", until_the_disk_is_full)
    with pytest.raises(StillhouseError, match=r"cannot write .*replays"):
        replayed()
    replayed()
    assert re.findall(r"outputs for (\d+) views", notes()) == ["48", "16"]


@pytest.mark.slow
def test_a_new_photo_costs_only_its_own_views_wherever_it_sorts(notes):
    config = replaying(epochs=2) | {"dataset": folders(each=4)}
    before = {}
    for photo in (None, "images/train/ant/00.png"):
        if photo:
            put_file(photo, encoded(draw(1, seed=9)[0][0]))
        for _, views, outputs in seen_in_training(config):
            for view, logits in zip(views, outputs.logits.numpy(), strict=True):
                np.testing.assert_array_equal(before.setdefault(view.tobytes(), logits), logits)
    assert re.findall(r"outputs for (\d+) views", notes()) == ["96", "2"] and len(before) <= 98


def test_views_that_depend_on_an_images_place_are_not_shared_with_another_order(notes):
    import tensorflow as tf

    def late():
        return framework.Augmentation(lambda x, draws: tf.where((draws.indices == 47)[:, None, None, None], 255 - x, x))

    framework.register("augmentation")(late)
    config = replaying(epochs=1, augmentation="late")
    framework.Experiment(config).prepare_teacher()
    np.savez("data.npz", **{key: each[::-1] for key, each in np.load("data.npz").items()})
    framework.Experiment(config).prepare_teacher()
    assert re.findall(r"outputs for (\d+) views", notes()) == ["48", "48"]


def test_an_image_that_a_split_has_twice_is_stored_once_and_no_file_stays_open(notes):
    config, data = replaying(epochs=1), dict(np.load(arrays(count=48)["path"]))
    np.savez("data.npz", **data | {key: np.tile(data[key][:16].T, 3).T for key in ("x_train", "y_train")})
    model = framework.load_network("teacher.keras")
    for _, views, outputs in seen_in_training(config):
        np.testing.assert_allclose(outputs.logits[:, 0, :, 0], model(views[:, 0]), atol=1e-4)
        assert not [each for each in Path("/proc/self/fd").iterdir() if "replays" in os.path.realpath(each)]
    assert "for 16 views" in notes()


def test_the_tool_lists_sizes_and_last_use_and_removes_only_what_is_named():
    for kind, key, size in (("a", "one", 2_500_000), ("a", "two", 1), ("b", "three", 1)):
        os.utime(cached(kind, key, lambda folder, size=size: (folder / "file").write_bytes(bytes(size))), (1e9, 1e9))
    cached("a", "two", None)
    one, two, _ = tool("cache").splitlines()[1:-1]
    assert one.split()[:2] == ["a/one", "2.50MB"] and "2001-09-" in one and "2001" not in two
    with refused("'../b'"):
        tool("cache", "--remove", "a", "../b")
    with refused("in use"), CacheEntry("a", "two").locked():
        tool("cache", "--remove", "a")
    with refused("--remove"):
        tool("cache", "a")
    tool("cache", "--remove", "a/one", "b")
    assert [line.split()[0] for line in tool("cache").splitlines()[1:-1]] == ["a/two"]
