import json
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support import command, dataset, encoded, examples_of, picture, refused
from tools.parquet import ParquetDataset, find_parquet_splits

IMAGES = [encoded(picture(number, 4, 4)) for number in range(6)]
NAMES = ["zebra", "ant", "moth"]


def write(name, numbers, names=NAMES, **labels):
    table = pa.table({"img": [{"bytes": IMAGES[number], "path": None} for number in numbers], **labels})
    features = {"img": {"_type": "Image"}} | {key: {"names": names, "_type": "ClassLabel"} for key in labels if names}
    Path("hub", name).parent.mkdir(parents=True, exist_ok=True)
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    pq.write_table(table.replace_schema_metadata(metadata), Path("hub", name))


def read(split="train", label_column=""):
    opened = ParquetDataset(find_parquet_splits(Path("hub")), "", label_column)
    return [(image, opened.class_names[label]) for _, image, label in opened.examples(opened.splits[split])]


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


def test_labels_of_text_and_splits_in_folders():
    write("default/train/0000.parquet", [0, 1], names=None, label=["10", "9"])
    write("default/test/0000.parquet", [2], names=None, label=["8"])
    write("default/extra/0000.parquet", [3, 4], names=None)
    assert read() == [(IMAGES[0], "10"), (IMAGES[1], "9")]
    with refused("row 0", "'8'"):
        read("test")
    splits = find_parquet_splits(Path("hub"))
    assert ParquetDataset(splits, "", "").labels(splits["extra"]) == [None, None]


def test_what_is_ambiguous_or_incomplete_is_refused():
    write("a/train-00000-of-00001.parquet", [0], fine_label=[2], coarse_label=[0])
    with refused("--label_column", "coarse_label"):
        read()
    assert read(label_column="fine_label") == [(IMAGES[0], "moth")]
    write("a/test-00000-of-00001.parquet", [0], names=NAMES[::-1], fine_label=[2])
    with refused("other classes"):
        read("test", "fine_label")
    write("a/valid-00001-of-00002.parquet", [0], fine_label=[2])
    with refused("1 file(s), not 2"):
        read()
    write("b/train-00000-of-00001.parquet", [0], label=[2])
    Path("hub/a/valid-00001-of-00002.parquet").unlink()
    with refused("several datasets"):
        read()


@pytest.mark.parametrize("installed", [True, False])
def test_a_file_that_cannot_be_opened(installed, monkeypatch):
    Path("hub").mkdir()
    Path("hub/train.parquet").write_text("version https://git-lfs.example/spec/v1")
    if not installed:
        monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    with refused("Download it again" if installed else "pip install '.[parquet]'"):
        read()
