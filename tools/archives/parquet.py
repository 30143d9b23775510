"""Reading the images and labels of a Hugging Face dataset from its Parquet files."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from framework import InputError, internal

from .labels import Archive, Record

ROWS_PER_READ = 64


class Parquet(Archive):
    """A column that is not named is found from the first training file."""

    def __init__(self, training: Path, image: str, label: str) -> None:
        with _opened(training) as file:
            schema, head = file.schema_arrow, next(file.iter_batches(ROWS_PER_READ), None)
        self._listed, types = _class_labels(schema), {field.name: str(field.type) for field in schema}
        images = [name for name, kind in types.items() if "binary" in kind and "list" not in kind]
        others = [name for name in types if name not in images]
        usual = [name for name in others if name.lower() in ("label", "labels")]
        usual = usual or [name for name in others if name in self._listed or name.lower() in ("class", "cls", "target")]
        self._image = _the_one("image_column", image, images, images, training, types)
        flags = [name for name in others if head and all(each in (0, 1) for each in head[name].to_pylist())]
        self._one_hot = flags if len(flags) > 1 and not label and not usual else []
        if rest := [name for name in others if self._one_hot and name not in flags]:
            raise InputError(
                f"{training} has {rest} beside columns that may be one-hot. If the classes are in one of {rest}, name "
                "it with --label_column. Otherwise remove the other columns."
            )
        self._label = "" if self._one_hot else _the_one("label_column", label, others, usual, training, types)
        self.class_names = self._listed.get(self._label, [])

    def read(self, file: Path, images: bool) -> Iterator[Record]:
        with _opened(file) as opened:
            schema = opened.schema_arrow
            if self._image not in schema.names:
                raise InputError(f"{file} has no column '{self._image}'. Give all files the same columns.")
            if _class_labels(schema).get(self._label) not in (None, self._listed.get(self._label)):
                raise InputError(f"{file} lists other classes than the training split. Number them alike.")
            wanted = self._one_hot or [self._label]
            has_labels = set(wanted) <= set(schema.names)
            columns = [*(wanted if has_labels else ()), *([self._image] if images else ())]
            batches = opened.iter_batches(ROWS_PER_READ, columns=columns)
            for number, row in enumerate(row for batch in batches for row in batch.to_pylist()):
                place, image = f"{file}, row {number},", row.get(self._image)
                if isinstance(image, dict) and (image := image.get("bytes")) is None:
                    raise InputError(f"{place} holds only the path of its image. Use the folder of images itself.")
                yield place, image or b"", self._label_in(row, place) if has_labels else internal.ABSENT

    def _label_in(self, row: dict[str, Any], place: str) -> Any:
        if not self._one_hot:
            return row[self._label]
        if all(row[name] is None for name in self._one_hot):
            return None
        return internal.one_hot_label([name for name in self._one_hot if row[name]], place)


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
        inner = {
            column: each[0] if isinstance(each, list) else each.get("feature", each)
            for column, each in features.items()
        }
        return {column: list(feature["names"]) for column, feature in inner.items() if "names" in feature}
    except (ValueError, LookupError, TypeError):
        return {}


def _the_one(flag: str, stated: str, possible: list[str], usual: list[str], file: Path, types: dict[str, str]) -> str:
    chosen = [name for name in possible if name == stated] if stated else usual
    if len(chosen) != 1:
        raise InputError(f"{file} has the columns {types}. Set --{flag} to one of {possible}.")
    return chosen[0]
