"""The same labels give the same classes, however they are stored."""

import csv
import io
import json
import os
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import framework
from framework import InputError, internal
from tests.known_teachers import NAMES, distilling, draw, nearest_colour, stored
from tests.support import DATA, dataset, encoded, picture, put_file, refused, tiny, tool

PIXELS = [picture(number, 4, 4) for number in range(40)]
FILES = [encoded(each) for each in PIXELS]
FOLDER = {"name": "image_folder", "data_dir": "data", "image_size": 4}
SHARDS = {"name": "imagenet", "data_dir": "shards", "image_size": 4}


def as_folders(split, examples):
    for number, label in examples:
        put_file(f"data/{split}/{(label or '').strip() or 'unlabelled'}/{number}.png", FILES[number])


def as_csv(split, examples):
    rows = io.StringIO()
    csv.writer(rows).writerows([("image", "label"), *((f"{number}.png", label) for number, label in examples)])
    put_file(f"data/{split}.csv", rows.getvalue())
    for number, _ in examples:
        put_file(f"data/{split}/{number}.png", FILES[number])


def as_jsonl(split, examples):
    lines = [json.dumps({"file_name": f"{number}.png", "label": label}) for number, label in examples]
    put_file(f"data/{split}/metadata.jsonl", "\n".join(lines))
    for number, _ in examples:
        put_file(f"data/{split}/{number}.png", FILES[number])


def as_arrays(split, examples):
    earlier = dict(np.load("data.npz")) if split != "train" else {}
    images, labels = [PIXELS[number] for number, _ in examples], [label or "" for _, label in examples]
    np.savez("data.npz", **earlier, **{f"x_{split}": images, f"y_{split}": labels})


def as_parquet(split, examples):
    images = [{"bytes": FILES[number], "path": None} for number, _ in examples]
    Path("data").mkdir(exist_ok=True)
    labels = pa.array([label for _, label in examples], pa.string())
    pq.write_table(pa.table({"image": images, "label": labels}), f"data/{split}-00000-of-00001.parquet")


def pack(path, members):
    Path(path).parent.mkdir(exist_ok=True)
    with tarfile.open(path, "w") as archive:
        for name, data in members:
            entry = tarfile.TarInfo(name)
            if isinstance(data, tuple):
                entry.type, entry.linkname = data
            else:
                entry.size = len(data)
            archive.addfile(entry, None if isinstance(data, tuple) else io.BytesIO(data))


def as_tars(split, examples):
    parts = ((f"{n}.png", FILES[n], f"{n}.json", json.dumps({"label": label}).encode()) for n, label in examples)
    pack(f"data/{split}-0.tar", [member for each in parts for member in (each[:2], each[2:])])


def as_shards(split, examples):
    as_csv(split, examples)


FORMATS = [as_folders, as_csv, as_jsonl, as_arrays, as_parquet, as_tars, as_shards]
every_format = pytest.mark.parametrize("write", FORMATS, ids=lambda each: each.__name__)


def loaded(write, train, test, class_names=()):
    for folder in ("data", "shards"):
        shutil.rmtree(folder, ignore_errors=True)
    write("train", list(enumerate(train * 2)))  # A column in which all labels differ is taken for captions.
    if test:
        write("test", list(enumerate(test, 2 * len(train))))
    section = ({"name": "npz", "path": "data.npz"} if write is as_arrays else FOLDER) | {"class_names": class_names}
    if write in (as_parquet, as_tars, as_shards):
        tool("make_tfrecords", "--data_dir=data", "--output=shards", f"--class_names={','.join(class_names)}")
        section = SHARDS
    found = framework.Experiment({"dataset": section, "model": "linear"}).stored_dataset
    if found.objections:
        raise InputError(found.objections[0])
    return found


def classes_by_image(found, split):
    """In the order in which the images were written."""
    images = split.read(np.arange(len(split)))
    stored = FILES if split.encoded else [each.tobytes() for each in PIXELS]
    numbers = [stored.index(each if split.encoded else each.tobytes()) for each in images]
    return [
        None if label < 0 else found.class_names[label] for _, label in sorted(zip(numbers, split.labels, strict=True))
    ]


