"""From a Keras model to a file that has been checked in its runtime."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

import framework
from framework import InputError, StoredNetwork, log
from framework.internal import count_outputs

from .examples import pictures
from .formats import Format, with_both_logits
from .lite_rt import LiteRtFormat
from .onnx import OnnxFormat

FORMATS: dict[str, type[Format]] = {".onnx": OnnxFormat, ".tflite": LiteRtFormat}
# The largest difference that passes, as a share of the largest logit.
TOLERANCE = 2e-4


def input_shape(model: keras.Model) -> tuple[int | None, ...]:
    declared = model.inputs[0].shape if hasattr(model, "inputs") else model.get_build_config()["input_shape"]
    return tuple(declared[1:])


def facts_of(stored: StoredNetwork) -> dict[str, Any]:
    """The network's record, with what else a user of the file must know and what the report shows of it."""
    model, (*declared, channels) = stored.model, input_shape(stored.model)
    size: Any = declared if all(declared) else stored.image_size
    if not size or len(size) != 2 or not channels:
        raise InputError(f"{stored.source} does not say what size of image it takes. Give a run that trained it.")
    shape = (size[0], size[1], channels)
    outputs = max(count_outputs(model, shape, str(stored.source)), 2) if stored.has_head else model.outputs[0].shape[-1]
    if len(names := stored.class_names) not in (0, outputs):
        raise InputError(f"{stored.source} has {outputs} outputs and {len(names)} class names. Correct the names.")
    try:
        macs = framework.Network(model).count_macs(shape)
    except InputError:
        macs = None
    # Only a file that keeps the layers can go back to PyTorch.
    return stored.with_changes(original=None).facts() | {
        "image_size": list(size),
        "channels": channels,
        "outputs": outputs,
        "parameters": framework.Network(model).all_parameters,
        "macs": macs,
        "precision": "float32",
    }


def in_float(model: keras.Model, facts: dict[str, Any], ending: str) -> Format:
    """It is compared in batches of two sizes, since the file must take any."""
    shape = (*facts["image_size"], facts["channels"])
    network, images = FORMATS[ending](model, shape), pictures(shape, 4)
    with network.converting():
        run = network.run(network.data)
        found = np.concatenate([run(each) for each in np.split(images, [1])])
    expected = keras_logits(model, images)
    difference, largest = np.abs(found - expected).max(), np.abs(expected).max()
    if not difference <= TOLERANCE * largest:
        raise InputError(
            f"in {run.name} the logits differ from Keras' by {difference:.2g}, where the largest is {largest:.2g}, so "
            "the export is refused. Export to another format."
        )
    log.info("In %s, the float logits match Keras to %.1e, at values of up to %.3g.", run.name, difference, largest)
    return network


def keras_logits(model: keras.Model, images: np.ndarray) -> np.ndarray:
    """In float32, as evaluation computes them. A GPU may round its products to 10 bits."""
    network = framework.Network(model)
    with tf.device("CPU"):
        logits = network(list(map(tf.constant, network.arrays().values())), tf.constant(images)).logits
        return with_both_logits(logits).numpy()
