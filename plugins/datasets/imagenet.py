import json
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np

from framework import UNLABELLED, Dataset, InputError, Location, log, register
from framework.internal import MAX_CLASSES, Classes, Labels, find_classes, read_class_names, read_json, refuse_signs

from ._options import BitDepth, Choice, ClassCount, ClassNames, Crop, CropMode, ImageSize, Interpolation
from ._record_index import Keys, first_features, index_shards
from ._roles import Records, numerals, read_splits
from ._shards import Shards
from ._stored_images import Checks, StoredImages, Viewing, cached_index, stored_dataset

USUAL_KEYS = {"image_key": ("image/encoded", "image"), "label_key": ("image/class/label", "label")}


@register("dataset")
def imagenet(
    *,
    data_dir: Location,
    image_size: ImageSize = 224,
    crop: Crop | None = None,
    crop_mode: CropMode = "window",
    antialias: bool = True,
    interpolation: Interpolation = "bilinear",
    classes: ClassCount | None = None,
    class_names: ClassNames = (),
    first_label: Literal[0, 1] | None = None,
    image_key: str = "",
    label_key: str = "",
    skip_bad_images: bool = False,
    test_split: str = "",
    bit_depth: BitDepth | None = None,
    read_validation: Choice = True,
    drop_copies: Choice = False,
) -> Dataset:
    """TFRecord shards of ImageNet, or of any image set in one of its layouts.

    The feature keys, the class count and the first label are found from the data; the options overrule that.
    """
    shards = Shards(data_dir)
    training = shards.training()
    folder = training[0].parent
    info = read_json(folder / "dataset_info.json") if (folder / "dataset_info.json").is_file() else {}
    features = first_features(training)
    keys = Keys(
        _choose_key("image_key", image_key, "bytes_list", features, training[0]),
        _choose_key("label_key", label_key, "int64_list", features, training[0]),
    )
    files, entries = _index(training, keys, Checks(skip_bad_images, training=True), info)
    listed, known = _stated_class_names(folder, keys.label), entries["label"][entries["label"] != UNLABELLED]
    refuse_signs(entries["label"], training[0])
    if first_label is None:
        first_label = 0 if listed or keys.label == "label" or not len(known) else _find_first_label(known, data_dir)
    if not (classes or listed or class_names) and len(np.unique(known)) == 1:
        raise InputError(
            f"every training record in {data_dir} has the '{keys.label}' {known[0]}, so there is one class. "
            "Set dataset.label_key if the labels are in another feature, or write the shards again."
        )
    train = _records(files, entries, first_label, classes or len(listed))

    def load(name: str) -> Records[StoredImages]:
        return _records(*_index(shards.named(name), keys, Checks(skip_bad_images, training=False), info), first_label)

    def classes_for(evaluation: Labels | None) -> Classes:
        names = listed
        if not listed or classes not in (None, len(listed)):
            names = numerals(train.labels, evaluation, classes or len(class_names), first_label)
        _check_labels(evaluation, first_label, len(names))
        return find_classes(train.labels, evaluation, names, class_names)

    splits = read_splits(data_dir, train, shards.found, load, classes_for, test_split, read_validation=read_validation)
    sizes = f"{len(splits.train)} training and {len(splits.test)} evaluation records"
    count = len(splits.class_names)
    log.info("%s: %s with '%s' and '%s'; %d classes, labelled from %d.", data_dir, sizes, *keys, count, first_label)
    return stored_dataset(
        splits, Viewing(image_size, crop, crop_mode, antialias, interpolation, bit_depth, drop_copies)
    )


def _records(files: list[str], entries: np.ndarray, first_label: int, classes: int = 0) -> Records[StoredImages]:
    stored, describe = entries["label"], StoredImages(files, entries).describe
    if first_label and (stored == 0).any():
        raise InputError(
            f"{describe(int(np.argmax(stored == 0)))} has the label 0, out of the range that begins at 1. If the "
            "labels count from 0, set dataset.first_label=0. Otherwise correct it."
        )
    labels = Labels(files[0], np.where(stored < 0, stored, stored - first_label).tolist(), describe)
    _check_labels(labels, first_label, classes)
    return Records(labels, partial(StoredImages, files, entries))


def _check_labels(labels: Labels | None, first_label: int, classes: int) -> None:
    """Quotes the label as stored. The class count may have been misjudged from a subset."""
    if labels and classes and (highest := int(np.array(labels.values).max())) >= classes:
        raise InputError(
            f"{labels.place_of(highest)} has the label {highest + first_label}, out of the range {first_label} to "
            f"{first_label + classes - 1}. If there are more classes, set dataset.classes={highest + 1} or higher. "
            "Otherwise correct it."
        )


def _choose_key(option: str, given: str, kind: str, features: dict[str, str], shard: Path) -> str:
    candidates = sorted(key for key, found in features.items() if found == kind)
    usual = [key for key in USUAL_KEYS[option] if key in candidates]
    chosen = [key for key in candidates if key == given] if given else usual or candidates
    if len(chosen) != 1:
        raise InputError(f"{shard} has the {kind} features {candidates}. Set dataset.{option} to the right one.")
    return chosen[0]


def _index(shards: list[Path], keys: Keys, checks: Checks, info: dict[str, Any]) -> tuple[list[str], np.ndarray]:
    def build() -> np.ndarray:
        entries = index_shards(shards, keys, checks)
        counts = np.bincount(entries["file"], minlength=len(shards))
        for shard, count, expected in zip(shards, counts, lengths, strict=False):
            if count != expected:
                raise InputError(
                    f"{shard} has {count} records, but dataset_info.json says {expected}, so it is truncated. "
                    "Copy it again, or remove that file if the shard was cut on purpose."
                )
        return entries

    stated = (split for split in info.get("splits", ()) if f"-{split.get('name')}." in shards[0].name)
    lengths = [int(length) for split in stated for length in split.get("shardLengths", ())]
    files = [str(shard) for shard in shards]
    entries = cached_index(files, checks, [keys, lengths], build)
    if len(entries) == 0:
        raise InputError(f"the split of {shards[0]} is empty: it has no usable record. Copy or write it again.")
    return files, entries


def _stated_class_names(folder: Path, label_key: str) -> list[str]:
    """From the files that make_tfrecords and TFDS write beside the shards, if any."""
    if (folder / "classes.json").is_file() and isinstance(names := read_json(folder / "classes.json"), list):
        return [str(name) for name in names]
    if (listed := folder / f"{label_key}.labels.txt").is_file():
        return read_class_names(listed)
    try:
        feature = json.loads((folder / "features.json").read_bytes())["featuresDict"]["features"][label_key]
        count = int(feature["classLabel"]["numClasses"])
    except (OSError, ValueError, LookupError, TypeError):
        return []
    if count > MAX_CLASSES:
        raise InputError(f"{folder}/features.json has {count} classes, above the limit of {MAX_CLASSES}. Correct it.")
    return [str(label) for label in range(count)]


def _find_first_label(labels: np.ndarray, root: Path) -> Literal[0, 1]:
    lowest, highest = int(labels.min()), int(labels.max())
    if lowest <= 1 or highest == 1000:
        return 0 if lowest <= 0 else 1
    raise InputError(
        f"the training labels in {root} run from {lowest} to {highest}, so they may count from 0 or from 1. "
        "Set dataset.first_label, and dataset.classes if the highest class is absent."
    )
