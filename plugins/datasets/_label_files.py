"""Reading a table that gives each image file its label."""

import collections
import csv
import itertools
import json
import os
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, TextIO
from urllib.parse import unquote

from framework import InputError, log, progress
from framework.internal import ABSENT, IMAGE_NAME, Listing, composed, one_hot_label

from ._roles import SPLIT_NAMES, UnlabelledError

MAX_TABLE_BYTES = 1 << 30
DELIMITERS = ",;\t| "
# The first image must be named within this many rows that are not empty.
HEAD_ROWS = 100
FILE_HEADINGS = ("filename", "file", "filepath", "path", "image", "imagename", "imagepath", "imageid", "id")
LABEL_HEADINGS = (
    "label",
    "labels",
    "class",
    "classname",
    "classid",
    "category",
    "target",
    "choice",
    "predictionstring",
)
TRUTHS = dict.fromkeys(("1", "1.0", "true"), True) | dict.fromkeys(("0", "0.0", "false"), False)
SPLIT_HEADINGS = ("split", "subset", "partition")
# Columns of truth values, with the splits that true and false stand for.
SPLIT_FLAGS = {
    "isvalid": ("valid", "train"),
    "isval": ("val", "train"),
    "istest": ("test", "train"),
    "istrain": ("train", "test"),
    "istraining": ("train", "test"),
    "istrainingimg": ("train", "test"),
}


class UnrelatedError(InputError):
    """A table names none of the images."""


class Examples(NamedTuple):
    """Image files with their class names, or "" for none, and where those came from."""

    source: Path
    files: list[str]
    classes: list[str]
    # Of the label column, in lower case and without punctuation, if a file with a header gave the classes.
    heading: str = ""
    # Each example's split, if a column states it.
    splits: Sequence[str] = ()

    def describe(self, index: int) -> str:
        return self.files[index] if self.source.is_dir() else f"{self.files[index]}, in {self.source},"

    def of_splits(self, names: Sequence[str]) -> "Examples":
        rows = [row for row, name in enumerate(self.splits) if name in names]
        if not rows:
            raise InputError(f"no row of {self.source} is of the split '{names[0]}'. Correct its column of splits.")
        files, classes = ([each[row] for row in rows] for each in (self.files, self.classes))
        return Examples(self.source, files, classes, self.heading)

    @property
    def has_unusual_heading(self) -> bool:
        return self.heading not in ("", *LABEL_HEADINGS)

    @property
    def all_differ(self) -> bool:
        """As captions and row numbers do, and classes do not."""
        labels = [label for label in self.classes if label not in ("", ABSENT)]
        return len(set(labels)) == len(labels) > 2


class Columns(NamedTuple):
    """Each is a heading or a number from 1, or is empty to be found."""

    file: str = ""
    label: str = ""
    finds_splits: bool = True


class Row(NamedTuple):
    line: int
    cells: list[str]

    @property
    def filled(self) -> int:
        return sum(map(bool, self.cells))

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


