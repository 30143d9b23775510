"""From labels as they are stored to classes, in the same way for every format."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from ..base.console import log
from ..base.errors import InputError
from ..base.text import class_name, natural_order
from ..contracts.arrays import UNLABELLED
from ..contracts.datasets import MAX_CLASSES
from .label_texts import check_label_texts

Label = int | str | None

# The label of a record that lacks the key or the file for one. That is damage, unless the whole split has no labels.
ABSENT = "\0"
# What pandas, spreadsheets, databases and labelling tools write for an image without a label.
NO_LABEL = re.compile(r"|NaN|nan|NULL|<NA>|#N/A|\[]|(?i:_*(unlabell?ed|untagged|unannotated|no[ _]label)_*)")
# These are no label in one dataset, and a class in another.
MAYBE_NO_LABEL = ("-1", "-1.0", "NA", "N/A", "n/a", "None", "null")


def plain_label(stored: Any, place: str) -> Label:
    """A whole number, a name or None, from any value that a file may hold for a label."""
    if isinstance(stored, list) and len(stored) > 1:
        raise InputError(
            f"{place} has the labels {str(stored)[:60]}, but several labels to an image are not supported, nor are "
            "soft ones. Store one class an image."
        )
    if isinstance(stored, list):
        return plain_label(stored[0], place) if stored else None
    if isinstance(stored, bool):
        return str(stored).lower()
    if isinstance(stored, float) and (math.isnan(stored) or stored.is_integer()):
        return None if math.isnan(stored) else int(stored)
    if isinstance(stored, bytes):
        return stored.decode(errors="surrogateescape")
    if not isinstance(stored, int | str | None):
        raise InputError(f"{place} has the label {stored!r}. Store one whole number or one name an image.")
    return stored


def one_hot_label(marked: Sequence[Any], place: str) -> Any:
    """The label of a record that has these of its one-hot columns marked."""
    if not marked:
        raise InputError(f"{place} is not one-hot: it marks no column. If such images are a class, add its column.")
    if len(marked) > 1:
        raise InputError(
            f"{place} is not one-hot: it marks {' and '.join(map(str, marked[:5]))}, but several labels to an image "
            "are not supported. Give each image one class, or name a single column as the label column."
        )
    return marked[0]


@dataclass(frozen=True)
class Labels:
    """One split's labels, each as `plain_label` gives it. `describe` says where the example with an index is stored."""

    source: object
    values: Sequence[Label]
    describe: Callable[[int], str]

    @cached_property
    def texts(self) -> dict[Label, str]:
        """Each distinct label as a name."""
        texts = {label: "" if label in (None, ABSENT) else class_name(str(label)) for label in set(self.values)}
        if len(texts) > MAX_CLASSES + 1:
            raise InputError(f"{self.source} has {len(texts)} classes, above the limit of {MAX_CLASSES}. Check it.")
        if "" in texts.values() and all(re.fullmatch(r"(-?\d+\.0)?", text) for text in texts.values()):
            return {label: text[:-2] for label, text in texts.items()}  # pandas makes floats of a column with gaps.
        return texts

    @property
    def are_withheld(self) -> bool:
        """Whether no example has a label, as in a competition's test split."""
        return all(map(_may_be_no_label, self.texts.values()))

    @property
    def objections(self) -> tuple[str, ...]:
        if ABSENT not in self.texts or len(self.texts) == 1:
            return ()
        return (
            f"{self.place_of(ABSENT)} lacks the key or the file that holds the other examples' labels. Add it, with "
            "null or an empty value if the image is unlabelled.",
        )

    def place_of(self, label: Label) -> str:
        return self.describe(self.values.index(label))


@dataclass(frozen=True)
class Classes:
    """A dataset's classes. `objections` are the doubts about them that only the user can settle."""

    names: tuple[str, ...]
    # By a label's name, and for labels that count into a list of names, by its number.
    _by_name: Mapping[str, int]
    _by_number: Sequence[int] = ()
    # Whether the number -1, and not only that text, is a class.
    _has_minus_one: bool = False
    objections: tuple[str, ...] = ()

    def numbers(self, labels: Labels, is_training: bool) -> np.ndarray:
        """Each example's class, or -1 for a training example without a label."""
        if labels.objections and not is_training:
            raise InputError(labels.objections[0])
        number_of = {label: self._number(label, labels) for label in labels.texts}
        for label in sorted((label for label in number_of if number_of[label] == UNLABELLED), key=str):
            text = labels.texts[label]
            if not is_training:
                is_class = f" If '{text}' is a class, list all classes in class_names." if text else ""
                raise InputError(
                    f"{labels.place_of(label)} has no label, and only a training image may be unlabelled. Give it "
                    f"one, or remove it.{is_class}"
                )
            if text and label != UNLABELLED:
                log.info("%s: %d images are unlabelled, as '%s' says.", labels.source, labels.values.count(label), text)
        return np.fromiter(map(number_of.__getitem__, labels.values), np.int64, len(labels.values))

    def _number(self, label: Label, labels: Labels) -> int:
        text = labels.texts[label]
        if text not in self._by_name and re.fullmatch(r"-?\d+(\.0)?", text):  # pandas writes some splits as floats.
            whole = text.removesuffix(".0")
            text = f"{whole}.0" if f"{whole}.0" in self._by_name else whole
        if label == UNLABELLED and not self._has_minus_one:
            return UNLABELLED
        if self._by_number and (isinstance(label, int) or text not in self._by_name) and text.isdecimal():
            if int(text) < len(self._by_number):
                return self._by_number[int(text)]
        elif text in self._by_name:
            return self._by_name[text]
        elif _may_be_no_label(text):
            return UNLABELLED
        if self._by_number and re.fullmatch(r"-?\d+", text):
            raise InputError(
                f"{labels.place_of(label)} has the label {text}, out of the range 0 to {len(self._by_number) - 1}. "
                "Correct it, or list all classes in class_names."
            )
        raise InputError(
            f"{labels.place_of(label)} is in the class '{text}', which is none of the training split's. Its first "
            f"classes are {list(self.names[:5])}. Rename or move it, or list all classes in class_names."
        )


