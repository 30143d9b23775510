"""Holding a converted model against what PyTorch has computed."""

import collections
import contextlib
from collections.abc import Mapping

import keras
import numpy as np
import tensorflow as tf

from framework import InputError, log

from .._layouts import Place

# The largest difference that passes, as a share of the largest output.
TOLERANCE = 1e-4
# Of a weight's own gradient, and of the largest. Batch norm over three images magnifies rounding.
OF_OWN_GRADIENT, OF_LARGEST_GRADIENT = 0.05, 1e-3
ANY_OTHER_MODEL = "It can still teach through a bank: give framework.make_bank a function (docs/teachers.md)."
_FAILURES = (ValueError, TypeError, tf.errors.OpError)


def takes_any_size(model: keras.Model, arrays: Mapping[str, np.ndarray]) -> bool:
    sizes = [key.removeprefix("pixels") for key in arrays if key.startswith("pixels/")]
    unchecked = keras.Model(model.input, model.output)
    unchecked.input_spec = None
    try:
        shares = [_difference(unchecked, [2], arrays, size) for size in sizes]
    except _FAILURES:
        return False
    return bool(shares) and all(difference <= TOLERANCE * largest for difference, largest in shares)


def compare_outputs(model: keras.Model, arrays: Mapping[str, np.ndarray], source: object) -> None:
    """In batches of two sizes, since an axis that was taken for the batch's would show in only one."""
    try:
        difference, largest = _difference(model, [2, 3], arrays)
    except _FAILURES as error:
        cause = " ".join(str(error).split())[:300]
        raise InputError(f"{source} does not run once it is converted ({cause}). {ANY_OTHER_MODEL}") from None
    if not difference <= TOLERANCE * largest:
        raise InputError(
            f"once {source} is converted, its outputs differ from PyTorch's by {difference:.2g}, where the largest is "
            f"{largest:.2g}, so the conversion is refused. {ANY_OTHER_MODEL}"
        )
    log.info("The converted outputs match PyTorch to %.1e, at values of up to %.3g.", difference, largest)


def _difference(
    model: keras.Model, counts: list[int], arrays: Mapping[str, np.ndarray], size: str = ""
) -> tuple[float, float]:
    """The largest from PyTorch's outputs over batches of these sizes, and the largest of those outputs.

    None should be 1: with AVX2 only, oneDNN takes some hundred times as long for one image as for two.
    """
    pixels, outputs = arrays[f"pixels{size}"].astype(np.float32), arrays[f"outputs{size}"]
    batches = [np.arange(count) % len(pixels) for count in counts]
    with tf.device("CPU"):  # A GPU may round its products to 10 bits.
        found = np.concatenate([model(pixels[rows], training=False) for rows in batches])
    found = tf.nn.softmax(found).numpy() if "probabilities" in arrays else found
    expected = outputs[np.concatenate(batches)]
    return np.abs(found - expected).max(), np.abs(expected).max()


def wrong_gradient(
    model: keras.Model, places: Mapping[str, Place], pixels: np.ndarray, expected: Mapping[str, float], is_softmax: bool
) -> str:
    """Says which weight has a gradient of another norm than PyTorch's, with batch statistics and without dropout."""
    weights = [tf.convert_to_tensor(each.value) for each in model.trainable_variables]
    others = [each.value for each in model.non_trainable_variables]
    with contextlib.ExitStack() as undo, tf.device("CPU"):
        for layer in (each for each in model.layers if isinstance(each, keras.layers.Dropout)):
            undo.callback(setattr, layer, "rate", layer.rate)
            layer.rate = 0
        with tf.GradientTape() as tape:
            tape.watch(weights)
            outputs, _ = model.stateless_call(weights, others, pixels.astype(np.float32), training=True)
            outputs = tf.nn.softmax(outputs) if is_softmax else outputs
            total = tf.reduce_sum(outputs * np.cos(np.arange(np.size(outputs))).reshape(outputs.shape))
        gradients = tape.gradient(total, weights, unconnected_gradients="zero")
    squares = collections.defaultdict[str, float](float)
    for variable, gradient in zip(model.trainable_variables, gradients, strict=True):
        if place := places.get("/".join(variable.path.split("/")[-2:])):
            squares[place.key] += float(np.sum(np.square(tf.convert_to_tensor(gradient), dtype=np.float64)))
    slack = OF_LARGEST_GRADIENT * max(expected.values(), default=0)
    for key, norm in expected.items():
        if not abs(squares[key] ** 0.5 - norm) <= OF_OWN_GRADIENT * norm + slack:
            return f"the gradient of {key} has the norm {squares[key] ** 0.5:.3g}, where PyTorch's has {norm:.3g}"
    return ""
