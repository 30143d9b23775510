import dataclasses
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np

from framework import UNLABELLED, ArraySplit, Dataset, Incidental, InputError, Location, NoSplit, register
from framework.internal import MAX_CLASSES, Classes, Labels, find_classes, plain_label, refuse_signs

from ._options import Choice, ClassCount, ClassNames
from ._roles import SPLIT_NAMES, TRAINING_NAMES, Records, numerals, read_splits, rows_to_score

IMAGE_WORDS, LABEL_WORDS = ("x", "images", "image", "data"), ("y", "labels", "label", "targets")
# Splits whose brightest pixels differ by more than this factor were scaled differently.
MAX_PEAK_RATIO = 16


@register("dataset")
def npz(
    *,
    path: Location,
    classes: ClassCount | None = None,
    class_names: ClassNames = (),
    # The splits' fingerprints cover these three.
    pixel_range: Annotated[tuple[float, float] | None, Incidental()] = None,
    axes: Annotated[str, Incidental()] = "",
    channel_order: Annotated[Literal["rgb", "bgr"], Incidental()] = "rgb",
    test_split: str = "",
    joined_labels: bool = False,
    read_validation: Choice = True,
    drop_copies: Choice = False,
) -> Dataset:
    """A .npz file with arrays such as x_train, y_train, x_test and y_test, held in memory.

    Images are [n, height, width] or [n, height, width, channels] in RGB from 0 to 255, unless `axes`, `channel_order`
    and `pixel_range` say otherwise. Labels are numbers from 0, one-hot rows or text. `classes` defaults to what the
    training labels need.
    """
    if not path.is_file():
        raise InputError(f"dataset.path is {path}, which is not a file. Correct the path.")
    with _opened(path) as stored:
        keys = list(stored.files)
    found = {name for name in ("", *SPLIT_NAMES) if _key(keys, name, IMAGE_WORDS) and _key(keys, name, LABEL_WORDS)}

    def arrays(name: str) -> tuple[np.ndarray, np.ndarray]:
        if name not in found:
            raise InputError(
                f"{path} has the arrays {keys}, and among them no x_{name} with y_{name}. Save it with those names, "
                f"or with {name}_images and {name}_labels."
            )
        with _opened(path) as stored:
            return stored[_key(keys, name, IMAGE_WORDS)], stored[_key(keys, name, LABEL_WORDS)]

    def load(name: str) -> Records[ArraySplit]:
        images, stored = arrays(name.lower())
        source = f"{path} ({name or 'train'})"
        forms[name] = "text" if stored.dtype.kind in "US" else stored.shape[1] if _is_one_hot(stored) else 0
        _check_stored_alike(forms[training], forms[name], source)
        labels = Labels(source, _labels_in(stored, source), lambda row: f"{source}, example {row},")
        return Records(labels, lambda numbers: ArraySplit(images, numbers, source, pixel_range, axes, channel_order))

    def classes_for(evaluation: Labels | None) -> Classes:
        form, present = forms[training], set(train.labels.values) - {None, UNLABELLED}
        if not (form or classes or class_names) and len(present) == 1:
            refuse_signs(np.array(train.labels.values, float), path)
            raise InputError(f"every training label in {path} is {present.pop()}, so there is one class. Check them.")
        listed = [] if form == "text" else numerals(train.labels, evaluation, int(form) or classes)
        found = find_classes(train.labels, evaluation, listed, class_names, joined_labels)
        if classes not in (None, len(found.names)):
            raise InputError(f"dataset.classes is {classes}, but {path} has {len(found.names)}. Leave it out.")
        return found

    # A bare x and y beside other splits may hold all of them.
    training = next((name for name in TRAINING_NAMES if name in found), "" if found == {""} else "train")
    # By split: "text", the number of one-hot columns, or 0 for plain numbers.
    forms: dict[str, str | int] = {}
    train = load(training)
    splits = read_splits(path, train, found, load, classes_for, test_split, read_validation=read_validation)
    test, validation = (_to_score(each, splits.train, drop_copies) for each in (splits.test, splits.validation))
    others = [split for split in (test, validation) if isinstance(split, ArraySplit)]
    _check_scales(splits.train, others, stated=bool(pixel_range))
    from_one = () if classes or class_names or forms[training] else _check_first_label(splits.train, others)
    test = test or NoSplit(f"{path} has the arrays {keys}, and among them no x_test with y_test.")
    dataset = Dataset.from_arrays(splits.train, test, splits.class_names, validation)
    return dataclasses.replace(dataset, objections=(*splits.objections, *from_one, *dataset.objections))


