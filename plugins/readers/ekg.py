import dataclasses
import re
from pathlib import Path
from typing import Any

import keras
import numpy as np

from framework import InputError, StoredNetwork, register
from framework.internal import load_pickle, shapes_digest

from ..models._layers import normalisation
from ..models._resnet_graph import ResNetGraph
from ._checkpoints import is_checkpoint

MAX_BYTES = 2 << 30
# By class count. EKG's networks take RGB pixels, yet were trained with the channel statistics in reverse order.
NORMALISATION = {10: ((113.9, 123.0, 125.3), (66.7, 62.1, 63.0)), 100: ((112.0, 124.0, 129.0), (70.0, 65.0, 68.0))}


@register("reader", "pkl")
def ekg_pickle(path: Path) -> StoredNetwork:
    """EKG's pickled CIFAR ResNets, whole or pruned."""
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is above the limit of 2 GiB for pickled weights. Check the path.")
    if is_checkpoint(data := path.read_bytes()):
        raise InputError(f"{path} is a PyTorch checkpoint, and .pkl is the ending of EKG's files. Rename it to .pth.")
    arrays = {key: value for key, value in load_pickle(data, str(path)).items() if key.endswith(":0")}
    try:
        network = _network_for(arrays)
        for layer in network.model.layers:
            for variable in layer.weights:
                key = f"{layer.name.replace('_', '/')}/{variable.name.replace('bias', 'biases')}:0"
                stored = np.asarray(arrays.pop(key), np.float32)
                stored = stored.ravel() if len(variable.shape) == 1 else stored
                if stored.shape != variable.shape:
                    raise ValueError(f"{key} has the shape {stored.shape}, where its neighbours need {variable.shape}")
                variable.assign(stored)
        if arrays:
            raise ValueError(f"it also has {next(iter(arrays))}")
    except (LookupError, ValueError, TypeError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else error
        raise InputError(f"{path} is not one of EKG's ResNets: {cause}. Give a whole file that EKG saved.") from None
    return network


def _network_for(arrays: dict[str, Any]) -> StoredNetwork:
    classes = np.shape(arrays["fc/kernel:0"])[-1]
    if classes not in NORMALISATION:
        raise ValueError(f"it has {classes} classes, and EKG's normalisation is known for 10 and 100 only")
    convolutions = sum(bool(re.fullmatch(r"BasicBlock\d\.\d+/conv[012]/kernel:0", key)) for key in arrays)
    whole, are_narrower = ResNetGraph(depth=convolutions + 2, large_stem=False), set()

    def filters(name: str, usual: int) -> int:
        stored = np.shape(arrays[f"{name.replace('_', '/')}/kernel:0"])[-1]
        are_narrower.add(stored < usual)
        return stored

    def build(graph: ResNetGraph) -> keras.Model:
        pixels = keras.Input((32, 32, 3), name="pixels")
        return graph.build(pixels, normalisation(*NORMALISATION[classes])(pixels), classes)

    model = build(dataclasses.replace(whole, filters=filters))
    if not any(are_narrower):
        return StoredNetwork(model)
    return StoredNetwork(model, cut_from=shapes_digest([variable.shape for variable in build(whole).weights]))
