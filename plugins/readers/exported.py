from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from framework import InputError, StoredNetwork, digest, file_digest, register
from framework.internal import read_json

from ._runtimes import SAVED_FACTS, open_export


@register("reader", "onnx")
@register("reader", "tflite")
def exported(path: Path) -> StoredNetwork:
    """A file of tools.export, run by its own runtime. It predicts, is evaluated and makes banks, but does not train."""
    runtime = open_export(path)
    return _as_network(runtime, runtime.facts, file_digest(path), path)


@register("reader", "pb")
def saved_model(path: Path) -> StoredNetwork:
    """A SavedModel folder of tools.export. Like its other files, it does not train."""
    folder = path if path.is_dir() else path.parent
    if not (folder / SAVED_FACTS).is_file():
        raise InputError(
            f"{path} is a SavedModel without a record of its network. Give the model's .keras file, or make a bank of "
            "its logits: give framework.make_bank its function, such as tf.saved_model.load(PATH).serve."
        )
    try:
        loaded = tf.saved_model.load(str(folder))
    except Exception as error:  # Its protocol buffers and its variables each have errors of their own.
        raise InputError(f"{path} is damaged ({str(error)[:200]}). Export it again.") from None
    files = digest([file_digest(file) for file in sorted(folder.rglob("*")) if file.is_file()])
    facts = read_json(folder / SAVED_FACTS) | {"outputs": loaded.serve.concrete_functions[0].output_shapes[-1]}
    return _as_network(lambda pixels: loaded.serve(pixels).numpy(), facts, files, path)


def _as_network(run: Callable[[np.ndarray], np.ndarray], facts: dict[str, Any], key: str, path: Path) -> StoredNetwork:
    pixels = keras.Input((*facts["image_size"], facts["channels"]), name="pixels")
    model = keras.Model(pixels, InRuntime(run, facts["outputs"], key)(pixels), name="exported")
    return StoredNetwork.from_facts(model, facts, path)


class InRuntime(keras.Layer):
    def __init__(self, runtime: Callable[[np.ndarray], np.ndarray], outputs: int, digest: str) -> None:
        super().__init__(name="runtime", dtype="float32")
        self._runtime, self._digest, self._outputs = runtime, digest, outputs

    def call(self, pixels: tf.Tensor) -> tf.Tensor:
        return tf.ensure_shape(tf.numpy_function(self._runtime, [pixels], tf.float32), [pixels.shape[0], self._outputs])

    def compute_output_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return shape[0], self._outputs

    def get_config(self) -> dict[str, Any]:
        return {"digest": self._digest}