@contextmanager
def _opened(path: Path) -> Iterator[np.lib.npyio.NpzFile]:
    try:
        with path.open("rb") as file, np.load(file, allow_pickle=False) as stored:
            yield stored
    except Exception as error:  # A damaged zip can raise nearly anything.
        raise InputError(
            f"{path} is truncated or not a .npz of plain arrays ({error}). Save it again, with any labels of text as "
            "labels.astype(str)."
        ) from None


def _key(keys: list[str], split: str, words: tuple[str, ...]) -> str:
    """The key that joins the split's name and the first possible word, in either order and any letter case."""
    for word in words:
        fitting = [key for key in keys if re.sub(r"[-_ ]", "", key.lower()) in (word + split, split + word)]
        if fitting:
            return f"{word}_{split}" if f"{word}_{split}" in fitting else fitting[0]
    return ""


def _is_one_hot(labels: np.ndarray) -> bool:
    return labels.ndim == 2 and labels.shape[1] > 1 and labels.dtype.kind in "buif"


def _labels_in(stored: np.ndarray, source: str) -> list[Any]:
    if _is_one_hot(stored):
        if stored.shape[1] > MAX_CLASSES:
            raise InputError(f"{source} has labels of shape {stored.shape}, above the limit of {MAX_CLASSES} classes.")
        if len(wrong := np.flatnonzero(((stored == 1).sum(1) != 1) | ((stored != 0).sum(1) != 1))):
            raise InputError(
                f"{source} has labels of shape {stored.shape}, and row {wrong[0]} is not one-hot. Several labels to "
                "an image and soft labels are not supported. Store one whole number an image."
            )
        return stored.argmax(1).tolist()
    if stored.ndim == 0 or stored.shape[1:] not in ((), (1,)):
        raise InputError(f"{source} has labels of shape {stored.shape}. Store one whole number or one name an image.")
    values = (stored.astype(int) if stored.dtype == bool else stored).ravel().tolist()
    return [plain_label(value, f"{source}, example {row},") for row, value in enumerate(values)]


def _check_stored_alike(training: str | int, form: str | int, source: str) -> None:
    if training == "text" != form:
        raise InputError(f"{source} has numbers for labels, but the training split has text. Store both alike.")
    if training and form not in (training, 0, "text"):
        raise InputError(f"{source} has {form} one-hot columns for {training} classes. Encode all alike.")


def _to_score(split: Any, train: ArraySplit, drop_copies: bool) -> Any:
    if not (split and drop_copies):
        return split
    rows = rows_to_score(split, train, drop_copies)
    rest = ArraySplit(split.images[rows], split.labels[rows], split.source, (0, 255), "nhwc")
    rest.name = split.name
    return rest


def _check_scales(train: ArraySplit, others: list[ArraySplit], stated: bool) -> None:
    peak = float(train.images.max())
    if peak == 1 and not stated:
        raise InputError(f"{train.source} has pixels from 0 to 1. State that with dataset.pixel_range=0,1.")
    for split in others:
        other = float(split.images.max())
        if max(peak, other) > MAX_PEAK_RATIO * min(peak, other):
            raise InputError(
                f"{split.source} has pixels up to {other:g} of 255, but {train.source} up to {peak:g}. "
                "Scale all splits alike."
            )


def _check_first_label(train: ArraySplit, others: list[ArraySplit]) -> tuple[str, ...]:
    """Labels from 1 in every split only add a class that is never right. In some splits alone, they shift all."""
    if np.setdiff1d(train.labels, UNLABELLED)[:1].tolist() != [1]:
        return ()
    for split in others:
        if split.labels.min() == 0 and split.labels.max() == train.labels.max() - 1:
            raise InputError(
                f"{train.source} has labels from 1 to {train.labels.max()}, but {split.source} from 0 to "
                f"{split.labels.max()}. Count both from 0, or set dataset.classes if they are right."
            )
    return (
        f"the labels of {train.source} begin at 1, so class 0 has no image. List them in dataset.class_names, or set "
        f"dataset.classes={train.labels.max() + 1} if that class is meant to be empty.",
    )
