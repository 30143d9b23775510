import json
import unicodedata
from pathlib import Path

import numpy as np
import pytest

import framework
from tests.support import command, dataset, encoded, hollow_jpeg, picture, refused, tiny

FILES = {
    "9/a.JPG": encoded(picture(0), "JPEG", "CMYK"),
    "9/really a png.JPEG": encoded(picture(1)),
    "10/deeper/b.WebP": encoded(picture(2), "WEBP"),
    "10/no_ending": encoded(picture(3), "BMP", "P"),
    "café au lait/猫.png": encoded(picture(4), mode="RGBA"),
}
CLUTTER = (".DS_Store", "9/._a.JPG", "9/Thumbs.db", "notes.txt", "10/BMW.txt", ".ipynb_checkpoints/a.png", "docs/a.md")
SECTION = {"name": "image_folder", "data_dir": "images", "image_size": 8}


def put(name, data):
    Path("images", name).parent.mkdir(parents=True, exist_ok=True)
    Path("images", name).write_bytes(data)


def write(evaluation="val"):
    for name, data in FILES.items():
        put(f"train/{name}", data)
    for name in CLUTTER:
        put(f"train/{name}", b"BMW and other words")
    put(unicodedata.normalize("NFD", f"{evaluation}/café au lait/a.jpg"), encoded(picture(5), "JPEG"))
    put(f"{evaluation}/10/a.jpg", encoded(picture(6), "JPEG"))


@pytest.mark.parametrize("evaluation", ["val", "Validation", "test"])
def test_a_folder_as_people_keep_it(evaluation):
    write(evaluation)
    loaded = dataset(**SECTION)
    assert loaded.class_names == ("9", "10", "café au lait")
    assert loaded.train.read(np.arange(5)).tolist() == list(FILES.values())
    assert (loaded.train.labels.tolist(), loaded.test.labels.tolist()) == ([0, 0, 1, 1, 2], [1, 2])


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("train/9/empty.jpg", b"", "empty"),
        ("train/9/cut.jpg", FILES["9/a.JPG"][:-60], "truncated"),
        ("train/9/scan.tif", encoded(picture(0), "TIFF")[:-99], "truncated"),
        ("train/9/phone.heic", b"\0\0\0\x18ftypheic", "it is HEIC"),
        ("train/loose.jpg", FILES["9/a.JPG"], "no class"),
        ("val/11/a.jpg", FILES["9/a.JPG"], "class '11'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_nothing_is_skipped_silently(name, data, cause):
    write()
    put(name, data)
    with refused(name, cause):
        dataset(**SECTION)


@pytest.mark.slow
def test_shards_made_from_a_folder_hold_the_same_examples_shuffled():
    write()
    put("train/9/hollow.jpg", hollow_jpeg())
    flags = ("--data_dir=images", "--output=shards", "--shards=2")
    assert "hollow.jpg" in command(*flags, module="tools.make_tfrecords", status=2).stderr
    assert sorted(path.name for path in Path().iterdir() if "shards" in path.name) == []
    assert "1 bad image" in command(*flags, "--skip_bad_images", module="tools.make_tfrecords").stderr

    folder, shards = SECTION | {"skip_bad_images": True}, SECTION | {"name": "imagenet", "data_dir": "shards"}
    original, packed = (
        list(zip(split.read(np.arange(5)), split.labels, strict=True))
        for split in (dataset(**folder).train, dataset(**shards).train)
    )
    assert packed != original and sorted(packed) == sorted(original)
    final = framework.train(tiny(dataset=shards, batch_size=5), "run")["final"]
    assert json.loads(Path("run/classes.json").read_text()) == ["9", "10", "café au lait"]
    assert framework.evaluate(tiny(dataset=folder, init_from="run"))["loss"] == pytest.approx(final["loss"])


def test_a_folder_keeps_the_fingerprints_that_the_first_release_gave_it():
    for split in ("train", "val", "test"):
        for number, name in enumerate(["10/2.bmp", "10/10.bmp", "9/x/1.bmp"]):
            put(f"{split}/{name}", encoded(np.full((2, 2, 3), number + 10 * len(split), np.uint8), "BMP"))
    loaded = dataset(**SECTION)
    assert (loaded.train.fingerprint[:16], loaded.validation.fingerprint[:16]) == (
        "b8d66e3b4776b221",
        "32786925850aae93",
    )
