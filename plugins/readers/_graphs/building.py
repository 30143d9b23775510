"""Building a traced graph node by node."""

from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from framework import InputError, Reading, StoredNetwork, log

from ...models._layers import normalisation
from .._layouts import Place
from .checking import ANY_OTHER_MODEL, compare_outputs, takes_any_size, wrong_gradient
from .features import KERNELS, Node, feature_names, inputs_of, is_channels_first
from .operations import ACTIVATIONS, OPERATIONS
from .values import Constant, Site, Value, channels_last

_PASSING = ("constant", "view", "squeeze", "clone", "alias", "getitem", "dropout")


def converted(graph: Mapping[str, Any], arrays: Mapping[str, np.ndarray], source: object) -> StoredNetwork:
    nodes = [_with_short_names(node) for node in graph["nodes"]]
    if unknown := sorted({node["op"] for node in nodes} - {"input", "constant", *OPERATIONS}):
        raise InputError(
            f"{source} uses the operation {', '.join(unknown)}, which cannot be converted. {ANY_OTHER_MODEL}"
        )
    while nodes[-1]["op"] == "_softmax":
        log.info("%s ends in a softmax, which is left out to get its logits.", source)
        arrays = {**arrays, "probabilities": arrays["outputs"]}
        nodes.pop()
    if graph["note"]:
        log.info("%s %s", source, graph["note"])
    is_headless = _lacks_a_head(nodes) if graph["is_headless"] is None else graph["is_headless"]
    graph = {**graph, "is_headless": is_headless}
    model, places = _built(graph, nodes, arrays, source)
    if not takes_any_size(model, arrays):
        model, places = _built(graph, nodes, arrays, source, is_fixed=True)
    compare_outputs(model, arrays, source)
    norms = {_unwrapped(key): norm for key, norm in graph["gradient_norms"].items()}
    if fault := graph["fault"] or wrong_gradient(model, places, arrays["pixels"], norms, "probabilities" in arrays):
        log.warning("%s can teach, but cannot be fine-tuned: %s.", source, fault)
    looks = tuple(graph["class_names"]), tuple(graph["size"]), Reading(**graph["reading"]), not is_headless
    known = {"mean": graph["mean"], "deviation": graph["deviation"], "places": places}
    return StoredNetwork(model, *looks, original=graph["original"] and graph["original"] | known, untrainable=fault)


def _unwrapped(path: str) -> str:
    return path.removeprefix("wrapped.")


def _with_short_names(node: Node) -> Node:
    """Without the module that only picks the model's output."""
    modules = [_unwrapped(path) for path in node.get("modules", ()) if path != "wrapped"]
    return node | {"modules": modules, "parameter": _unwrapped(node.get("parameter") or "")}


def _constant(node: Node, array: np.ndarray) -> Constant:
    if not node["place"]:
        return Constant(array, node["shape"], node["parameter"])
    key, whole, offset, strides = node["place"]
    place = Place(_unwrapped(key), tuple(whole), offset, tuple(strides), array.shape)
    return Constant(array, node["shape"], node["parameter"], place)


