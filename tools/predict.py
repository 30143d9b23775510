"""Writes each image's most likely classes and their probabilities as CSV.

python -m tools.predict RUN_OR_MODEL IMAGES... [--top=5] [--output=predictions.csv]

The model is a run folder, a weight file or an hf:// name. IMAGES are files, or folders, which are searched at every
depth. The images are cropped and resized exactly as in evaluation. If they lie in folders that are named after the
classes, a last column `label` has those names.
"""

import contextlib
import csv
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TextIO

from absl import flags

import framework
from framework import InputError, internal
from framework.internal import atomic, class_name, local_path, run_command

from .outputs import begins_with, claim, load_plugins_of

FLAGS = flags.FlagValues()
flags.DEFINE_string("output", None, "The CSV file to write. Default: the standard output.", flag_values=FLAGS)
flags.DEFINE_integer("top", 5, "How many classes to give for each image.", lower_bound=1, flag_values=FLAGS)
flags.DEFINE_list("image_size", [], "A resolution, or HEIGHT,WIDTH. Default: the model's own.", flag_values=FLAGS)
flags.DEFINE_integer("batch_size", 64, "Images at once.", lower_bound=1, flag_values=FLAGS)
flags.DEFINE_integer(
    "bit_depth", None, "The bits in use in 16-bit images. Default: the run's.", 8, 16, flag_values=FLAGS
)
flags.DEFINE_bool("overwrite", False, "Replace earlier predictions.", flag_values=FLAGS)

# What a spreadsheet would run as a formula, or turn into a number, a date or a truth value.
NOT_PLAIN_TEXT = re.compile(r"\s*[=+\-@'].*|[\t\r].*|[\d\s.,:/%$()-]*\d[\d\s.,:/%()eE+-]*|true|false", re.I | re.S)


def main(arguments: list[str], overrides: dict[str, str]) -> None:
    if len(arguments) < 2:
        raise InputError("give a run folder or a model, and then at least one image file or folder.")
    source, files = arguments[0], [file for argument in arguments[1:] for file in _images_at(local_path(argument))]
    output = local_path(FLAGS.output) if FLAGS.output else None
    if output:
        claim(output, FLAGS.overwrite, begins_with(b"file,class_1,probability_1"))
    load_plugins_of(overrides)
    if len(FLAGS.image_size) > 2 or not all(side.isdecimal() and 0 < int(side) <= 4096 for side in FLAGS.image_size):
        raise InputError("--image_size takes a resolution or HEIGHT,WIDTH, each from 1 to 4096.")
    predictor = framework.Predictor(source, list(map(int, FLAGS.image_size)), FLAGS.batch_size, FLAGS.bit_depth)
    top = min(FLAGS.top, len(predictor.class_names))
    # Classes without names go by their numbers, which may stay numbers.
    names = [name if name == str(number) else _as_text(name) for number, name in enumerate(predictor.class_names)]
    labels = _labels_by_folder(files, predictor.class_names)
    with _opened(output) as stream:
        writer = csv.writer(stream)
        ranks = (f"{word}_{rank + 1}" for rank in range(top) for word in ("class", "probability"))
        writer.writerow(["file", *ranks, *(["label"] if labels else [])])
        for file, probabilities in predictor.probabilities(files):
            best = (-probabilities).argsort(kind="stable")[:top]
            cells = (cell for number in best for cell in (names[number], f"{probabilities[number]:.6g}"))
            label = labels.get(file, "")
            label = names[predictor.class_names.index(label)] if label in predictor.class_names else _as_text(label)
            writer.writerow([_as_text(str(file)), *cells, *([label] if labels else [])])


def _labels_by_folder(files: list[Path], class_names: Sequence[str]) -> dict[Path, str]:
    """A file's outermost folder that is named after a class, or that lies beside such a folder, as a new class does."""
    folders = {folder for parent in {file.parent for file in files} for folder in (parent, *parent.parents)}
    known = set(class_names)
    # A folder that holds all of the images, such as runs/0/photos, is a class only if they lie in it directly.
    shared = set.intersection(*(set(parent.parents) for parent in {file.parent for file in files}))
    splits = {folder.parent for folder in folders - shared if class_name(folder.name) in known}
    found = {file: next((each for each in reversed(file.parents) if each.parent in splits), None) for file in files}
    labels = {file: class_name(folder.name) for file, folder in found.items() if folder}
    return {file: name for file, name in labels.items() if name in known or not internal.NO_LABEL.fullmatch(name)}


def _images_at(path: Path) -> list[Path]:
    if path.is_file():
        return [path]
    if not path.is_dir():
        raise InputError(f"there is no image or folder at {path}. Correct the path.")
    if not (found := internal.list_images(path).images()):
        raise InputError(f"{path} holds no image. Correct the path.")
    return [Path(file) for file in found]


def _as_text(text: str) -> str:
    text = text.encode(errors="backslashreplace").decode()  # A file's name need not be UTF-8.
    return f"'{text}" if NOT_PLAIN_TEXT.fullmatch(text) else text


@contextlib.contextmanager
def _opened(output: Path | None) -> Iterator[TextIO]:
    if output is None:
        yield sys.stdout
        return
    with atomic(output) as partial, partial.open("w", encoding="utf-8", newline="") as file:
        yield file


if __name__ == "__main__":
    run_command(main, FLAGS)
