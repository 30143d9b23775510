"""TensorFlow's SavedModel."""

import re
from pathlib import Path

import keras
import tensorflow as tf

from framework import StoredNetwork
from framework.internal import atomic_folder, naming_a_full_disk, write_json

from ..runtimes import SAVED_FACTS
from .networks import facts_of, input_shape

SAVED_FILE = re.compile(r"(saved_model|fingerprint)\.pb|variables/variables\.(index|data-\d+-of-\d+)")
OUR_FILE = re.compile(r"assets\.extra/(stillhouse|classes|reading)\.json")


def is_only_a_saved_model(folder: Path) -> bool:
    files = {path.relative_to(folder).as_posix() for path in folder.rglob("*") if not path.is_dir()}
    ours = set(filter(OUR_FILE.fullmatch, files))
    return folder.is_dir() and (not files or bool(ours)) and all(map(SAVED_FILE.fullmatch, files - ours))


def write_saved_model(stored: StoredNetwork, output: Path) -> None:
    model, facts, archive = stored.model, facts_of(stored), keras.export.ExportArchive()
    archive.track(model)
    pixels = tf.TensorSpec([None, *input_shape(model)], name="pixels")
    archive.add_endpoint("serve", lambda images: model(images, training=False), input_signature=[pixels])
    names = tf.function(lambda: tf.constant(stored.class_names, tf.string))
    archive.add_endpoint("class_names", names, input_signature=[])
    with atomic_folder(output) as partial, naming_a_full_disk():
        archive.write_out(str(partial), verbose=False)
        write_json(partial / SAVED_FACTS, facts)
