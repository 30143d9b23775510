from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from framework import HEADLESS, file_digest, register

from ._runtimes import Runtime, open_export, reading_of


@register("reader", "onnx")
@register("reader", "tflite")
def exported(path: Path) -> keras.Model:
    """A file of tools.export, run by its own runtime. It predicts, is evaluated and makes banks, but does not train."""
    runtime = open_export(path)
    facts, layer = runtime.facts, InRuntime(runtime, file_digest(path))
    pixels = keras.Input((*facts["image_size"], facts["channels"]), name="pixels")
    model = keras.Model(pixels, layer(pixels), name="exported" + HEADLESS * facts["headless"])
    model.class_names, model.reading = facts["class_names"], reading_of(facts)
    return model


class InRuntime(keras.Layer):
    def __init__(self, runtime: Runtime, digest: str) -> None:
        super().__init__(name="runtime", dtype="float32")
        self._runtime, self._digest, self._outputs = runtime, digest, runtime.facts["outputs"]

    def call(self, pixels: tf.Tensor) -> tf.Tensor:
        return tf.ensure_shape(tf.numpy_function(self._runtime, [pixels], tf.float32), [pixels.shape[0], self._outputs])

    def compute_output_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return shape[0], self._outputs

    def get_config(self) -> dict[str, Any]:
        return {"digest": self._digest}
