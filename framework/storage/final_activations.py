"""Keras models as people save them, made to give logits."""

from collections.abc import Mapping
from typing import Any

import keras
import tensorflow as tf

from ..base.console import log
from ..base.errors import InputError
from .rebuilding import without_layer


def giving_logits(model: keras.Model, title: object) -> keras.Model:
    """`model` with one plain output, from before its final softmax or sigmoid."""
    model = _with_one_output(model, title)
    last = _last_layer(model)
    activation = getattr(last, "activation", None)
    # In a subclass the layer that was made last need not run last, and there a sigmoid is likely to be a gate.
    is_sigmoid = activation is keras.activations.sigmoid and hasattr(model, "inputs")
    if activation is keras.activations.softmax or is_sigmoid:
        log.info("%s ends in a %s, which is left out to get its logits.", title, "sigmoid" if is_sigmoid else "softmax")
        last.activation = keras.activations.linear
    elif isinstance(last, keras.layers.Softmax) and hasattr(model, "inputs"):
        log.info("%s ends in a softmax, which is left out to get its logits.", title)
        is_nested = last not in model.layers
        model = without_layer(model, last) if is_nested else keras.Model(model.inputs[0], last.input, name=model.name)
    return model


def _with_one_output(model: keras.Model, title: object) -> keras.Model:
    outputs = model.output if isinstance(model, keras.Function) else None
    if not isinstance(outputs, Mapping):
        return model
    if len(outputs) > 1 and "logits" not in outputs:
        raise InputError(
            f"{title} has the outputs {', '.join(outputs)}, and none is called logits. Save the one that scores the "
            "classes: keras.Model(model.input, model.output[KEY]).save(FILE)."
        )
    return keras.Model(model.inputs[0], outputs.get("logits", tf.nest.flatten(outputs)[0]), name=model.name)


def _last_layer(model: keras.Model) -> Any:
    steps = model.operations if isinstance(model, keras.Function) else model.layers
    last = steps[-1] if steps else None
    return _last_layer(last) if isinstance(last, keras.Model) and hasattr(last, "inputs") else last
