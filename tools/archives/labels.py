"""What the formats of archives have in common."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import framework
from framework import internal

# Where it is stored, its image file, and its label as stored.
Record = tuple[str, bytes, Any]


class Archive(ABC):
    """The files of one dataset, which are read as streams."""

    # The names that they give to class numbers, if any.
    class_names: Sequence[str] = ()

    @abstractmethod
    def read(self, file: Path, images: bool) -> Iterator[Record]:
        """Without `images`, each has b"" for its file."""

    def records(self, files: list[Path], images: bool) -> Iterator[Record]:
        return (record for file in files for record in self.read(file, images))

    def labels(self, files: list[Path]) -> "internal.Labels":
        """Of one split. A message names only the first example with a label, so only that one's place is kept."""
        values, first = list[Any](), dict[Any, tuple[Any, str]]()
        with framework.progress(f"reading the labels of {files[0].name}", None, "images") as advance:
            for place, _, stored in self.records(files, images=False):
                label = internal.plain_label(stored, place)
                values.append(first.setdefault(label, (label, place))[0])
                advance(1)
                if len(first) > 2 * internal.MAX_CLASSES:  # Too many already, which is refused.
                    break
        return internal.Labels(files[0], values, lambda index: first[values[index]][1])
