import dataclasses
from functools import partial
from pathlib import Path

import numpy as np

from framework import UNLABELLED, Dataset, InputError, Location, log, progress, register
from framework.internal import Classes, Labels, find_classes, list_images, read_image_file

from ._folder_layout import Layout
from ._label_files import Columns, Examples
from ._options import BitDepth, Choice, ClassNames, Crop, CropMode, ImageSize, Interpolation
from ._roles import VALIDATION_NAMES, Records, Splits, read_splits
from ._stored_images import ENTRY, Checks, StoredImages, Viewing, cached_index, examined, stored_dataset


@register("dataset")
def image_folder(
    *,
    data_dir: Location,
    image_size: ImageSize = 224,
    crop: Crop | None = None,
    crop_mode: CropMode = "window",
    antialias: bool = True,
    interpolation: Interpolation = "bilinear",
    class_names: ClassNames = (),
    skip_bad_images: bool = False,
    train_split: str = "",
    validation_split: str = "",
    test_split: str = "",
    train_labels: Location | None = None,
    validation_labels: Location | None = None,
    test_labels: Location | None = None,
    unlabelled: Location | None = None,
    file_column: str = "",
    label_column: str = "",
    split_column: bool = True,
    joined_labels: bool = False,
    find_label_files: Choice = True,
    bit_depth: BitDepth | None = None,
    read_validation: Choice = True,
    drop_copies: Choice = False,
) -> Dataset:
    """Image files, labelled by their folders, as in train/CLASS/, or by a file, as in train.csv.

    The classes are `class_names`, or else the training split's in natural order: 9 before 10. The options `*_split`
    name a split's folder within `data_dir`, and `*_labels` its file of labels. `drop_copies` leaves out the evaluation
    images that are copies of training images. `unlabelled` is a folder of further training images without labels.
    """
    layout = Layout(data_dir, Columns(file_column, label_column, split_column), find_label_files)
    training = layout.training(train_split, train_labels)
    test_split = test_split or ("test" if test_labels else "")
    if validation_labels and not validation_split:
        validation_split = next(filter(layout.found.__contains__, VALIDATION_NAMES), "validation")

    def load(name: str) -> Records[StoredImages]:
        validates = name == validation_split or (name != test_split and name in VALIDATION_NAMES)
        role, table = ("validation", validation_labels) if validates else ("test", test_labels)
        examples = layout.evaluation(name, table, role, {*training.classes, *class_names})
        if shared := set(examples.files).intersection(training.files):
            raise InputError(
                f"{min(shared)} is in both {training.source} and {examples.source}. Keep the {len(shared)} such "
                "image(s) in one split."
            )
        return _records(examples, Checks(skip_bad_images, training=False))

    def classes_for(evaluation: Labels | None) -> Classes:
        # An image lies in one folder, so a folder's name is one label.
        return find_classes(records.labels, evaluation, (), class_names, joined_labels or training.source.is_dir())

    records = _records(training, Checks(skip_bad_images, training=True))
    roles = test_split, validation_split, read_validation
    splits = read_splits(data_dir, records, layout.found, load, classes_for, *roles)
    train = _with_unlabelled(splits, unlabelled, skip_bad_images) if unlabelled else splits.train
    sizes = f"{len(train)} training and {len(splits.test)} evaluation images in {len(splits.class_names)} classes"
    labels = f"the training labels from {training.source}" if train.has_labels else "no training labels"
    log.info("%s: %s, with %s.", data_dir, sizes, labels)
    splits = dataclasses.replace(splits, train=train, objections=(*layout.objections, *splits.objections))
    return stored_dataset(
        splits, Viewing(image_size, crop, crop_mode, antialias, interpolation, bit_depth, drop_copies)
    )


def _records(examples: Examples, checks: Checks) -> Records[StoredImages]:
    return Records(
        Labels(examples.source, examples.classes, examples.describe), partial(_index, examples.files, checks)
    )


def _with_unlabelled(splits: Splits[StoredImages], folder: Path, skip_bad: bool) -> StoredImages:
    """Copies of any split's images are left out, so the folder may hold those too."""
    files = list_images(folder).images()
    more = _index(files, Checks(skip_bad, training=True), np.full(len(files), UNLABELLED))
    known = [each.checksums for each in (splits.train, splits.test, splits.validation) if each]
    more.keep(~np.isin(more.checksums, np.concatenate(known)))
    if not len(more):
        raise InputError(
            f"dataset.unlabelled is {folder}, which holds no image that the splits lack. Correct the path. If it lies "
            "among the classes' folders, move it out."
        )
    log.info("%s adds %d unlabelled images.", folder, len(more))
    if left_out := len(files) - len(more):
        log.info("%d more are left out, since they are damaged or a split already has them.", left_out)
    return splits.train.joined(more)


def _index(files: list[str], checks: Checks, labels: np.ndarray) -> StoredImages:
    def build() -> np.ndarray:
        entries = np.empty(len(files), ENTRY)
        with progress("indexing", len(files), "images") as advance:
            for number, (file, label) in enumerate(zip(files, labels, strict=True)):
                entries[number] = (number, -1, 0, label, *examined(read_image_file(file), file, -1, checks))
                advance(1)
        return entries

    return StoredImages(files, cached_index(files, checks, labels, build))
