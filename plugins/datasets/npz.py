import dataclasses
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import numpy as np

from framework import (
    MAX_CLASSES,
    MISSING_LABELS,
    UNLABELLED,
    ArraySplit,
    Dataset,
    Incidental,
    InputError,
    Location,
    NoSplit,
    check_label_texts,
    register,
)

from ._class_names import class_numbers, number_classes
from ._options import Choice, Classes
from ._roles import SPLIT_NAMES, TRAINING_NAMES, UnlabelledError, choose_evaluation

IMAGE_WORDS, LABEL_WORDS = ("x", "images", "image", "data"), ("y", "labels", "label", "targets")
# Splits whose brightest pixels differ by more than this factor were scaled differently.
MAX_PEAK_RATIO = 16


@register("dataset")
def npz(
    *,
    path: Location,
    classes: Classes | None = None,
    # The splits' fingerprints cover these two.
    pixel_range: Annotated[tuple[float, float] | None, Incidental()] = None,
    axes: Annotated[str, Incidental()] = "",
    test_split: str = "",
    joined_labels: bool = False,
    read_validation: Choice = True,
) -> Dataset:
    """A .npz file with arrays such as x_train, y_train, x_test and y_test, held in memory.

    Images are [n, height, width] or [n, height, width, channels], from 0 to 255, unless `axes` and `pixel_range` say
    otherwise. Labels are numbers from 0, one-hot rows or text, and -1 or the empty text marks an unlabelled training
    example. `classes` defaults to what the training labels need.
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

    def split(name: str, images: np.ndarray, labels: np.ndarray) -> ArraySplit:
        source = f"{path} ({name or 'train'})"
        made = ArraySplit(images, _as_numbers(labels, names, source), source, pixel_range, axes)
        if name != training and (made.labels == UNLABELLED).all():
            raise UnlabelledError(f"every label of {source} is -1, which marks it as withheld.")
        return made

    # A bare x and y beside other splits may hold all of them.
    training = next((name for name in TRAINING_NAMES if name in found), "" if found == {""} else "train")
    images, labels = arrays(training)
    names = _stated_classes(labels, path, joined_labels)
    train = split(training, images, labels)
    if not classes and len(present := np.setdiff1d(train.labels, UNLABELLED)) == 1:
        raise InputError(f"every training label in {path} is {present[0]}, so there is one class. Check them.")
    if classes and names and classes != len(names):
        raise InputError(f"dataset.classes is {classes}, but the labels in {path} state {len(names)}. Leave it out.")
    evaluation = choose_evaluation(
        path, found, lambda name: split(name, *arrays(name.lower())), test_split, read_validation=read_validation
    )
    others = [split for split in (evaluation.test, evaluation.validation) if isinstance(split, ArraySplit)]
    _check_scales(train, others, stated=bool(pixel_range))
    objections = evaluation.objections + (() if classes or names else _check_first_label(train, others))
    test = evaluation.test or NoSplit(f"{path} has the arrays {keys}, and among them no x_test with y_test.")
    class_names = list(names) or [str(label) for label in range(classes or 0)]
    dataset = Dataset.from_arrays(train, test, class_names or None, evaluation.validation)
    return dataclasses.replace(dataset, objections=objections)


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


def _texts(labels: np.ndarray) -> list[str] | None:
    if labels.dtype.kind not in "US" or labels.shape[1:] not in ((), (1,)):
        return None
    texts = [
        each.decode(errors="backslashreplace") if isinstance(each, bytes) else each for each in labels.ravel().tolist()
    ]
    # Among numbers it is a class, as in a label file. Among names it is scikit-learn's mark, turned into text.
    are_names = not all(re.fullmatch(r"[-+.\d]*", text) for text in set(texts))
    return ["" if are_names and text == str(UNLABELLED) else text for text in texts]


def _stated_classes(labels: np.ndarray, path: Path, joined_labels: bool) -> dict[str, int]:
    """Text and one-hot rows state the classes. Plain numbers do not."""
    if (texts := _texts(labels)) is not None:
        if (
            row := next((row for row, text in enumerate(texts) if text and text.strip() in MISSING_LABELS), None)
        ) is not None:
            raise InputError(f"{path}, example {row}, has no label, only '{texts[row]}'. Give it one, or make it ''.")
        numbers = number_classes(texts, path)
        check_label_texts(numbers, path, joined_labels)
        return numbers
    width = labels.shape[1] if _is_one_hot(labels) else 0
    if width > MAX_CLASSES:
        raise InputError(f"{path} has labels of shape {labels.shape}, above the limit of {MAX_CLASSES} classes.")
    return {str(label): label for label in range(width)}


def _as_numbers(labels: np.ndarray, names: dict[str, int], source: str) -> np.ndarray:
    if (texts := _texts(labels)) is not None:
        return np.array(class_numbers(texts, names, lambda row: f"{source}, example {row}"))
    if list(names) != [str(label) for label in range(len(names))]:
        raise InputError(f"{source} has numbers for labels, but the training split has text. Store both alike.")
    if not _is_one_hot(labels):
        return labels
    if len(wrong := np.flatnonzero(((labels == 1).sum(1) != 1) | ((labels != 0).sum(1) != 1))):
        raise InputError(
            f"{source} has labels of shape {labels.shape}, and row {wrong[0]} is not one-hot. Several labels to an "
            "image and soft labels are not supported. Store one whole number an image."
        )
    if names and labels.shape[1] != len(names):
        raise InputError(f"{source} has {labels.shape[1]} one-hot columns for {len(names)} classes. Encode all alike.")
    return labels.argmax(1)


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
        f"the labels of {train.source} begin at 1, so class 0 has no image. Subtract 1 from all labels but -1, or set "
        f"dataset.classes={train.labels.max() + 1} if that class is meant to be empty.",
    )