def find_classes(
    training: Labels,
    evaluation: Labels | None,
    listed: Sequence[str] = (),
    class_names: Sequence[str] = (),
    joined_labels: bool = False,
) -> Classes:
    """The user's `class_names`, or else the names that the data has `listed` for its numbers, or else its labels.

    Without any of those there are no classes, and a run takes its teacher's.
    """
    listed, texts = list(map(class_name, listed)), training.texts
    if class_names:
        classes = _as_stated(
            list(map(class_name, class_names)), listed, texts | (evaluation.texts if evaluation else {})
        )
    elif listed and {text for label, text in texts.items() if _is_a_name(label, text)} <= set(listed):
        classes = _as_listed(listed)
    else:
        classes = _from_labels(
            evaluation if evaluation and training.are_withheld else training, evaluation, joined_labels
        )
    return replace(classes, objections=(*training.objections, *classes.objections))


def _as_listed(listed: list[str]) -> Classes:
    """Two numbers may have one name, as two of ImageNet's do, and stay two classes."""
    kept = [place for place, name in enumerate(listed) if not NO_LABEL.fullmatch(name)]
    by_number = dict.fromkeys(range(len(listed)), UNLABELLED) | {place: new for new, place in enumerate(kept)}
    names = [listed[place] for place in kept]
    return Classes(tuple(names), _places(names), list(by_number.values()))


def _as_stated(names: list[str], listed: list[str], texts: Mapping[Label, str]) -> Classes:
    """Labels are matched by name. If they are numbers that are not among the names, they count into the list."""
    if len(set(names)) < max(len(names), 2) or "" in names:
        raise InputError(f"class_names is {names}. Give two or more names, and each of them once.")
    by_name, has_minus_one = _places(names), "-1" in set(names) - set(listed)
    numbers = {int(text): label for label, text in texts.items() if text.isdecimal()}
    is_in_list = listed and all(isinstance(label, int) and number < len(listed) for number, label in numbers.items())
    if is_in_list and all(listed[number] in by_name or NO_LABEL.fullmatch(listed[number]) for number in numbers):
        return Classes(tuple(names), by_name, [by_name.get(name, UNLABELLED) for name in listed], has_minus_one)
    if is_in_list and by_name.keys() & {name for name in listed if not name.isdecimal()}:
        raise InputError(
            f"class_names has only some of the data's own classes, which begin {listed[:5]}. List all the classes, or "
            "give each of them a new name."
        )
    are_named = all(str(number) in by_name for number in numbers) or any(map(str.isdecimal, names))
    return Classes(tuple(names), by_name, () if are_named else range(len(names)), has_minus_one)


def _from_labels(labels: Labels, evaluation: Labels | None, joined_labels: bool) -> Classes:
    texts = labels.texts
    for label in texts:
        if isinstance(label, int) and label < UNLABELLED:
            raise InputError(f"{labels.place_of(label)} has the label {label}. Correct it, or list it in class_names.")
    names = {text for text in texts.values() if not _may_be_no_label(text)}
    doubtful = {text for label, text in texts.items() if isinstance(label, str) and text in MAYBE_NO_LABEL}
    doubtful = {text for text in doubtful if _could_be_a_class(text, names, evaluation)}
    ordered = sorted(names | doubtful, key=natural_order)
    if len(ordered) == 1:
        raise InputError(
            f"{labels.source} has {len(labels.values)} example(s) of one class, '{ordered[0]}', so every answer would "
            "be right. Check that it is whole and that these are the labels, or list all classes in class_names."
        )
    check_label_texts(ordered, labels.source, joined_labels)
    questions = [
        f"{labels.source} has the label '{text}', which may be a class or mark an unlabelled image, and no evaluation "
        "split tells. List the classes in class_names, with it or without it."
        for text in sorted(doubtful)
        if not evaluation
    ]
    return Classes(tuple(ordered), _places(ordered), objections=tuple(questions))


def _could_be_a_class(text: str, names: set[str], evaluation: Labels | None) -> bool:
    is_number = text.startswith("-")
    if not names or (is_number and not all(re.fullmatch(r"[-+]?\d+(\.\d+)?", name) for name in names)):
        return False  # Beside words, -1 is scikit-learn's mark.
    if evaluation:
        return text in evaluation.texts.values()
    # The classes -1, 0 and 1 are usual, and so is a scale that begins lower.
    return not is_number or max(map(float, names)) <= 1 or min(map(float, names)) < 0


def _places(names: Sequence[str]) -> dict[str, int]:
    return {name: number for number, name in enumerate(names)}


def _may_be_no_label(text: str) -> bool:
    return text in MAYBE_NO_LABEL or bool(NO_LABEL.fullmatch(text))


def _is_a_name(label: Label, text: str) -> bool:
    return isinstance(label, str) and not _may_be_no_label(text)