class ImageNames:
    """Finds an image by its name, with or without the ending, or by the end of a path, such as another machine's."""

    def __init__(self, listing: Listing, root: Path) -> None:
        self.folder, files = listing.folder, listing.images()
        self.count, start = len(files), len(f"{self.folder}/")
        self._prefixes = ("", f"{self.folder}/", f"{os.path.relpath(self.folder, root)}/")
        paths = {composed(file[start:]): file for file in files}
        # None marks a short form that several files share.
        self._files: dict[str, str | None] = {}
        for path, file in paths.items():
            name = path.rpartition("/")[2]
            for short in {name, IMAGE_NAME.sub("", name), IMAGE_NAME.sub("", path)}:
                self._files[short] = None if short in self._files else file
        self._files.update(paths)
        # A path that leads through one of these to a name leads to another image than one that lies elsewhere.
        folders = {folder for path in paths for folder in path.split("/")[:-1]}
        self._other_folders = {*folders, *(each.name for each in root.glob("*/"))} - set(self.folder.parts)

    def __contains__(self, cell: str) -> bool:
        return self._key(cell) is not None

    def find(self, cell: str, place: str) -> str:
        if (key := self._key(cell)) is None:
            raise InputError(f"{place} names '{cell}', which is no image in {self.folder}. Correct or remove the row.")
        if (file := self._files[key]) is None:
            raise InputError(
                f"{place} names '{cell}', which fits several images in {self.folder}. Give its whole path."
            )
        return file

    def _key(self, cell: str) -> str | None:
        path = cell.replace("\\", "/").removeprefix("./")
        for key in map(path.removeprefix, self._prefixes):
            if key in self._files:
                return key
        # Label Studio writes an address such as /data/local-files/?d=my%20photos/1.jpg.
        for parts in (re.split(r"/|\?d=", each) for each in (path, composed(unquote(path)))):
            for start in range(1, len(parts)):
                if (key := "/".join(parts[start:])) in self._files and IMAGE_NAME.search(key):
                    return None if parts[start - 1] in self._other_folders else key
        return None


def read_label_file(table: Path, images: ImageNames, columns: Columns) -> Examples:
    """The examples in the order of the rows. Titles above the header and empty rows are passed over."""
    delimiter, head = _delimiter_and_head(table, images)
    header, first = _header_and_first_example(head, images, columns)
    headings = header.cells if header else []
    split_column = _split_column(headings, first, columns) if columns.finds_splits else None
    examples = [row for row in head if row.line >= first.line]
    file_column, (label_column, *one_hot), marks = _choose_columns(
        table, headings, examples, images, columns, split_column
    )
    flags = {at: header.cell(at) if header else str(at + 1) for at in [label_column, *one_hot] if one_hot}
    heading = _plain(header.cell(label_column)) if header and not flags else ""
    has_boxes = heading == "predictionstring"
    width, start = max(len(headings or first.cells), label_column + 1), header.line + 1 if header else first.line
    classes: dict[str, str] = {}
    splits: list[str] = []
    with progress(f"reading {table.name}", None, "rows") as advance:
        for row in read_rows(table, delimiter, strict=True):
            advance(1)
            if row.line < start:
                continue
            place = f"{table}, line {row.line},"
            label = _hot_class(row, flags, marks, place) if flags else row.cell(label_column)
            if any(row.cells[width:]):
                raise InputError(f"{place} has more than {width} cells. Put quotes round a cell with a '{delimiter}'.")
            file = images.find(row.cell(file_column), place)
            if file in classes:
                raise InputError(
                    f"{place} names {file} a second time. Remove one row: several labels to an image are not supported."
                )
            if split_column is not None:
                splits.append(_split_of(row, split_column, headings, place))
            classes[file] = sys.intern(label.partition(" ")[0] if has_boxes else label)
    chosen = (repr(header.cell(column)) if header else column + 1 for column in (file_column, label_column))
    log.info("%s: files are in column %s, and labels in column %s%s.", table, *chosen, " and on, one-hot" * bool(flags))
    return Examples(table, list(classes), list(classes.values()), heading, splits)


def read_rows(table: Path, delimiter: str, strict: bool = False) -> Iterator[Row]:
    """The rows that are not empty. Unless `strict`, a quote that is left open swallows the rows below."""
    try:
        if table.stat().st_size > MAX_TABLE_BYTES:
            raise InputError(f"{table} is above the limit of 1 GiB for a file of labels. Remove the other columns.")
        with table.open(encoding="utf-8-sig", newline="") as text:
            reader = csv.reader(text, delimiter=delimiter, skipinitialspace=True, strict=strict)
            rows = _json_rows(text, table) if table.suffix == ".jsonl" else ((reader.line_num, each) for each in reader)
            for line, cells in rows:
                if any(cells := [composed(cell.strip()) for cell in cells]):
                    yield Row(line, cells)
    except UnicodeDecodeError:
        raise InputError(f"{table} is not UTF-8 text. Save it as 'CSV UTF-8'.") from None
    except csv.Error as error:
        raise InputError(f"{table}, line {reader.line_num}, is not CSV: {error}. Check the quotes above it.") from None
    except OSError as error:
        raise InputError(f"cannot read {table}: {error.strerror}. Check the path and its permissions.") from None


