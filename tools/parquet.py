"""Reading the images and labels of a Hugging Face dataset from its Parquet files."""

import collections
import contextlib
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from framework import InputError

# Such as train-00000-of-00002-5f3a.parquet. A file that is only a number takes its split from its folder.
FILE_NAME = re.compile(r"(?P<split>.*?)[-_]?(?:\d+(?:-of-(?P<total>\d+).*)?)?")
ROWS_PER_READ = 64


def find_parquet_splits(root: Path) -> dict[str, list[Path]]:
    """Each split's files. There are none in a folder of image files, which may keep other things in Parquet."""
    if any(root.glob("[Tt][Rr][Aa][Ii][Nn]*/*/")):
        return {}
    files = next((files for levels in ("", "*/", "*/*/") if (files := list(root.glob(f"{levels}*.parquet")))), [])
    splits = collections.defaultdict(list)
    for file in sorted(files, key=lambda file: (len(file.name), file)):
        splits[(_parts(file)["split"] or file.parent.name).lower()].append(file)
    if splits and not any(re.search(r"(^|[-_.])train(ing)?$", name) for name in splits):
        raise InputError(f"{root} has Parquet files of {sorted(splits)} only. Name the training ones train-NUMBER.")
    for files in splits.values():
        if len(folders := sorted({str(file.parent) for file in files})) > 1:
            raise InputError(f"{root} holds several datasets, in {' and '.join(folders)}. Point --data_dir at one.")
        if wrong := {int(_parts(file)["total"] or len(files)) for file in files} - {len(files)}:
            raise InputError(
                f"the series of {files[0]} has {len(files)} file(s), not {min(wrong)}. Download the whole of it, and "
                "remove any other."
            )
    return dict(splits)


class ParquetDataset:
    """A column that is not named is found from the first training file."""

    def __init__(self, splits: dict[str, list[Path]], image_column: str, label_column: str) -> None:
        from framework import natural_order

        self.splits = splits
        training = next(files for name, files in splits.items() if "train" in name)
        with _opened(training[0]) as file:
            schema = file.schema_arrow
        self._listed = _class_labels(schema)
        types = {field.name: str(field.type) for field in schema}
        images = [name for name, kind in types.items() if "binary" in kind and "list" not in kind]
        labels = [name for name, kind in types.items() if re.fullmatch(r"u?int\d+|(large_)?string", kind)]
        usual = [name for name in labels if name in ("label", "labels")] or [n for n in labels if n in self._listed]
        self._image = _the_one("image_column", image_column, images, images, training[0], types)
        self._label = _the_one("label_column", label_column, labels, usual, training[0], types)
        self.class_names: list[str] = self._listed.get(self._label, [])
        self._numbers: dict[str, int] = {}
        if "string" in types[self._label]:
            self.class_names = sorted(set(self.labels(training)) - {None}, key=natural_order)
            self._numbers = {name: number for number, name in enumerate(self.class_names)}

    def labels(self, files: list[Path]) -> list[Any]:
        """As stored, with None for each row of a file that lacks the column."""
        labels = []
        for path in files:
            with _opened(path) as file:
                labels += [row.get(self._label) for row in file.read([self._label]).to_pylist()]
        return labels

    def examples(self, files: list[Path]) -> Iterator[tuple[str, bytes, int]]:
        """Where each example is, its image file, and its class number."""
        for path in files:
            for number, row in enumerate(self._rows(path)):
                place, image, stored = f"{path}, row {number},", row[self._image], row[self._label]
                if isinstance(image, dict) and (image := image.get("bytes")) is None:
                    raise InputError(f"{place} holds only the path of its image. Use the folder of images itself.")
                label = self._numbers.get(stored) if self._numbers else stored
                if not isinstance(label, int) or label < 0 or (self.class_names and label >= len(self.class_names)):
                    raise InputError(f"{place} has the label {stored!r}, which is no training class. Correct it.")
                yield place, image or b"", label

    def _rows(self, path: Path) -> Iterator[dict[str, Any]]:
        columns = [self._image, self._label]
        with _opened(path) as file:
            if missing := [column for column in columns if column not in file.schema_arrow.names]:
                raise InputError(f"{path} has no column '{missing[0]}'. Give all files the same columns.")
            if _class_labels(file.schema_arrow).get(self._label) not in (None, self._listed.get(self._label)):
                raise InputError(f"{path} lists other classes than the training split. Number them alike.")
            for batch in file.iter_batches(ROWS_PER_READ, columns=columns):
                yield from batch.to_pylist()


def _parts(file: Path) -> re.Match[str]:
    match = FILE_NAME.fullmatch(file.stem)
    assert match
    return match


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        import pyarrow.parquet
    except ImportError:
        raise InputError(
            "reading Parquet needs pyarrow. In the project's folder, run pip install '.[parquet]'."
        ) from None
    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            yield file
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(
            f"{path} is truncated, a Git LFS pointer or not Parquet ({error}). Download it again."
        ) from None


def _class_labels(schema: Any) -> dict[str, list[str]]:
    """The class names of each column for which Hugging Face's metadata has them."""
    try:
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        return {column: list(feature["names"]) for column, feature in features.items() if "names" in feature}
    except (ValueError, LookupError, TypeError):
        return {}


def _the_one(flag: str, stated: str, possible: list[str], usual: list[str], file: Path, types: dict[str, str]) -> str:
    chosen = [name for name in possible if name == stated] if stated else usual
    if len(chosen) != 1:
        raise InputError(f"{file} has the columns {types}. Set --{flag} to one of {possible}.")
    return chosen[0]