@every_format
@pytest.mark.parametrize(
    ("train", "test", "names", "expected"),
    [
        (
            ["dog", None, "cat", "", "-1", "Unlabeled", "untagged", "NaN", "null", "None", "NA"],
            ["cat", "dog"],
            ("cat", "dog"),
            ["dog", None, "cat", *[None] * 8],
        ),
        (["10", "9", "1", "-1"], ["9", "1"], ("1", "9", "10"), ["10", "9", "1", None]),
        (["1", "0", "-1"], ["-1", "0"], ("0", "1", "-1"), ["1", "0", "-1"]),
        (["EU", "NA", "null"], ["NA", "EU"], ("EU", "NA"), ["EU", "NA", None]),
        (
            ["caf\u00e9", "cafe\u0301", " tea ", "tea"],
            ["cafe\u0301", "tea"],
            ("café", "tea"),
            ["café"] * 2 + ["tea"] * 2,
        ),
        ([None, ""], ["rose", "daisy"], ("daisy", "rose"), [None, None]),
    ],
    ids=["marks", "numbers", "minus one as a class", "NA as a class", "spellings", "no training label"],
)
def test_awkward_labels_give_the_same_classes(write, train, test, names, expected):
    found = loaded(write, train, test)
    assert found.class_names == names
    assert classes_by_image(found, found.train) == expected * 2
    assert classes_by_image(found, found.test) == [internal.class_name(label) for label in test]


@every_format
@pytest.mark.parametrize(
    ("train", "test", "cause", "class_names", "expected"),
    [
        (["1", "0", "-1"], [], "may be a class", ("0", "1"), ["1", "0", None]),
        (["1", "0", "-1"], [], "may be a class", ("-1", "0", "1"), ["1", "0", "-1"]),
        (["Cat", "cat"], ["cat", "Cat"], "Spell one class", ("cat", "Cat"), ["Cat", "cat"]),
        (["a", "b"], ["a", "c"], "class 'c'", ("c", "b", "a"), ["a", "b"]),
        (["a", "a", None], ["a", "b"], "one class", ("a", "b"), ["a", "a", None]),
        (["a", "b", "None"], ["a", "b", "-1"], "only a training image", ("a", "b", "-1"), ["a", "b", None]),
    ],
)
def test_a_doubt_is_refused_and_class_names_settles_it(write, train, test, cause, class_names, expected):
    with refused(cause, "class_names"):
        loaded(write, train, test)
    found = loaded(write, train, test, class_names)
    assert (found.class_names, classes_by_image(found, found.train)) == (class_names, expected * 2)


def test_whole_numbers_in_an_archive_keep_their_names_unless_it_lists_others():
    members = [
        member for n, label in enumerate("312") for member in ((f"{n}.png", FILES[n]), (f"{n}.cls", label.encode()))
    ]
    pack("data/train-0.tar", members)
    for listed, expected in (("", ["3", "1", "2"]), ("Unlabeled\ncrane\nant\ncrane\n", ["crane", "crane", "ant"])):
        put_file("data/classnames.txt", listed)
        tool("make_tfrecords", "--data_dir=data", f"--output=shards{len(listed)}")
        section = SHARDS | {"data_dir": f"shards{len(listed)}"}
        found = framework.Experiment({"dataset": section, "model": "linear"}).stored_dataset
        assert classes_by_image(found, found.train) == expected and found.train.labels.tolist() == [2, 0, 1]


@pytest.mark.parametrize(("class_names", "first"), [(tuple("abcdefghij"), 0), (tuple(map(str, range(1, 11))), 1)])
def test_class_names_name_the_numbers_of_arrays(class_names, first):
    np.savez("data.npz", **{key: each + first * (key[0] == "y") for key, each in DATA.items()})
    found = dataset(name="npz", path="data.npz", class_names=class_names)
    assert found.class_names == class_names and not found.objections
    np.testing.assert_array_equal(found.train.labels, DATA["y_train"])


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
def test_class_names_in_another_encoding_are_refused_until_they_are_utf8(encoding):
    pack("data/train-0.tar", [each for n in (0, 1) for each in ((f"{n}.png", FILES[n]), (f"{n}.cls", b"%d" % n))])
    put_file("data/classnames.txt", "thé\r\ntea\r\n".encode(encoding))
    with refused("classnames.txt", "UTF-8"):
        tool("make_tfrecords", "--data_dir=data", "--output=shards")
    put_file("data/classnames.txt", "thé\r\ntea\r\n".encode("utf-8-sig"))
    tool("make_tfrecords", "--data_dir=data", "--output=shards")
    assert internal.read_json("shards/classes.json") == ["thé", "tea"]