def _json_rows(text: TextIO, table: Path) -> Iterator[tuple[int, list[str]]]:
    """The keys of all records as a header, then each record's values."""

    def records() -> Iterator[tuple[int, dict[str, object]]]:
        text.seek(0)
        for number, line in enumerate(text, 1):
            try:
                items = json.loads(line).items() if line.strip() else ()
            except (ValueError, AttributeError):
                raise InputError(f"{table}, line {number}, is not a JSON object. Write one on each line.") from None
            if items:
                yield number, {key: own[0] if type(own) is list and len(own) == 1 else own for key, own in items}

    keys = list({key: None for _, record in records() for key in record})
    yield 0, keys
    for number, record in records():
        cells = (record.get(key, ABSENT) for key in keys)
        yield number, ["" if own is None else own if isinstance(own, str) else json.dumps(own) for own in cells]


def _hot_class(row: Row, flags: dict[int, str], marks: list[str], place: str) -> str:
    if not all(row.cell(column) in marks for column in flags):
        raise InputError(f"{place} has other values than {marks} in its one-hot columns. Correct the row.")
    return one_hot_label([name for column, name in flags.items() if row.cell(column) == marks[0]], place)


def _delimiter_and_head(table: Path, images: ImageNames) -> tuple[str, list[Row]]:
    """The delimiter is the one that lays bare the most names of images."""
    delimiters = "," if table.suffix == ".jsonl" else DELIMITERS
    heads = {delimiter: list(itertools.islice(read_rows(table, delimiter), HEAD_ROWS)) for delimiter in delimiters}
    hits = {key: [row for row in head if any(cell in images for cell in row.cells)] for key, head in heads.items()}
    # Under the wrong one, a whole row may end like a path.
    delimiter = max(hits, key=lambda key: (len(hits[key]), sum(len(row.cells) > 1 for row in hits[key])))
    if not hits[delimiter]:
        start = " / ".join(",".join(row.cells) for row in heads[","][:3])[:200]
        raise UnrelatedError(
            f"{table} names no image in {images.folder}; it begins {start!r}. Give each row an image's name, or its "
            "path from that folder, and a label."
        )
    return delimiter, heads[delimiter]


def _header_and_first_example(head: list[Row], images: ImageNames, columns: Columns) -> tuple[Row | None, Row]:
    known = {*FILE_HEADINGS, *LABEL_HEADINGS, *(_plain(name) for name in columns[:2] if name and not name.isdigit())}

    def names_an_image(cell: str) -> bool:
        """The heading "image" does not name image.jpg."""
        return bool(IMAGE_NAME.search(cell)) or (cell in images and _plain(cell) not in known)

    naming = [row for row in head if any(map(names_an_image, row.cells))] or head[-1:]
    # A title, such as a year, can by chance be an image's name without its ending.
    first = next((row for row in naming if row.filled > 1 or any(map(IMAGE_NAME.search, row.cells))), naming[0])
    above = [row for row in head if row.line < first.line]
    headers = [row for row in above if known & set(map(_plain, row.cells))] or [row for row in above if row.filled > 1]
    return headers[-1] if headers else None, first


def _split_column(headings: list[str], first: Row, columns: Columns) -> int | None:
    """One with a heading that says so, or else one that begins with a split's name and is not that of the labels."""
    plain = [_plain(heading) for heading in headings] or [""] * len(first.cells)
    free = [
        at for at, name in enumerate(plain) if columns.label != str(at + 1) and name != (_plain(columns.label) or None)
    ]
    headed = [at for at in free if plain[at] in (*SPLIT_HEADINGS, *SPLIT_FLAGS)]
    named = [at for at in free if first.cell(at).lower() in SPLIT_NAMES and plain[at] not in LABEL_HEADINGS]
    return next(iter(headed or (named if first.filled > 2 else [])), None)


