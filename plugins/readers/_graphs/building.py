"""Building a traced graph node by node, and holding the result against PyTorch's outputs."""

from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from framework import InputError, Reading, StoredNetwork, log

from ...models._layers import normalisation
from .features import KERNELS, Node, feature_names, inputs_of, is_channels_first
from .operations import ACTIVATIONS, OPERATIONS
from .values import Constant, Site, Value, channels_last

# The largest difference that passes, as a share of the largest output.
TOLERANCE = 1e-4
ANY_OTHER_MODEL = "It can still teach through a bank: give framework.make_bank a function (docs/teachers.md)."
_FAILURES = (ValueError, TypeError, tf.errors.OpError)
_PASSING = ("constant", "view", "squeeze", "clone", "alias", "getitem")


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
    model = _built(graph, nodes, arrays, source)
    if not _takes_any_size(model, arrays):
        model = _built(graph, nodes, arrays, source, is_fixed=True)
    _compare(model, arrays, source)
    reading = Reading(graph["crop"]) if graph["crop"] else Reading()
    return StoredNetwork(model, tuple(graph["class_names"]), tuple(graph["size"]), reading, has_head=not is_headless)


def _with_short_names(node: Node) -> Node:
    """Without the module that only wraps one of transformers' models."""
    modules = [path.removeprefix("wrapped.") for path in node.get("modules", ()) if path != "wrapped"]
    return node | {"modules": modules, "parameter": (node.get("parameter") or "").removeprefix("wrapped.")}


def _built(
    graph: Mapping[str, Any],
    nodes: list[Node],
    arrays: Mapping[str, np.ndarray],
    source: object,
    is_fixed: bool = False,
) -> keras.Model:
    site = Site(keras.Input((*graph["size"], len(graph["mean"])), name="pixels"))
    weighted, is_headless = _weighted(nodes), graph["is_headless"]
    names = feature_names(nodes, {node["name"] for node in weighted})
    head = next((node for node in reversed(weighted) if node["op"] in KERNELS), None)
    pooled = nodes[-1]["name"] if is_headless or not head else next(inputs_of(head["arguments"]))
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
            values[node["name"]] = Constant(arrays[node["name"]], node["shape"], node["parameter"])
    for node in (node for node in nodes if node["op"] != "constant"):
        value = values.get(node["name"]) or _result(site, node, values, source)
        for name in names.get(node["name"], ()):
            value = _named(value, name)
        values[node["name"]] = value
    return keras.Model(site.pixels, value.arranged(), name=graph["name"])


def _weighted(nodes: list[Node]) -> list[Node]:
    parameters = {node["name"] for node in nodes if node["parameter"]}
    return [node for node in nodes if parameters & set(inputs_of(node.get("arguments")))]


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


def _takes_any_size(model: keras.Model, arrays: Mapping[str, np.ndarray]) -> bool:
    sizes = [key.removeprefix("pixels") for key in arrays if key.startswith("pixels/")]
    unchecked = keras.Model(model.input, model.output)
    unchecked.input_spec = None
    try:
        shares = [_difference(unchecked, [2], arrays, size) for size in sizes]
    except _FAILURES:
        return False
    return bool(shares) and all(difference <= TOLERANCE * largest for difference, largest in shares)


def _compare(model: keras.Model, arrays: Mapping[str, np.ndarray], source: object) -> None:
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
    log.info("The converted outputs are within %.1e of PyTorch's, of which the largest is %.3g.", difference, largest)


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
