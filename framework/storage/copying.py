"""Copying a Keras model that is in memory, and copying one model's weights into another."""

import keras
import numpy as np
import tensorflow as tf

from ..base.errors import InputError
from ..base.private_apis import all_layers, fresh_names
from ..nets.network import after_assigning, built_for
from ..nets.precision import mark_as_loaded
from .adapting import with_pooled_features
from .final_activations import giving_logits
from .stored_network import StoredNetwork


def as_loaded(model: keras.Model) -> keras.Model:
    """A copy of a model that is in memory, as `load_network` would give it. The caller's own is never changed."""
    stored = StoredNetwork.of(model) or StoredNetwork(model, source=f"{model.name}, which is in memory")
    try:
        copy = _copy_of(model)
        is_faithful = _compute_alike(model, copy)
    except Exception as error:  # Any layer may object, in its own way.
        cause = str(error).strip().partition("\n")[0]
        raise InputError(
            f"the model {model.name} cannot be copied ({cause}). Build it, and give it a get_config()."
        ) from None
    if not is_faithful:
        raise InputError(
            f"a copy of the model {model.name} gives other outputs than the model. Make each of its own layers' "
            "get_config() return all the attributes that the layer uses."
        )
    copy = giving_logits(copy, f"the model {model.name}")
    mark_as_loaded([copy, *all_layers(copy)])
    return with_pooled_features(stored.with_changes(model=copy)).bare_model()


def _copy_of(model: keras.Model) -> keras.Model:
    own = {type(each).__name__: type(each) for each in (model, *all_layers(model))}
    with keras.saving.custom_object_scope(own), fresh_names():
        if hasattr(model, "inputs"):
            copy = keras.models.clone_model(model, clone_function=_rebuilt_layer, recursive=True)
        else:
            copy = _rebuilt_layer(model)
        if not copy.built:
            copy.build_from_config(model.get_build_config())
    copy.set_weights(model.get_weights())
    after_assigning(copy)
    # A config does not say which of a layer's parts are frozen. A layer comes before those within it.
    for parts in (lambda each: [layer for layer in all_layers(each) if layer.weights], lambda each: each.weights):
        for original, copied in zip(parts(model), parts(copy), strict=True):
            copied.trainable = original.trainable
    return copy


def _compute_alike(model: keras.Model, copy: keras.Model) -> bool:
    images = (
        np.random.default_rng(0).uniform(0, 255, (1, *(side or 64 for side in built_for(model)))).astype(np.float32)
    )
    own, copied = (tf.nest.flatten(each(images, training=False))[0] for each in (model, copy))
    return np.allclose(np.asarray(own, np.float32), np.asarray(copied, np.float32), 1e-3, 1e-4, equal_nan=True)


def _rebuilt_layer(layer: keras.Layer) -> keras.Layer:
    """A Lambda has no weights, and its config has its function only as bytecode."""
    return layer if isinstance(layer, keras.layers.Lambda) else type(layer).from_config(layer.get_config())


def copy_network(source: keras.Model, target: keras.Model, title: str) -> None:
    """Copies the weights, and the normalisation of pixels that they were trained with."""
    remedy = "Set the model's options, such as its depth, to those of the stored network, or model.name=pretrained."
    if len(source.weights) != len(target.weights):
        raise InputError(
            f"{title} is a {source.name} of {len(source.weights)} arrays, but the model is a {target.name} of "
            f"{len(target.weights)}. {remedy}"
        )
    pads = [
        any(isinstance(each, keras.layers.ZeroPadding2D) for each in all_layers(model)) for model in (source, target)
    ]
    if pads[0] != pads[1]:
        raise InputError(
            f"{title} pads its strided layers otherwise than the model, so its weights would compute something else. "
            "Leave model.style at auto, or set model.name=pretrained."
        )
    for stored, variable in zip(source.weights, target.weights, strict=True):
        if stored.shape != variable.shape:
            raise InputError(f"{title} has {stored.path} of shape {stored.shape}, not {variable.shape}. {remedy}")
        variable.assign(stored)
    after_assigning(target)
    theirs, ours = (
        [layer for layer in all_layers(model) if isinstance(layer, keras.layers.Rescaling)]
        for model in (source, target)
    )
    if len(theirs) != len(ours):
        raise InputError(f"{title} normalises pixels differently from the model. Use the file as the model itself.")
    for stored, layer in zip(theirs, ours, strict=True):
        layer.scale, layer.offset = stored.scale, stored.offset