def _split_of(row: Row, column: int, headings: list[str], place: str) -> str:
    value, flagged = row.cell(column).lower(), SPLIT_FLAGS.get(_plain(headings[column]) if headings else "")
    if flagged and value in TRUTHS:
        return flagged[not TRUTHS[value]]
    if value not in SPLIT_NAMES:
        raise InputError(
            f"{place} has the split '{row.cell(column)}' in column {column + 1}. Write train, val or test there, or "
            "remove the column."
        )
    return sys.intern(value)


def _choose_columns(
    table: Path, headings: list[str], rows: list[Row], images: ImageNames, columns: Columns, split_column: int | None
) -> tuple[int, list[int], list[str]]:
    """That of the files, and that of the labels or else the one-hot ones with their two marks, the hot one first."""
    first = next((row for row in rows if headings or row.filled > 1), rows[0])
    plain, shown = [_plain(heading) for heading in headings], headings or first.cells
    # A column without a heading is a spreadsheet's margin, or the row numbers that pandas writes.
    used = [column for column, cell in enumerate(shown) if cell]

    def headed(names: Sequence[str], among: list[int]) -> list[int]:
        return [column for column in among if plain and plain[column] in names]

    def the_one(option: str, stated: str, candidates: list[int], error: type[InputError]) -> int:
        if stated:
            candidates = headed([_plain(stated)], used) or [n for n in range(len(shown)) if str(n + 1) == stated]
        if len(candidates) != 1:
            lack = f"no single column '{stated}'" if stated else f"no plain choice of a {option.replace('_', ' ')}"
            raise (InputError if candidates else error)(
                f"{table} has {lack} among {shown}. Set dataset.{option} to a heading, or to a number from 1."
            )
        return candidates[0]

    labelled = headed(["label"], used) or headed(LABEL_HEADINGS, used)
    files = [column for column in used if IMAGE_NAME.search(first.cell(column))]
    files = files or [column for column in used if first.cell(column) in images and column not in labelled]
    if len(files) > 1:
        files = files[:1] if not headings and len(used) == 2 else headed(FILE_HEADINGS, files)
    file = the_one("file_column", columns.file, files, InputError)
    others = [column for column in used if column not in (file, split_column)]
    # One-hot columns share two marks, however those are spelled. The hot one is the rarer, or else the greater.
    few = [column for column in others if len({row.cell(column) for row in rows}) <= 2]
    counts = dict(collections.Counter(row.cell(column) for row in rows for column in few).most_common(2))
    marks = sorted(sorted(counts, reverse=True), key=lambda mark: 0 if mark.lower() in TRUTHS else counts[mark])
    flags = [column for column in few if len(marks) == 2 and all(row.cell(column) in marks for row in rows)]
    is_exact = len(flags) > 2 and all([row.cell(column) for column in flags].count(marks[0]) == 1 for row in rows)
    are_marks = any(row.cell(at) != first.cell(at) for row in rows for at in flags) or set(marks) & TRUTHS.keys()
    if len(flags) > 1 and are_marks and not columns.label and (not labelled or (is_exact and flags == others)):
        if rest := [shown[column] for column in others if column not in flags]:
            raise InputError(
                f"{table} has {rest} beside columns that may be one-hot. If the classes are in one of {rest}, name it "
                "with dataset.label_column. Otherwise remove those."
            )
        return file, flags, marks
    labels = labelled or (others if len(others) == 1 else [])
    return file, [the_one("label_column", columns.label, labels, UnlabelledError)], []


def _plain(heading: str) -> str:
    return "".join(filter(str.isalnum, heading.lower()))
