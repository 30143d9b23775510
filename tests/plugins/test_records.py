import gzip
import json
import os
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import framework
from framework import InputError
from plugins.datasets import imagenet
from tests.support import dataset, encoded, hollow_jpeg, logged, mutations, picture, refused, small
from tools.records import write_shards

# Sorted by class, as some writers leave them.
LABELS = [row // 8 for row in range(24)]
FILES = [encoded(picture(row), "JPEG" if row else "PNG", "L" if row == 5 else None) for row in range(24)]


def record(features):
    example = tf.train.Example()
    for key, value in features.items():
        kind = "bytes_list" if isinstance(value, bytes) else "int64_list"
        getattr(example.features.feature[key], kind).value.append(value)
    return example.SerializeToString()


def write(root="shards", layout="inception", files=FILES, labels=LABELS):
    def features(file, label):
        if layout == "tfds":
            return {"image": file, "label": label, "file_name": b"x.JPEG"}
        return {
            "image/encoded": file,
            "image/class/label": label + (layout != "zero"),
            "image/format": b"JPEG",
            "image/height": 24,
        }

    records = [record(features(*example)) for example in zip(files, labels, strict=True)]
    # A byte behind an image's end keeps it from being a copy.
    others = [record(features(file + b"\0", label)) for file, label in zip(files[::3], labels[::3], strict=True)]
    for split, shards in (("train", [records[:8], records[8:16], records[16:]]), ("validation", [others])):
        folder = Path(root, {"gcs": split, "tfds": "imagenet2012/5.1.0"}.get(layout, ""))
        folder.mkdir(parents=True, exist_ok=True)
        write_shards(folder, f"imagenet2012-{split}.tfrecord" if layout == "tfds" else split, shards)
    if layout == "tfds":
        write_shards(folder, "imagenet2012-test.tfrecord", [[record(features(files[0], -1))]])
    return {"name": "imagenet", "data_dir": root, "image_size": 8}


def assert_right(loaded):
    assert loaded.train.read(np.arange(24)).tolist() == FILES
    assert loaded.test.read(np.arange(8)).tolist() == [file + b"\0" for file in FILES[::3]]
    assert (loaded.train.labels.tolist(), loaded.test.labels.tolist(), loaded.classes) == (LABELS, LABELS[::3], 3)


def test_every_writers_layout_is_the_same_dataset(notes):
    loaded = [dataset(**write(layout, layout)) for layout in ("inception", "gcs", "tfds", "zero")]
    for each in loaded:
        assert_right(each)
    assert len({each.train.fingerprint for each in loaded}) == 1
    assert "24 training and 8 evaluation records with 'image' and 'label'; 3 classes, labelled from 0" in notes()
    assert "3 classes, labelled from 1" in notes()


def test_what_is_ambiguous_asks_for_an_option():
    section = write(labels=[label + 4 for label in LABELS])
    with refused("5 to 7", "dataset.first_label"):
        dataset(**section)
    assert dataset(**section, first_label=1, classes=9).train.labels[0] == 4
    for split in ("train", "val"):
        write_shards(Path("odd"), split, [[record({"a": FILES[0], "b": FILES[1], "y": y}) for y in (0, 1)]])
    with refused("['a', 'b']", "dataset.image_key"):
        dataset(name="imagenet", data_dir="odd")
    assert dataset(name="imagenet", data_dir="odd", image_key="b").train.read(np.array([0]))[0] == FILES[1]


def test_the_index_is_built_once_and_again_when_a_shard_changes(monkeypatch):
    built, original = [], imagenet.index_shards
    monkeypatch.setattr(imagenet, "index_shards", lambda *arguments: built.append(1) or original(*arguments))
    section = write()
    before = sorted(Path("shards").iterdir())
    assert_right(dataset(**section))
    assert_right(dataset(**section))
    assert len(built) == 2 and sorted(Path("shards").iterdir()) == before
    times = {path: path.stat().st_mtime_ns for path in before}
    write(labels=LABELS[::-1])
    for path, time in times.items():
        os.utime(path, ns=(time, time))
    assert dataset(**section).train.labels.tolist() == LABELS[::-1]


@pytest.mark.parametrize(
    ("edit", "fragments"),
    [
        (lambda data: None, ["is missing"]),
        (lambda data: data[:-5], ["record 7", "truncated"]),
        (lambda data: data + b"abc", ["record 8", "truncated"]),
        (lambda data: b"", ["empty"]),
        (lambda data: data.replace(FILES[11], FILES[11][::-1]), ["record 3", "checksum"]),
        (gzip.compress, ["compressed"]),
    ],
)
def test_a_bad_shard(edit, fragments):
    section, shard = write(), Path("shards/train-00001-of-00003")
    data = edit(shard.read_bytes())
    shard.unlink() if data is None else shard.write_bytes(data)
    with refused(shard, *fragments):
        dataset(**section)


def test_bad_records_and_folders():
    with refused("train-00002-of-00003, record 7", "label 99"):
        dataset(**write("outlier", "zero", labels=[*LABELS[:-1], 99]))
    with refused("train.tfrecord-00000-of-00003, record 1", "label -2"):
        dataset(**write("negative", "tfds", labels=[0, -2, *LABELS[2:]]))
    section = write("tfds", "tfds")
    info = {"splits": [{"name": "train", "shardLengths": ["8", "9", "8"]}]}
    Path("tfds/imagenet2012/5.1.0/dataset_info.json").write_text(json.dumps(info))
    with refused("00001-of-00003 has 8 records", "says 9"):
        dataset(**section)
    Path("other").mkdir()
    with refused("no train shards"):
        dataset(name="imagenet", data_dir="other")
    Path("other/set-train.array_record-00000-of-00001").touch()
    with refused("ArrayRecord"):
        dataset(name="imagenet", data_dir="other")
    section = write()
    Path("shards/validation-00000-of-00001").write_bytes(b"")
    with refused("validation-00000-of-00001", "empty"):
        dataset(**section)


def write_labels(**splits):
    for split, labels in splits.items():
        records = [record({"image/encoded": FILES[1], "image/class/label": label}) for label in labels]
        write_shards(Path("shards"), split, [records])
    return {"name": "imagenet", "data_dir": "shards", "image_size": 8}


@pytest.mark.parametrize(
    ("stored", "advice", "labels"), [(10, ("classes", 10), [4, 9]), (0, ("first_label", 0), [5, 0])]
)
def test_a_label_out_of_range_is_quoted_as_stored_with_a_remedy_that_works(stored, advice, labels):
    section = write_labels(train=range(1, 10), validation=[5, stored])
    with refused(
        "record 1", f"label {stored},", "1 to 9" if stored else "begins at 1", "dataset.{}={}".format(*advice)
    ):
        dataset(**section)
    assert dataset(**section, **dict([advice])).test.labels.tolist() == labels


def test_training_labels_that_make_no_sense():
    with refused("label 99,", "end at 3"):
        dataset(**write_labels(train=[1, 2, 3, 99], validation=[1]))
    with refused("one class", "label_key"):
        dataset(**write_labels(train=[1, 1], validation=[1]))


def test_the_roles_of_shards():
    section = write_labels(Train=[0, 1, 0, 1], test=[-1, -1])
    with refused("withheld", "holdout"):
        dataset(**section)
    write_labels(validation=[0], test=[1, 1])
    other = dataset(**section, test_split="validation")
    assert (len(other.test), other.validation) == (1, None)
    chosen = dataset(**section)
    assert (chosen.test.labels.tolist(), chosen.validation.labels.tolist()) == ([1, 1], [0])


def test_bad_images_are_named_or_skipped_and_counted(notes):
    section = write(files=[*FILES[:10], b"not an image", *FILES[11:]])
    with refused("train-00001-of-00003, record 2", "skip_bad_images"):
        dataset(**section)
    train = dataset(**section, skip_bad_images=True).train
    assert train.read(np.arange(23)).tolist() == FILES[:10] + FILES[11:] and "1 bad image(s) of 24" in notes()


@pytest.mark.slow
def test_an_image_that_fails_in_mid_run_keeps_the_checkpoint(monkeypatch):
    monkeypatch.setattr("framework.data.batches.MAX_STEPS_AT_ONCE", 2)
    hollow = hollow_jpeg()
    config = small(dataset=write(files=[*FILES[:20], hollow, *FILES[21:]]), augmentation="inception_crop")
    with refused("train-00002-of-00003, record 4"):
        framework.train(config | {"shuffle": False, "batch_size": 8, "checkpoint_every_steps": 1}, "run")
    assert max(Path("run/checkpoints").iterdir()).name == "step_000000002.npz"


def test_a_shard_that_changes_under_a_run_is_noticed():
    train, shard = dataset(**write()).train, Path("shards/train-00000-of-00003")
    shard.write_bytes(shard.read_bytes().replace(FILES[2], FILES[2][::-1]))
    with refused("record 2", "checksum"):
        train.read(np.arange(8))


@pytest.mark.slow
def test_mutated_shards_and_indexes_are_read_right_or_refused():
    section, shard = write(), Path("shards/train-00001-of-00003")
    assert_right(dataset(**section))
    for file in Path("cache/indexes").glob("*/index.npz"):
        for data in mutations(file.read_bytes(), seed=0, count=12):
            file.write_bytes(data)
            assert_right(dataset(**section))
    for data in mutations(shard.read_bytes(), seed=0, count=60):
        shard.write_bytes(data)
        with pytest.raises(InputError, match=shard.name):
            dataset(**section)


@pytest.mark.slow
@pytest.mark.parametrize("augmentation", ["inception_crop", "crop_flip"])
def test_both_guarantees_hold_and_a_resume_reads_only_what_it_needs(augmentation, monkeypatch):
    section = {"name": augmentation, "randaugment_operations": 1}
    config = small(dataset=write(), augmentation=section, views=2, batch_size=8, micro_batch_size=4)
    config["estimate_statistics"] = "off"  # That reads the first batches again.
    whole = framework.train(config, "whole")
    framework.train(config | {"replicas": 2}, "split")
    assert logged("split") == pytest.approx(logged("whole"), abs=1e-5)

    framework.train(config, "run", stop_at_step=5)
    experiment, reads = framework.Experiment(config), []
    original = experiment.dataset.train.read
    monkeypatch.setattr(experiment.dataset.train, "read", lambda rows: reads.append(rows) or original(rows))
    assert framework.train(experiment, "run")["weights_sha256"] == whole["weights_sha256"]
    assert [len(rows) for rows in reads] == [1, 8] and len({LABELS[row] for row in reads[1]}) > 1
