"""Which of a dataset's splits is trained on, which is reported, and which chooses the best epoch."""

import shlex
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

from framework import InputError, NoSplit, Split, log

TRAINING_NAMES = ("train", "training")
VALIDATION_NAMES = ("val", "validation", "valid", "dev")
TEST_NAMES = ("test", "testing", "eval", "evaluation")
SPLIT_NAMES = TRAINING_NAMES + VALIDATION_NAMES + TEST_NAMES
S = TypeVar("S", bound=Split)


class UnlabelledError(InputError):
    """A split has no labels, as a competition's test split has none."""


@dataclass(frozen=True)
class Evaluation(Generic[S]):
    test: S | NoSplit
    validation: S | None
    objections: tuple[str, ...] = ()


def refuse_archives(root: Path) -> None:
    """For a folder in which no training split was found."""
    for pattern in ("*.tar*", "*.tgz", "*.parquet"):
        kind = "Parquet files" if "parquet" in pattern else "tar files, as WebDataset's are"
        for file in (file for levels in ("", "*/", "*/*/") for file in root.glob(levels + pattern)):
            raise InputError(
                f"{root} holds {kind}, such as {file.relative_to(root)}. Convert them with `python -m "
                f"tools.make_tfrecords --data_dir={shlex.quote(str(root))} --output=shards`, then set "
                "dataset.name=imagenet and dataset.data_dir=shards."
            )


def choose_evaluation(
    source: object,
    found: Collection[str],
    load: Callable[[str], S],
    test_split: str = "",
    validation_split: str = "",
    read_validation: bool = True,
) -> Evaluation[S]:
    """Loads the evaluation splits among the names `found`, and logs what each serves for.

    Unless `test_split` names it, the reported split is the first with labels of the test names and then the
    validation names.
    """
    # A stated folder such as val/val speaks for the split val.
    unread = set(found) - {name.lower().partition("/")[0] for name in (test_split, validation_split)}
    reasons = [f"{source} has no labelled evaluation split."]

    def first_labelled(stated: str, names: Sequence[str]) -> tuple[str, S | None]:
        if stated:
            return stated, load(stated)
        for name in filter(unread.__contains__, names):
            unread.remove(name)
            try:
                return name, load(name)
            except UnlabelledError as error:
                reasons.append(str(error))
                log.info("The split '%s' is not used, since %s", name, error)
        return "", None

    reported, test = first_labelled(test_split, (*TEST_NAMES, *VALIDATION_NAMES))
    if test is None:
        reported, test = first_labelled(validation_split, ())
    if test is None:
        return Evaluation(NoSplit(" ".join(reasons)), None)
    chooser, validation = "", None
    is_taken = validation_split == reported if validation_split else reported.lower() in VALIDATION_NAMES
    if read_validation and not is_taken:
        try:
            chooser, validation = first_labelled(validation_split, (*VALIDATION_NAMES, "eval", "evaluation"))
        except InputError as error:
            remedy = "To go without the validation split, set dataset.read_validation=false."
            return Evaluation(test, None, (f"{error} {remedy}",))
    test.name = reported
    if validation:
        validation.name = chooser
        log.info("%s: '%s' is reported, and without a holdout '%s' chooses the best epoch.", source, reported, chooser)
    elif reported.lower() != "test":
        log.info("%s: '%s' is reported.", source, reported)
    for name in filter(unread.__contains__, VALIDATION_NAMES + TEST_NAMES):
        log.info("The split '%s' is not read. To report on it, set dataset.test_split=%s.", name, name)
    return Evaluation(test, validation)
