"""Reading and writing `.keras` files, with a network's record in their metadata."""

import contextlib
import json
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import h5py
import keras
import tensorflow as tf

from ..base.errors import InputError
from .custom_objects import build_stored, with_users_objects
from .provenance import read_copies

MAX_CONFIG_BYTES = 1 << 27
METADATA, RECORD = "metadata.json", "stillhouse"


def write_keras_file(model: keras.Model, facts: Mapping[str, Any], path: Path) -> None:
    """The `facts` go into its metadata. With a further member, Keras would unpack the whole file to load it."""
    with naming_a_full_disk():
        model.save(path)
    with zipfile.ZipFile(path, "a") as archive:
        metadata = json.loads(archive.read(METADATA))
        archive.filelist.remove(archive.NameToInfo.pop(METADATA))
        archive.writestr(METADATA, json.dumps(metadata | {RECORD: facts}))


@contextlib.contextmanager
def naming_a_full_disk() -> Iterator[None]:
    """HDF5 and TensorFlow have errors of their own for that. As an OSError, `writing` names the file."""
    try:
        yield
    except (RuntimeError, tf.errors.OpError) as error:
        raise OSError(str(error).strip().splitlines()[0]) from None


def facts_in(path: Path) -> dict[str, Any]:
    """Those of a file that has loaded. Anyone else's has none."""
    if path.suffix != ".keras":
        return {}
    try:
        with zipfile.ZipFile(path) as archive:
            has_metadata = METADATA in archive.namelist()
            return json.load(archive.open(METADATA)).get(RECORD, {}) if has_metadata else {}
    except (ValueError, AttributeError, zipfile.BadZipFile) as error:
        raise InputError(f"the metadata of {path} is damaged ({error}). Restore it from a copy.") from None


def read_keras_file(path: Path) -> keras.Model:
    try:
        config, copies = {}, [*read_copies(path.parent), *read_copies(path.parent.parent)]  # Of a run or its snapshots.
        if path.suffix == ".keras":  # The older format has another schema, which only Keras reads.
            with zipfile.ZipFile(path) as archive, archive.open("config.json") as file:
                config = json.loads(file.read(MAX_CONFIG_BYTES))
        if not with_users_objects(config, copies)[1]:
            return keras.saving.load_model(path, compile=False, safe_mode=True)
        model = build_stored(config, copies)
        model.load_weights(path)
        return model
    except Exception as error:  # Keras passes on whatever zip, HDF5 or a layer raises.
        if path.suffix != ".keras" and (version := _keras_version(path)).startswith(("1.", "2.")):
            raise InputError(
                f"{path} is from Keras {version[0]} ({version}), and Keras 3 cannot build its layers. To convert it, "
                "build the same model in Keras 3, call its load_weights on this file, and save it as NAME.keras. Or "
                "load it with the package tf-keras, and give it to framework.make_bank as a function."
            ) from None
        older = "" if path.suffix == ".keras" else " Your own layers and lambdas are found only for a .keras file."
        raise InputError(f"{path} cannot be loaded: {why_not_loaded(error)}{older}") from None


def why_not_loaded(error: Exception) -> str:
    if "Python lambda" in str(error):
        return (
            "it has a Lambda layer, whose stored code is never run. List the file of that lambda, unedited, in plugins."
            " Or use a stock layer such as Rescaling, or load the model yourself and give it to framework.make_bank."
        )
    if "No model config found" in str(error):
        return "it holds weights without a network. Load them into their model, and write model.save('NAME.keras')."
    cause = str(error).strip().partition("\n")[0][:300].rstrip(".")
    return f"{cause}. If it is truncated, give a whole file. List the files of any custom layers in plugins."


def _keras_version(path: Path) -> str:
    with contextlib.suppress(OSError, KeyError), h5py.File(path) as file:
        return tf.compat.as_text(file.attrs["keras_version"]) if "model_config" in file.attrs else ""
    return ""
