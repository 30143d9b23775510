import io
import json
import shutil
import sys
import tarfile
import tracemalloc
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from framework import Experiment
from tests.support import command, dataset, encoded, examples_of, picture, put_file, refused
from tools import make_tfrecords
from tools.archives.series import find_series

IMAGES = [encoded(picture(number, 4, 4)) for number in range(6)]
NAMES = ["zebra", "ant", "moth"]


def write(name, numbers, names=NAMES, **labels):
    table = pa.table({"img": [{"bytes": IMAGES[number], "path": None} for number in numbers], **labels})
    features = {"img": {"_type": "Image"}} | {key: {"names": names, "_type": "ClassLabel"} for key in labels if names}
    Path("hub", name).parent.mkdir(parents=True, exist_ok=True)
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    pq.write_table(table.replace_schema_metadata(metadata), Path("hub", name))


def convert(*flags, root="hub"):
    shutil.rmtree("shards", ignore_errors=True)
    make_tfrecords.FLAGS.unparse_flags()
    make_tfrecords.FLAGS(["make_tfrecords", f"--data_dir={root}", "--output=shards", *flags])
    make_tfrecords.main([], {})


def read(*flags):
    """The numbers of the training images, each with its class's name."""
    convert(*flags)
    section = {"name": "imagenet", "data_dir": "shards", "first_label": 0}
    loaded = Experiment({"dataset": section, "model": "linear"}).stored_dataset
    return [(IMAGES.index(image), name) for image, name in examples_of(loaded, loaded.train)]


def pack(name, members):
    Path("hub", name).parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(Path("hub", name), "w:gz" if name.endswith("gz") else "w") as archive:
        for member, data in members:
            entry, data = tarfile.TarInfo(member), data.encode() if isinstance(data, str) else data
            entry.size = len(data)
            archive.addfile(entry, io.BytesIO(data))


def examples(labels, ending="cls", first=0):
    for number, label in enumerate(labels, first):
        yield from ((f"s/{number}.{ending}", label), (f"s/{number}.PNG", IMAGES[number % len(IMAGES)]))


@pytest.mark.slow
def test_the_refusals_command_converts_a_download():
    write("data/train-00000-of-00002-9f1c.parquet", [0, 1], label=[2, 0])
    write("data/train-00001-of-00002-03ab.parquet", [2], label=[1])
    write("data/validation-00000-of-00001.parquet", [3], label=[1])
    write("data/test-00000-of-00001.parquet", [4], label=[-1])
    flags = [f"--data_dir={Path('hub').absolute()}", "--output=shards"]
    for name in ("image_folder", "imagenet"):
        with refused("Parquet", f"python -m tools.make_tfrecords {' '.join(flags)}"):
            dataset(name=name, data_dir="hub")
    assert "'test' is left out" in command(*flags, "--shards=2", module="tools.make_tfrecords").stderr
    loaded = dataset(name="imagenet", data_dir="shards")
    assert loaded.class_names == tuple(NAMES)
    assert examples_of(loaded, loaded.train) == [(IMAGES[0], "moth"), (IMAGES[1], "zebra"), (IMAGES[2], "ant")]
    assert examples_of(loaded, loaded.test) == [(IMAGES[3], "ant")]


def test_splits_in_folders_and_one_without_labels(notes):
    write("default/train/shard_0.parquet", [0, 1], names=None, label=["10", "9"])
    write("default/extra/shard_0.parquet", [3, 4], names=None)
    assert read() == [(0, "10"), (1, "9")] and "'extra' is left out, since its 2 images" in notes()
    write("default/test/shard_0.parquet", [2], names=None, label=["8"])
    with refused("row 0", "'8'"):
        convert()


