"""Building a network again with fewer channels."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from ..base.console import log
from ..base.files import digest
from ..base.private_apis import graph_of
from ..storage.fitting import InitialNetwork
from ..storage.rebuilding import Config, rebuilt
from .channels import mixing_kernel
from .groups import Groups, Kept


def with_channels(groups: Groups, kept: Kept, rescale: bool = False) -> keras.Model:
    """The network of these `groups` with only the channels that are `kept`, and their weights."""
    model, widths = groups.graph.model, groups.widths(kept)

    def edit(config: Config, parent: keras.Model = model) -> None:
        layers = {layer.name: layer for layer in parent.layers}
        for entry in config["config"]["layers"]:
            own, layer = entry["config"], layers.get(entry["config"].get("name"))
            key = next((key for key in ("batch_shape", "target_shape", "filters", "units") if key in own), None)
            if key and (width := widths.get(id(parent if key == "batch_shape" else layer))):
                own[key] = width if isinstance(own[key], int) else [*own[key][:-1], width]
            for name in [name for name in own if name.endswith("_initializer") and _holds_an_array(own[name])]:
                del own[name]  # It has the old width, and the weights are given.
            if id(layer) in groups.graph.given_to:
                edit(entry, layer)

    refusal = f"{model.name} cannot be built with fewer channels"
    return rebuilt(model, edit, lambda place, array: groups.cut(place, array, kept, rescale), refusal)


def shapes_digest(shapes: Sequence[Sequence[int]]) -> str:
    """The `cut_from` of a network that is pruned from one whose weights have these shapes."""
    return digest([tuple(shape) for shape in shapes])[:8]


def _holds_an_array(initializer: Any) -> bool:
    is_constant = isinstance(initializer, dict) and initializer["class_name"] == "Constant"
    return is_constant and isinstance(initializer["config"]["value"], list | dict)


def is_cut_from(initial: InitialNetwork, model: keras.Model) -> bool:
    """Whether a search has cut the initial network from one of the model's very shapes."""
    if not _is_narrower(initial, model):
        return False
    whole, stored, fitted = map(_shapes, (model, initial.stored.model, initial.model))
    # The digest is of the shapes with the stored network's own classifier.
    shapes = [(*w[:-1], s[-1]) if s != f else w for w, s, f in zip(whole, stored, fitted, strict=True)]
    return initial.stored.cut_from == shapes_digest(shapes)


def with_widths_of(initial: InitialNetwork, model: keras.Model, image_shape: Sequence[int]) -> keras.Model:
    if not _is_narrower(initial, model):
        return model
    groups, fitted = Groups(model, image_shape), _shapes(initial.model)
    widths = {name: fitted[groups.place_of(mixing_kernel(each[0]))][-1] for name, each in groups.makers.items()}
    log.info("init_from is pruned, and the model takes its widths.")
    return with_channels(groups, {name: np.arange(each.channels) < widths[name] for name, each in groups.all.items()})


def _is_narrower(initial: InitialNetwork, model: keras.Model) -> bool:
    whole, fitted = _shapes(model), _shapes(initial.model)
    return whole != fitted and len(whole) == len(fitted) and bool(graph_of(model))


def _shapes(model: keras.Model) -> list[tuple[int, ...]]:
    return [each.shape for each in model.weights]
