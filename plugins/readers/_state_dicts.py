"""From a PyTorch checkpoint of a known family to a Keras model of stock layers, by the weights' names alone."""

from collections.abc import Sequence

import keras
import numpy as np

from framework import InputError, StoredNetwork, log

from ..models._layers import normalisation
from ._families import TELLING_KEYS, Family, family_of
from ._in_torch.errors import RefusalError
from ._in_torch.state_dicts import State, find_state, first_keys, with_plain_head
from ._layouts import Place

MAX_IMAGE_SIZE = 4096
ASK_FOR_ARCHITECTURE = "Give its definition as --architecture=timm:NAME, torchvision:NAME or FILE.py:FUNCTION."
_TORCH_NAMES = {"kernel": "weight", "gamma": "weight", "beta": "bias", "bias": "bias"}
_TORCH_NAMES |= {"moving_mean": "running_mean", "moving_variance": "running_var"}


def by_names(
    checkpoint: State,
    source: object,
    mean: Sequence[float],
    deviation: Sequence[float],
    image_size: int,
    prefix: str | None = None,
) -> StoredNetwork:
    """`mean` and `deviation` are on the scale of 0 to 1. An `image_size` of 0 is the family's usual one."""
    state, note = checkpoint, ""
    try:
        state, note, if_headless = find_state(checkpoint, TELLING_KEYS, prefix)
        family = family_of(state)
        check_preprocessing(source, mean, deviation, image_size)
        state = with_plain_head(state, head := family.module("fc"))
        pixels = keras.Input((image_size or family.image_size,) * 2 + (len(mean),), name="pixels")
        normalise = normalisation(*(tuple(255 * value for value in values) for values in (mean, deviation)))
        model = family.build(pixels, normalise(pixels), len(state.get(f"{head}.weight", [0])))
        if f"{head}.weight" not in state:
            if if_headless:
                raise RefusalError(if_headless)
            model = keras.Model(pixels, model.get_layer("pool").output, name=model.name)
        places = _fill(model, family, state, source)
    except RefusalError as error:
        raise InputError(f"{source} {error}") from None
    except (LookupError, ValueError, TypeError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else str(error).partition("\n")[0]
        raise InputError(
            f"the names in {source} do not tell its network: {cause}. {first_keys(state)} {ASK_FOR_ARCHITECTURE}"
            + " These are its averaged weights, and --prefix can pick the raw ones." * bool(note)
        ) from None
    if note:
        log.info("%s %s", source, note)
    recipe = {"library": "torchvision", "name": family.in_torchvision, "arguments": {}, "places": places}
    original = recipe | {"mean": mean, "deviation": deviation} if family.in_torchvision else None
    return StoredNetwork(model, image_size=pixels.shape[1:3], has_head=f"{head}.weight" in state, original=original)


def check_preprocessing(source: object, mean: Sequence[float], deviation: Sequence[float], image_size: int) -> None:
    if not mean or not deviation:
        raise InputError(
            f"{source} does not say how its pixels were normalised, and a guess would make a wrong teacher. Take the "
            "values from the code that trained it, and use the output of: python -m tools.convert "
            f"{source} --output=teacher.keras --mean=R,G,B --deviation=R,G,B"
        )
    check_normalisation(source, mean, deviation)
    check_size(source, image_size)


def check_normalisation(source: object, mean: Sequence[float], deviation: Sequence[float]) -> None:
    is_uneven = mean and deviation and len(mean) != len(deviation)
    if is_uneven or not all(0 <= value <= 1 for value in (*mean, *deviation)) or 0 in deviation:
        raise InputError(
            f"the mean {list(mean)} and the deviation {list(deviation)} of {source} need a value for each channel, "
            "on the scale of 0 to 1, and no deviation may be 0. Write them as for torchvision's Normalize."
        )


def check_size(source: object, image_size: int) -> None:
    if image_size and not 8 <= image_size <= MAX_IMAGE_SIZE:
        raise InputError(f"the image size {image_size} of {source} is out of range. Give 8 to {MAX_IMAGE_SIZE}.")


def _fill(model: keras.Model, family: Family, state: State, source: object) -> dict[str, Place]:
    """Every array must find its variable: one that is left over stands for a computation that we would leave out."""
    remaining, places = dict(state), {}
    for layer in model.layers:
        for variable in layer.weights if layer.trainable else []:
            key = f"{family.module(layer.name)}.{_TORCH_NAMES[variable.name]}"
            axes = _keras_axes(remaining[key], layer)
            stored = remaining.pop(key).transpose(axes).astype(np.float32)
            places[f"{layer.name}/{variable.name}"] = Place.of_all(key, state[key].shape).transposed(axes)
            if stored.shape == variable.shape:
                variable.assign(stored)
            elif len(remaining) == len(state) - 1 and stored.ndim == 4 and stored.shape[2] != variable.shape[2]:
                raise InputError(
                    f"{source} takes {stored.shape[2]} channel(s), but the mean has {variable.shape[2]} value(s). "
                    "Give --mean and --deviation for each channel."
                )
            else:
                raise ValueError(f"{key} has the shape {state[key].shape}, which does not fit its neighbours")
    if remaining:
        raise ValueError(f"it also has {next(iter(remaining))}")
    return places


def _keras_axes(array: np.ndarray, layer: keras.Layer) -> tuple[int, ...]:
    if array.dtype.kind in "iub":
        raise ValueError("its weights are quantised")
    if array.ndim == 4:
        return (2, 3, 0, 1) if isinstance(layer, keras.layers.DepthwiseConv2D) else (2, 3, 1, 0)
    return tuple(reversed(range(array.ndim)))