@pytest.mark.parametrize(
    ("column", "names"),
    [
        (pa.array([1, 0], pa.uint8()), ["1", "0"]),
        ([1.0, 0.0], ["1", "0"]),
        ([True, False], ["true", "false"]),
        (pa.array(["dog", "cat"]).dictionary_encode(), ["dog", "cat"]),
        (pa.array(["dog", "cat"], pa.large_string()), ["dog", "cat"]),
        ([["dog"], ["cat"]], ["dog", "cat"]),
    ],
)
def test_any_usual_type_of_label(column, names):
    write("train.parquet", [0, 1], names=None, label=column)
    assert read() == list(enumerate(names))


@pytest.mark.parametrize(
    ("column", "cause"),
    [
        ([[1], [0, 2]], "several labels"),
        (["a|b", "a"], "several labels"),
        ([0.5, 1], "whole"),
        ([1, -2], "-2"),
        (["nan", "a"], "one class"),
        (["Cat", "cat"], "Spell one class"),
    ],
)
def test_a_label_that_is_no_class(column, cause):
    write("train.parquet", [0, 1], names=None, labels=column)
    with refused("train.parquet", cause):
        convert()
    assert not Path("shards").exists()


def test_what_is_ambiguous_is_refused():
    write("a/train-00000-of-00001.parquet", [0], fine_label=[2], coarse_label=[0])
    with refused("--label_column", "coarse_label"):
        read()
    assert read("--label_column=fine_label") == [(0, "moth")]
    write("a/test-00000-of-00001.parquet", [0], names=NAMES[::-1], fine_label=[2])
    with refused("other classes"):
        read("--label_column=fine_label")
    write("b/train-00000-of-00001.parquet", [0], label=[2])
    with refused("several datasets"):
        read()


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("in1k-train-0000 in1k-train-0001 in1k-validation-00", {"train": 2, "validation": 1}),
        ("train/0 train/1 train/2 test/0", {"train": 3, "test": 1}),
        ("data/train/shard_1 data/train/shard_2 data/val/shard_3", {"train": 2, "val": 1}),
        ("default/partial-train/0000 default/test/0000", {"train": 1, "test": 1}),
        ("shard-000 shard-001", {"train": 2}),
        ("train test test_v2", {"train": 1, "test": 1, "test_v2_extra": 1}),
        ("train/0000 train/0002 test/0000", "lacks the number 1"),
        ("train/0001 train/0002 test/0000", "lacks the number 0"),
        ("train-00001-of-00002", "1 file(s), not 2"),
        ("train/0002 train/0003 test/0000 test/0001", "lacks the number 0"),
        ("train-0 val-0 test/0", {"train": 1, "val": 1, "test": 1}),
        ("train2017", {"train": 1}),
        ("test-0", "['test'] only"),
    ],
)
@pytest.mark.parametrize("ending", [".parquet", ".tar"])
def test_the_series_of_each_split(names, expected, ending):
    for name in [*(name + ending for name in names.split()), *(f"assets/{n}.png" for n in range(2))]:
        put_file(f"hub/{name}", "")
    if isinstance(expected, str):
        with refused(expected):
            find_series(Path("hub"))
    else:
        assert {name: len(files) for name, files in find_series(Path("hub")).items()} == expected


@pytest.mark.parametrize(
    ("name", "text"), [("nshards.txt", "2\n"), ("_info.json", '{"splits": {"a": {"filenames": ["0.tar", "1.tar"]}}}')]
)
def test_a_last_tar_is_missed_where_a_file_gives_the_count(name, text):
    for file, data in (("0.tar", ""), ("0.parquet", ""), (name, text)):
        put_file(f"hub/train/{file}", data)
    with refused("0.tar has 1 file(s), not 2"):
        find_series(Path("hub"))


def test_one_hot_columns_and_a_test_split_of_placeholders(notes):
    write("train.parquet", [0, 1], names=None, cat=[0, 1], dog=[1, 0], fox=[0, 0])
    write("test.parquet", [2] * 12, names=None, cat=[1] * 12, dog=[0] * 12, fox=[0] * 12)
    assert read() == [(0, "dog"), (1, "cat")] and "'test' is left out" in notes()


