"""TensorFlow's SavedModel."""

import re
from collections.abc import Sequence
from pathlib import Path

import keras
import tensorflow as tf

from framework import atomic_folder, write_json

from ..outputs import one_line_on_failure
from .networks import input_shape

NAMES_FILE = "assets.extra/classes.json"
SAVED_FILE = re.compile(
    r"(saved_model|fingerprint)\.pb|assets\.extra/reading\.json|variables/variables\.(index|data-\d+-of-\d+)"
)


def is_only_a_saved_model(folder: Path) -> bool:
    files = {path.relative_to(folder).as_posix() for path in folder.rglob("*") if not path.is_dir()}
    return (
        folder.is_dir() and (not files or NAMES_FILE in files) and all(map(SAVED_FILE.fullmatch, files - {NAMES_FILE}))
    )


def write_saved_model(model: keras.Model, class_names: Sequence[str], output: Path) -> None:
    archive = keras.export.ExportArchive()
    archive.track(model)
    pixels = tf.TensorSpec([None, *input_shape(model)], name="pixels")
    archive.add_endpoint("serve", lambda images: model(images, training=False), input_signature=[pixels])
    archive.add_endpoint("class_names", tf.function(lambda: tf.constant(class_names, tf.string)), input_signature=[])
    with atomic_folder(output) as partial, one_line_on_failure(output):
        archive.write_out(str(partial), verbose=False)
        write_json(partial / NAMES_FILE, class_names)
        write_json(partial / "assets.extra/reading.json", dict(model.reading))
