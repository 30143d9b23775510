"""Which of a dataset's splits is trained on, which is reported, and which picks the best epoch."""

import shlex
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

import numpy as np

from framework import UNLABELLED, InputError, NoSplit, Split, log
from framework.internal import Classes, Labels, count_classes

TRAINING_NAMES = ("train", "training")
VALIDATION_NAMES = ("val", "validation", "valid", "dev")
TEST_NAMES = ("test", "testing", "eval", "evaluation")
SPLIT_NAMES = TRAINING_NAMES + VALIDATION_NAMES + TEST_NAMES
S = TypeVar("S", bound=Split)


class UnlabelledError(InputError):
    """A split has no labels, as a competition's test split has none."""


@dataclass(frozen=True)
class Records(Generic[S]):
    """A split as its format yields it: the stored labels, and the images, which make a split with their classes."""

    labels: Labels
    with_classes: Callable[[np.ndarray], S]


@dataclass(frozen=True)
class Splits(Generic[S]):
    train: S
    test: S | NoSplit
    validation: S | None
    class_names: tuple[str, ...]
    objections: tuple[str, ...]


def refuse_archives(root: Path) -> None:
    """For a folder in which no training split was found."""
    for pattern in ("*.tar*", "*.tgz", "*.parquet"):
        kind = "Parquet files" if "parquet" in pattern else "tar files, as WebDataset's are"
        if file := next((file for levels in ("", "*/", "*/*/") for file in root.glob(levels + pattern)), None):
            raise InputError(
                f"{root} holds {kind}, such as {file.relative_to(root)}. Convert them with `python -m "
                f"tools.make_tfrecords --data_dir={shlex.quote(str(root))} --output=shards`, then set "
                "dataset.name=imagenet and dataset.data_dir=shards."
            )


def read_splits(
    source: object,
    training: Records[S],
    found: Collection[str],
    load: Callable[[str], Records[S]],
    classes_for: Callable[[Labels | None], Classes],
    test_split: str = "",
    validation_split: str = "",
    read_validation: bool = True,
) -> Splits[S]:
    """Loads the evaluation splits among the names `found`. `classes_for` gets the labels of the one that is reported.

    Unless `test_split` names it, that is the first with labels of the test names and then the validation names.
    """
    # A stated folder such as val/val speaks for the split val.
    unread = set(found) - {name.lower().partition("/")[0] for name in (test_split, validation_split)}
    reasons = [f"{source} has no labelled evaluation split."]

    def labelled(name: str) -> Records[S]:
        records = load(name)
        if not records.labels.values:
            raise InputError(f"{records.labels.source} is empty. Give each split at least one example.")
        if records.labels.are_withheld:
            raise UnlabelledError(f"every label of {records.labels.source} is empty or -1, as if it were withheld.")
        return records

    def first_labelled(stated: str, names: Sequence[str]) -> tuple[str, Records[S] | None]:
        if stated:
            return stated, labelled(stated)
        for name in filter(unread.__contains__, names):
            unread.remove(name)
            try:
                return name, labelled(name)
            except UnlabelledError as error:
                reasons.append(str(error))
                log.info("The split '%s' is not used, since %s", name, error)
        return "", None

    def as_split(name: str, records: Records[S]) -> S:
        split = records.with_classes(classes.numbers(records.labels, is_training=False))
        split.name = name
        return split

    reported, records = first_labelled(test_split, (*TEST_NAMES, *VALIDATION_NAMES))
    if records is None:
        reported, records = first_labelled(validation_split, ())
    classes = classes_for(records.labels if records else None)
    train = training.with_classes(classes.numbers(training.labels, is_training=True))
    if records is None:
        return Splits(train, NoSplit(" ".join(reasons)), None, classes.names, classes.objections)

    test, validation, objections = as_split(reported, records), None, classes.objections
    is_taken = validation_split == reported if validation_split else reported.lower() in VALIDATION_NAMES
    if read_validation and not is_taken:
        try:
            name, records = first_labelled(validation_split, (*VALIDATION_NAMES, "eval", "evaluation"))
            validation = as_split(name, records) if records else None
        except InputError as error:
            objections += (f"{error} To go without the validation split, set dataset.read_validation=false.",)
    if validation:
        log.info("%s: '%s' is reported, and without a holdout '%s' picks the best epoch.", source, reported, name)
    elif reported.lower() != "test":
        log.info("%s: '%s' is reported.", source, reported)
    for name in filter(unread.__contains__, VALIDATION_NAMES + TEST_NAMES):
        log.info("The split '%s' is not read. To report on it, set dataset.test_split=%s.", name, name)
    return Splits(train, test, validation, classes.names, objections)


def rows_to_score(split: Split, train: Split, drop_copies: bool) -> np.ndarray:
    """Those of an evaluation split. With `drop_copies` they are no copies of training images, unless all are."""
    copies = np.isin(split.checksums, train.checksums)
    if not drop_copies or copies.all():
        return np.arange(len(split))
    counts = copies.sum(), len(split), split.name
    log.info("%d of the %d images of '%s' are copies of training images, and are left out.", *counts)
    return np.flatnonzero(~copies)


def numerals(training: Labels, evaluation: Labels | None, count: int | None, first_label: int = 0) -> list[str]:
    """The names of classes that are stored as their numbers from 0. By default they end at the highest label."""
    counted = evaluation if evaluation and training.are_withheld else training
    numbers = np.array([label if isinstance(label, int) else UNLABELLED for label in counted.values])
    return [str(number) for number in range(count or count_classes(numbers, counted.describe, first_label))]
