"""A stored network built again with a change: another image size or classifier, or no final activation."""

import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np

from ..base.errors import InputError
from ..base.private_apis import graph_of
from ..nets.features import layers_by_path
from ..nets.network import after_assigning
from ..nets.resizing import Shape, input_shape
from .custom_objects import build_stored

Config = dict[str, Any]


def at_size(model: keras.Model, shape: Shape, title: str) -> keras.Model:
    """`model` with its weights, for images of this shape."""
    old = list(model.inputs[0].shape[1:])
    if shape[-1] == 1 and old[-1] == 3:  # As a colour teacher sees grey.
        grey, colour = keras.Input(shape, name="grey"), (*shape[:2], 3)
        model = model if input_shape(model, colour) == colour else at_size(model, colour, title)
        return keras.Model(grey, model(keras.layers.Concatenate(name="colour")([grey] * 3)), name=model.name)
    remedy = "Set dataset.image_size to the network's own, or convert a PyTorch model with that --image_size"
    if old[-1] != shape[-1]:
        remedy = "Give a network for as many channels, or store the images with the network's"

    def edit(config: Config) -> None:
        for layer in _layer_configs(config):
            if layer["class_name"] == "InputLayer" and len(declared := layer["config"]["batch_shape"]) == 4:
                # A nested model may start behind other layers, at a size that follows from the new one.
                layer["config"]["batch_shape"] = [None, *shape] if declared[1:] == old else [None] * 3 + declared[3:]

    refusal = f"{title} was made for images of shape {tuple(old)}, and its layers do not allow the dataset's {shape}"
    return rebuilt(model, edit, lambda place, array: array, refusal, remedy)


def with_classifier(model: keras.Model, title: str, kept: Sequence[int | None]) -> keras.Model:
    """`model` with heads that have an output for each of `kept`: the old output at that place, or a fresh one."""
    heads, classes = heads_of(model), len(kept)
    new, old = [at for at, place in enumerate(kept) if place is not None], [each for each in kept if each is not None]
    for head in heads:
        if type(head) not in (keras.layers.Dense, keras.layers.Conv2D):
            raise InputError(
                f"a last layer with weights in {title} is a {type(head).__name__}, so its classifier cannot be "
                "changed. Give a network that ends in a Dense layer."
            )

    def edit(config: Config) -> None:
        for head in heads:
            own = _entry_of(head, model, config)["config"]
            own["units" if "units" in own else "filters"] = classes
            own["trainable"] = own["trainable"] or None in kept

    of_heads = [
        place
        for place, variable in enumerate(model.weights)
        if any(variable is each for head in heads for each in head.weights)
    ]

    remedy = "Give a Functional or Sequential network that ends in a Dense layer"
    refusal = f"the classifier of {title} cannot be changed"
    changed = rebuilt(model, edit, lambda place, array: None if place in of_heads else array, refusal, remedy)
    for place in of_heads:
        values = changed.weights[place].numpy()
        values[..., new] = model.weights[place].numpy()[..., old]
        changed.weights[place].assign(values)
    return changed


def without_layer(model: keras.Model, layer: keras.Layer) -> keras.Model:
    """`model` with this layer, which has no weights, doing nothing."""

    def edit(config: Config) -> None:
        own = _entry_of(layer, model, config)
        own |= {"class_name": "Identity", "config": {"name": layer.name}}
        for node in own.get("inbound_nodes", ()):
            node["kwargs"] = {}

    return rebuilt(model, edit, lambda place, array: array, f"{model.name} cannot be built without {layer.name}")


def rebuilt(
    model: keras.Model,
    edit: Callable[[Config], None],
    weights: Callable[[int, np.ndarray], np.ndarray | None],
    refusal: str,
    remedy: str = "Give a network whose layers can be made again from their configs",
) -> keras.Model:
    """`weights` turns each stored array into the new one, or gives None to leave that as it starts."""
    try:
        config = json.loads(model.to_json())
        edit(config)
        for layer in [config, *_layer_configs(config)]:
            # These hold the old shapes. A layer is built when it is wired, but a Sequential has to be told.
            layer.pop("build_config", None)
            first = layer["config"]["layers"][0]["config"] if layer["class_name"] == "Sequential" else {}
            if first.get("batch_shape"):
                layer["build_config"] = {"input_shape": first["batch_shape"]}
        new = build_stored(config)
        for place, (stored, variable) in enumerate(zip(model.get_weights(), new.weights, strict=True)):
            if (array := weights(place, stored)) is not None:
                variable.assign(array)
    except Exception as error:  # Any layer may object, in its own way.
        raise InputError(f"{refusal} ({str(error).strip().splitlines()[0][:200]}). {remedy}.") from None
    after_assigning(new)
    return new


def _layer_configs(config: Config) -> Iterator[Config]:
    for layer in config["config"].get("layers", ()):
        yield layer
        yield from _layer_configs(layer)


def _entry_of(layer: keras.Layer, model: keras.Model, config: Config) -> Config:
    """Layers of different nested models may share a name, so it is found by its path."""
    path = next(path for path, each in layers_by_path(model).items() if each is layer)
    for name in path.split("/"):
        (config,) = (entry for entry in config["config"]["layers"] if entry["config"].get("name") == name)
    return config


def heads_of(layer: keras.Layer) -> list[keras.Layer]:
    """The last layer with weights on each way to the output."""
    if not (graph := graph_of(layer)):
        inner = [each for each in getattr(layer, "layers", ()) if each.weights]
        return heads_of(inner[-1]) if inner else [layer]
    wanted, heads = set(map(id, graph[0].outputs)), []
    for node in (node for node in reversed(graph[1]) if wanted & set(map(id, node.outputs))):
        if getattr(node.operation, "weights", None):
            heads += heads_of(node.operation)
        else:
            wanted |= set(map(id, node.input_tensors))
    return heads
