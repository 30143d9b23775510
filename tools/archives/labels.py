"""From labels as archives store them to class numbers."""

import collections
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import framework
from framework import InputError

Label = int | str | None
# Where it is stored, its image file, and its label as stored.
Example = tuple[str, bytes, Any]


class Archive(ABC):
    """The files of one dataset, which are read as streams."""

    # The names that they give to class numbers, if any.
    class_names: Sequence[str] = ()

    @abstractmethod
    def read(self, file: Path, images: bool) -> Iterator[Example]:
        """Without `images`, each has b"" for its file."""

    def count_labels(self, files: list[Path]) -> collections.Counter[Label]:
        counts = collections.Counter[Label]()
        with framework.progress(f"reading the labels of {files[0].name}", None, "images") as advance:
            for place, _, stored in (example for file in files for example in self.read(file, images=False)):
                counts[_plain(stored, place)] += 1
                advance(1)
                if len(counts) > framework.MAX_CLASSES:
                    raise InputError(f"{place} passes the limit of {framework.MAX_CLASSES} classes. Check the labels.")
        return counts

    def name_classes(self, training: collections.Counter[Label], source: Path, joined_labels: bool) -> None:
        """Labels of text are their own names, in natural order."""
        if any(isinstance(label, str) for label in training) and not set(training) - {None} <= set(self.class_names):
            names = {str(label) for label in training if label is not None}
            self.class_names = sorted(names, key=framework.natural_order)
            framework.check_label_texts(names, source, joined_labels)

    def examples(self, files: list[Path], are_texts: bool, is_training: bool) -> Iterator[Example]:
        """Each with its class number, or with -1 if it is an unlabelled training image."""
        numbers = {name: number for number, name in enumerate(self.class_names)}
        for place, image, stored in (example for file in files for example in self.read(file, images=True)):
            label = _plain(stored, place)
            number = numbers.get(str(label)) if are_texts else label
            if is_training and (stored in (None, "", []) or label == framework.UNLABELLED):
                number = framework.UNLABELLED
            elif not isinstance(number, int) or not 0 <= number < (len(self.class_names) or framework.MAX_CLASSES):
                raise InputError(f"{place} has the label {stored!r}, which is no training class. Correct it.")
            yield place, image, number


def _plain(stored: Any, place: str) -> Label:
    if isinstance(stored, list) and len(stored) > 1:
        raise InputError(
            f"{place} has the labels {str(stored)[:60]}. Several labels to an image are not supported, nor are lists "
            "of one-hot or soft ones. Store one class an image."
        )
    if isinstance(stored, list):
        return _plain(stored[0], place) if stored else None
    if isinstance(stored, bool):
        return str(stored).lower()
    if isinstance(stored, float) and stored.is_integer():
        return int(stored)
    if not isinstance(stored, int | str | None):
        raise InputError(f"{place} has the label {stored!r}. Store a whole number or a name.")
    if isinstance(stored, str):
        return None if stored.strip() in framework.MISSING_LABELS else stored.strip()
    return stored