def _built(
    graph: Mapping[str, Any],
    nodes: list[Node],
    arrays: Mapping[str, np.ndarray],
    source: object,
    is_fixed: bool = False,
) -> tuple[keras.Model, dict[str, Place]]:
    site = Site(keras.Input((*graph["size"], len(graph["mean"])), name="pixels"))
    weighted, is_headless = _weighted(nodes), graph["is_headless"]
    names = feature_names(nodes, {node["name"] for node in weighted})
    head = next((node for node in reversed(weighted) if node["op"] in KERNELS), None)
    pooled = nodes[-1]["name"] if is_headless or not head else next(inputs_of(head["arguments"]))
    dropouts = {node["name"]: next(inputs_of(node["arguments"])) for node in nodes if node["op"] == "dropout"}
    while pooled in dropouts:
        pooled = dropouts[pooled]
    names[pooled].append("pool")
    for name in (
        "pixels",
        "normalise",
        *["fc", "probe"] * is_headless,
        *(name for each in names.values() for name in each),
    ):
        site.name(name)

    normalise = normalisation(*(tuple(255 * value for value in graph[key]) for key in ("mean", "deviation")))
    # This layer does nothing but fail for any other size.
    pixels = keras.layers.Reshape(site.pixels.shape[1:], name="fixed_size")(site.pixels) if is_fixed else site.pixels
    values: dict[str, Any] = {nodes[0]["name"]: Value(normalise(pixels), channels_last(4))}
    for node in nodes:
        if node["op"] == "constant":
            values[node["name"]] = _constant(node, arrays[node["name"]])
    for node in (node for node in nodes if node["op"] != "constant"):
        value = values.get(node["name"]) or _result(site, node, values, source)
        for name in names.get(node["name"], ()):
            value = _named(value, name)
        values[node["name"]] = value
    return keras.Model(site.pixels, value.arranged(), name=graph["name"]), site.places


def _weighted(nodes: list[Node]) -> list[Node]:
    """The nodes at which the pixels meet a weight, or something that is computed from weights alone."""
    of_pixels, of_weights, weighted = {nodes[0]["name"]}, {node["name"] for node in nodes if node["parameter"]}, []
    for node in nodes:
        read = set(inputs_of(node.get("arguments")))
        if read & of_pixels:
            of_pixels.add(node["name"])
            weighted += [node] if read & of_weights else []
        elif read & of_weights:
            of_weights.add(node["name"])
    return weighted


def _lacks_a_head(nodes: list[Node]) -> bool:
    """Logits come from a kernel, with at most a batch norm of vectors or the pooling of SqueezeNet after it."""
    weighted = _weighted(nodes)
    last = next((node for node in reversed(nodes) if node["op"] not in _PASSING), nodes[0])
    if "batch_norm" in last["op"] and len(last["shape"][0]) == 2:
        return len(weighted) < 2 or weighted[-2]["op"] != "linear"
    return not weighted or "norm" in weighted[-1]["op"] or last["op"] in ACTIVATIONS


def _result(site: Site, node: Node, values: Mapping[str, Any], source: object) -> Any:
    def given(argument: Any) -> Any:
        if isinstance(argument, list):
            return [given(each) for each in argument]
        return values[argument["node"]] if isinstance(argument, dict) else argument

    site.shape, site.module = node["shape"], ["", *node["modules"]][-1]
    arguments = {"x" if key in ("self", "input") else key: given(each) for key, each in node["arguments"].items()}
    try:
        if isinstance(arguments.get("x"), Constant) and not any(isinstance(each, Value) for each in arguments.values()):
            arguments["x"] = site.value(arguments["x"])  # It begins a computation on a weight.
        return OPERATIONS[node["op"]](site, **arguments)
    except (NotImplementedError, ValueError, TypeError, AttributeError, LookupError) as error:
        cause = str(error).strip().partition("\n")[0][:200].rstrip(".")
        raise InputError(
            f"{source} uses the operation {node['op']}, in {site.module or 'its forward()'}, in a way that cannot be "
            f"converted ({cause}). {ANY_OTHER_MODEL}"
        ) from None


def _named(value: Value, name: str) -> Value:
    """A feature has its channels last, and `pool` is a vector."""
    shape = list(value.shape)
    is_map = is_channels_first(shape) and value.order != (0, 3, 1, 2)
    order = channels_last(4) if is_map or value.order == channels_last(4) else tuple(range(len(shape)))
    if name == "pool" and len(shape) == 4 and shape[2:] == [1, 1]:
        return Value.plain(keras.layers.Identity(name=name)(value.with_shape(shape[:2]).tensor)).with_shape(shape)
    return Value(keras.layers.Identity(name=name)(value.arranged(order)), order, value.is_rectified)
