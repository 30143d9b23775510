"""Making a stored network take RGB pixels from 0 to 255, and give logits or a vector of features."""

from typing import Annotated, Literal

import keras
import numpy as np

from ..base.errors import InputError
from ..config.options import Probability, Range
from ..nets.network import built_for
from .stored_network import StoredNetwork


def adapted(
    stored: StoredNetwork,
    *,
    mean: tuple[Probability, ...] = (),
    deviation: tuple[Annotated[float, Range(above=0, at_most=1)], ...] = (),
    channel_order: Literal["rgb", "bgr"] = "rgb",
    headless: bool | None = None,
) -> StoredNetwork:
    """The options say what the network expects and gives. `mean` and `deviation` are in its own order of channels."""
    if headless is not None:
        stored = stored.with_changes(has_head=not headless, class_names=() if headless else stored.class_names)
    if not (mean or deviation or channel_order == "bgr"):
        return stored
    pixels = x = keras.Input(built_for(stored.model), name="rgb")
    channels = pixels.shape[-1]
    if channel_order == "bgr":
        if channels != 3:
            raise InputError(f"{stored.source} takes {channels} channel(s), so channel_order cannot act. Leave it out.")
        x = keras.ops.flip(x, axis=-1)
    if mean or deviation:
        if not len(mean) == len(deviation) == channels:
            raise InputError(f"{stored.source} takes {channels} channel(s). Give --mean and --deviation for each.")
        scale, offset = 1 / (255 * np.array(deviation)), -np.array(mean) / deviation
        x = keras.layers.Rescaling(scale.tolist(), offset.tolist(), name="normalise_rgb")(x)
    return stored.with_changes(model=keras.Model(pixels, stored.model(x), name=f"{stored.model.name}_rgb"))


def with_pooled_features(stored: StoredNetwork) -> StoredNetwork:
    """A network without a head may end in a map or in tokens, which are averaged."""
    if stored.has_head:
        return stored
    model = stored.model
    pixels = model.inputs[0] if hasattr(model, "inputs") else keras.Input(built_for(model))
    features = model.outputs[0] if hasattr(model, "inputs") else model(pixels)
    pooling = {3: keras.layers.GlobalAveragePooling1D, 4: keras.layers.GlobalAveragePooling2D}.get(len(features.shape))
    if pooling is None and hasattr(model, "inputs"):
        return stored
    vector = pooling(name="pooled_features")(features) if pooling else features
    name = model.name if hasattr(model, "inputs") else f"{model.name}_features"
    return stored.with_changes(model=keras.Model(pixels, vector, name=name))
