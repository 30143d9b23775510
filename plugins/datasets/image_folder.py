import dataclasses
from pathlib import Path

import numpy as np

from framework import (
    Dataset,
    InputError,
    Location,
    Split,
    check_label_texts,
    list_images,
    log,
    progress,
    read_image_file,
    register,
)

from ._class_names import class_numbers, number_classes
from ._folder_layout import Layout
from ._label_files import Columns, Examples
from ._options import BitDepth, Choice, Crop, ImageSize
from ._roles import VALIDATION_NAMES, UnlabelledError, choose_evaluation
from ._stored_images import ENTRY, Checks, StoredImages, Viewing, cached_index, examined, stored_dataset


@register("dataset")
def image_folder(
    *,
    data_dir: Location,
    image_size: ImageSize = 224,
    crop: Crop | None = None,
    antialias: bool = True,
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

    Classes come from the training split, in natural order: 9 before 10. The options `*_split` name a split's folder
    within `data_dir`, and `*_labels` its file of labels. `drop_copies` leaves out the evaluation images that are
    copies of training images. `unlabelled` is a folder of further training images, at any depth, without labels.
    """
    layout = Layout(data_dir, Columns(file_column, label_column, split_column), find_label_files)
    training = layout.training(train_split, train_labels)
    numbers = number_classes(training.classes, training.source)
    if training.source.is_file():
        check_label_texts(numbers, training.source, joined_labels)
    test_split = test_split or ("test" if test_labels else "")
    if validation_labels and not validation_split:
        validation_split = next(filter(layout.found.__contains__, VALIDATION_NAMES), "validation")

    def load(name: str) -> StoredImages:
        validates = name == validation_split or (name != test_split and name in VALIDATION_NAMES)
        role, table = ("validation", validation_labels) if validates else ("test", test_labels)
        examples = layout.evaluation(name, table, role, numbers)
        if missing := [file for file, label in zip(examples.files, examples.classes, strict=True) if not label]:
            raise (InputError if any(examples.classes) else UnlabelledError)(
                f"{examples.source} has no label for {missing[0]}, of the split '{name}'. Only a training image may be "
                "unlabelled: give it a label, or remove the row."
            )
        if shared := set(examples.files).intersection(training.files):
            raise InputError(
                f"{min(shared)} is in both {training.source} and {examples.source}. Keep the {len(shared)} such "
                "image(s) in one split."
            )
        return _index(examples, numbers, Checks(skip_bad_images, training=False))

    evaluation = choose_evaluation(data_dir, layout.found, load, test_split, validation_split, read_validation)
    train = _index(training, numbers, Checks(skip_bad_images, training=True))
    if unlabelled:
        train = _with_unlabelled(train, unlabelled, [evaluation.test, evaluation.validation], skip_bad_images)
    sizes = f"{len(train)} training and {len(evaluation.test)} evaluation images in {len(numbers)} classes"
    log.info("%s: %s, with the training labels from %s.", data_dir, sizes, training.source)
    evaluation = dataclasses.replace(evaluation, objections=(*layout.objections, *evaluation.objections))
    viewing = Viewing(image_size, crop, antialias, bit_depth, drop_copies)
    return stored_dataset(train, evaluation, list(numbers), viewing)


def _with_unlabelled(train: StoredImages, folder: Path, others: list[Split | None], skip_bad: bool) -> StoredImages:
    """Copies of any split's images are left out, so the folder may hold those too."""
    files = list_images(folder).images()
    more = _index(Examples(folder, files, [""] * len(files)), {}, Checks(skip_bad, training=True))
    more.keep(~np.isin(more.checksums, np.concatenate([each.checksums for each in (train, *others) if each])))
    if not len(more):
        raise InputError(
            f"dataset.unlabelled is {folder}, which holds no image that the splits lack. Correct the path. If it lies "
            "among the classes' folders, move it out."
        )
    log.info(
        "%s adds %d unlabelled images, and has %d others that are left out.", folder, len(more), len(files) - len(more)
    )
    return train.joined(more)


def _index(examples: Examples, numbers: dict[str, int], checks: Checks) -> StoredImages:
    files = examples.files
    labels = class_numbers(examples.classes, numbers, files.__getitem__)

    def build() -> np.ndarray:
        entries = np.empty(len(files), ENTRY)
        with progress("indexing", len(files), "images") as advance:
            for number, (file, label) in enumerate(zip(files, labels, strict=True)):
                entries[number] = (number, -1, 0, label, *examined(read_image_file(file), file, -1, checks))
                advance(1)
        return entries

    return StoredImages(files, cached_index(files, checks, labels, build))