def test_a_gap_among_tfrecord_shards_is_refused_too():
    for number in (0, 1, 3):
        put_file(f"data/train-{number:02d}.tfrecord", "")
    with refused("train-02.tfrecord is missing"):
        dataset(name="imagenet", data_dir="data")


@pytest.mark.parametrize(
    ("name", "ending", "labels", "expected"),
    [
        ("train/0.tar", "cls", ["2", "0\n"], ["2", "0"]),
        ("set-train-000.tar.gz", "cls", ["dog", "sea lion"], ["dog", "sea lion"]),
        ("train.tar", "json", ['{"label": 1, "width": 8}', '{"label": 0}'], ["1", "0"]),
    ],
)
def test_tars_are_named_and_converted(name, ending, labels, expected):
    pack(name, [("README", "x"), ("s/._0.PNG", "x"), *examples(labels, ending)])
    for plugin in ("image_folder", "imagenet"):
        with refused("WebDataset", "tools.make_tfrecords"):
            dataset(name=plugin, data_dir="hub")
    assert read() == list(enumerate(expected))


def test_a_tars_class_names_and_other_splits():
    pack("train/0.tar", examples("20"))
    pack("test/0.tar", examples("1", first=2))
    put_file("hub/classnames.txt", "\n".join(NAMES))
    assert read() == [(0, "moth"), (1, "zebra")]
    loaded = dataset(name="imagenet", data_dir="shards")
    assert examples_of(loaded, loaded.test) == [(IMAGES[2], "ant")]


@pytest.mark.parametrize(
    ("members", "keep", "cause"),
    [
        (examples(["0", "1 2"]), None, "several labels"),
        ([*examples("0"), *examples("1")], None, "comes twice"),
        (examples("01", "txt"), None, "has no labelled image"),
        (sorted(examples("01"), key=lambda member: member[0][-1]), None, "next to each other"),
        ([*examples("01"), ("s/1.seg.png", IMAGES[3])], None, "--image_column"),
        (examples("0101"), 2048, "truncated"),
        (examples("0101"), 1600, "truncated"),
    ],
)
def test_a_tar_that_cannot_be_trusted(members, keep, cause):
    pack("train-0.tar", members)
    put_file("hub/train-0.tar", Path("hub/train-0.tar").read_bytes()[:keep])
    with refused("train-0.tar", cause):
        convert()


def test_an_image_folder_stays_one_beside_its_own_archive_and_its_objections_count():
    for number in range(4):
        put_file(f"hub/{('train', 'val')[number // 2]}/{'ab'[number % 2]}/{number}.png", IMAGES[number])
    pack("download.tgz", [])
    assert sorted(read()) == [(0, "a"), (1, "b")]
    Path("hub/train/c").mkdir()
    with refused("train/c holds no image"):
        convert()


@pytest.mark.slow
def test_ten_times_as_many_tars_take_no_more_memory():
    peaks = []
    for count in (1, 1, 10):
        for number in range(count):
            pack(f"train-{number}.tar", examples("01" * 150))
        tracemalloc.start()
        convert()
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < peaks[1] + 100_000


@pytest.mark.parametrize("installed", [True, False])
def test_a_file_that_cannot_be_opened(installed, monkeypatch):
    Path("hub").mkdir()
    Path("hub/train.parquet").write_text("version https://git-lfs.example/spec/v1")
    if not installed:
        monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    with refused("Download it again" if installed else "pip install '.[parquet]'"):
        read()


@pytest.mark.parametrize("column", [[0, None, 1, -1], ["a", None, "b", ""]])
def test_training_rows_without_a_label_stay_unlabelled(column):
    write("train.parquet", range(4), names=None, labels=column)
    convert()
    shards = {"name": "imagenet", "data_dir": "shards", "crop": "whole"}
    assert Experiment({"dataset": shards, "model": "linear"}).stored_dataset.train.labels.tolist() == [0, -1, 1, -1]