@pytest.mark.parametrize("write", [as_jsonl, as_tars])
def test_a_record_without_its_label_key_is_named_and_null_mends_it(write, monkeypatch):
    labels, dumps = ["a", "b"] * 5 + [None], json.dumps

    def without_the_key(record, **options):
        is_unlabelled = isinstance(record, dict) and record.get("label", "") is None
        return dumps({key: record[key] for key in record if key != "label"} if is_unlabelled else record, **options)

    with monkeypatch.context() as patch, refused("10", "lacks the key", "null"):
        patch.setattr(json, "dumps", without_the_key)
        loaded(write, labels, [])
    assert loaded(write, labels, []).train.labels[-1] == -1


def test_a_label_key_that_first_comes_late_in_the_file_is_found():
    for number in range(130):
        put_file(f"data/train/{number}.png", FILES[0] + bytes([number]))
    records = [
        {"file_name": f"{n}.png", "camera": "ab"[n % 2]} | ({"label": "xy"[n % 2]} if n > 120 else {})
        for n in range(130)
    ]
    put_file("data/train/metadata.jsonl", "\n".join(map(json.dumps, records)))
    found = framework.Experiment({"dataset": FOLDER, "model": "linear"}).stored_dataset
    assert found.class_names == ("x", "y") and "0.png" in found.objections[0]


@pytest.mark.parametrize("kind", [tarfile.SYMTYPE, tarfile.LNKTYPE])
def test_links_in_a_tar_are_followed_and_a_broken_one_is_named(kind):
    members = [each for n in range(4) for each in ((f"{n}.png", FILES[n]), (f"{n}.cls", b"%d" % (n % 2)))]
    target = 3 if kind == tarfile.SYMTYPE else 0
    pack("data/train-0.tar", [*members[:2], ("1.png", (kind, f"{target}.png")), *members[3:]])
    tool("make_tfrecords", "--data_dir=data", "--output=shards")
    train = framework.Experiment({"dataset": SHARDS, "model": "linear"}).stored_dataset.train
    assert train.read(np.arange(4)).tolist() == [FILES[n] for n in (0, target, 2, 3)]
    pack("data/train-0.tar", [*members[:2], ("1.png", (kind, "gone.png")), *members[3:]])
    with refused("1.png", "--dereference"):
        tool("make_tfrecords", "--data_dir=data", "--output=other")


@pytest.mark.parametrize(
    "start",
    [
        "/data/upload/3/",
        "/data/local-files/?d=my%20photos/",
        "/kaggle/input/x/train/",
        "C:\\Users\\me\\",
        "gs://b/",
        "../",
    ],
)
def test_a_table_with_another_machines_paths(start):
    as_csv("train", [(0, "a"), (1, "b")])
    put_file("data/train.csv", f"id,choice,image\n7,b,{start}1.png\n8,a,{start}0.png\n")
    found = framework.Experiment({"dataset": FOLDER, "model": "linear"}).stored_dataset
    assert classes_by_image(found, found.train) == ["a", "b"]


@pytest.mark.parametrize("path", ["/there/test/0.png", "/there/train/y/0.png"])
def test_another_machines_path_never_finds_another_image_of_that_name(path):
    for file, image in zip(("train/x/0.png", "train/y/1.png", "test/0.png"), FILES, strict=False):
        put_file(f"data/{file}", image)
    put_file("data/labels.csv", f"image,label\n/there/train/y/1.png,a\n{path},b\n")
    with refused("line 3", "no image"):
        dataset(**FOLDER, train_labels="data/labels.csv")


def test_a_folder_name_that_is_not_utf8_trains_and_is_reported():
    for number, split in enumerate(("train", "train", "test", "test")):
        put_file(f"data/{split}/{os.fsdecode(b'caf' + bytes([0xE9])) if number % 2 else 'tea'}/1.png", FILES[number])
    final = framework.train(tiny(dataset=FOLDER, batch_size=2, epochs=1, evaluators="per_class"), "run")["final"]
    assert framework.load_stored("run").class_names == ("caf\\xe9", "tea") and "recall_caf\\xe9" in final


@pytest.mark.parametrize(("width", "is_refused"), [(16, False), (20, False), (24, True)])
def test_wide_photos_run_under_the_defaults_and_strips_do_not(width, is_refused):
    for number in range(2):
        put_file(f"data/train/{number}/1.png", encoded(picture(number, 9, width)))
    assert bool(framework.Experiment({"dataset": FOLDER, "model": "linear"}).stored_dataset.objections) == is_refused


def test_arrays_whose_test_images_copy_training_images_are_refused_until_those_are_dropped():
    np.savez("data.npz", **DATA | {"x_test": np.r_[DATA["x_train"][:9], DATA["x_test"][9:]]})
    section = {"name": "npz", "path": "data.npz"}
    with refused("9 of the 37", "drop_copies=true"):
        framework.check(tiny(dataset=section))
    assert framework.train(tiny(dataset=section | {"drop_copies": True}, epochs=1), "run")["final"]["examples"] == 28


@pytest.mark.parametrize("seed", range(20))
def test_tiny_images_that_repeat_by_chance_are_not_refused(seed):
    generator = np.random.default_rng(seed)
    images = generator.integers(2, size=(1200, 2, generator.integers(2, 9), 1), dtype=np.uint8) * 255
    splits = (framework.ArraySplit(each, np.arange(len(each)) % 2) for each in np.split(images, [1000]))
    assert not framework.Dataset.from_arrays(*splits).objections


def loose_photos():
    for number, image in enumerate(draw(120)[0]):
        put_file(f"data/train/{number}.png", encoded(image))
    return FOLDER | {"image_size": 8}


@pytest.mark.slow
@pytest.mark.parametrize("stated", [False, True])
def test_without_any_label_the_student_is_compared_with_its_teacher(stated):
    section = loose_photos() | ({"class_names": sorted(NAMES)} if stated else {})
    config = distilling(section, stored(nearest_colour(), names=NAMES)) | {"epochs": 3, "evaluators": "agreement"}
    final = framework.train(config, "run")["final"]
    assert not [key for key in final if "accuracy" in key]
    assert framework.load_stored("run").class_names == tuple(sorted(NAMES) if stated else NAMES)
    experiment, student = framework.Experiment(config), framework.Predictor("run")
    held_out = experiment.rows.held_out
    assert len(held_out) == final["examples"] > 3 and not set(held_out) & set(experiment.rows.train)
    guesses = np.array(student.class_names)[student(draw(120)[0][held_out]).argmax(1)]
    assert (
        final["agreement"] == pytest.approx(np.mean(guesses == np.array(NAMES)[held_out % 12]))
        and final["agreement"] > 0.5
    )
    assert framework.evaluate(config, "run")["agreement"] == final["agreement"]


def test_without_labels_and_without_a_teacher_the_message_says_what_to_do():
    with refused("train/CLASS/", "teacher"):
        framework.check(tiny(dataset=loose_photos()))
    put_file("data/sheet.csv", "image,label\n0.png,a\n")
    config = distilling(loose_photos(), stored(nearest_colour()))
    with refused("sheet.csv", "find_label_files=false"):
        framework.check(config)
    assert framework.check(config | {"dataset": config["dataset"] | {"find_label_files": False}})["plan"]["steps"]


def test_balanced_draws_each_epoch_of_a_few_labels_in_one_call():
    experiment = framework.Experiment(
        {"dataset": "digits", "model": "linear", "labels_per_class": 1, "sampler": "balanced"}
    )
    drawn = experiment.order.sampler(0, np.random.RandomState(0))
    assert len(drawn) == 1438 and set(drawn) == set(experiment.data.labelled_rows)


def test_a_sampler_that_often_draws_no_label_does_not_stop_the_run():
    framework.register("sampler", "single")(lambda rows: lambda epoch, random: random.choice(rows.train, 1))
    experiment = framework.Experiment(tiny(sampler="single", labels_per_class=1))
    assert set(experiment.order(0)) == set(experiment.data.labelled_rows)
