"""Naming the layers of a model, and reading their outputs while it runs."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from ..base.errors import InputError, suggest
from ..base.patterns import matching
from ..base.private_apis import all_layers

PREACTIVATION = ":preactivation"
_ACTIVATIONS = (keras.layers.Activation, keras.layers.ReLU, keras.layers.LeakyReLU, keras.layers.PReLU)


class Feature(NamedTuple):
    layer: keras.Layer
    is_input: bool


def layers_by_path(model: keras.Layer) -> dict[str, keras.Layer]:
    """Every layer at any depth, each before those within it. A layer within another is `outer/inner`."""
    paths = {}
    for layer in all_layers(model, recursive=False):
        paths[layer.name] = layer
        paths |= {f"{layer.name}/{path}": inner for path, inner in layers_by_path(layer).items()}
    return paths


def find_feature(model: keras.Model, name: str) -> Feature:
    """By the layer's path, or by as much of its end as tells it from the others."""
    path, layers = name.removesuffix(PREACTIVATION), layers_by_path(model)
    found = [path] if path in layers else [each for each in layers if each.endswith(f"/{path}")]
    if len({id(layers[each]) for each in found}) != 1:
        problem = "several such layers" if found else "no such layer"
        raise InputError(
            f"the loss asks for the feature '{name}', but {model.name} has {problem}. {suggest(path, found or layers)}"
        )
    layer = layers[found[0]]
    return Feature(layer, name != path and isinstance(layer, _ACTIVATIONS))


@contextlib.contextmanager
def recording(features: Sequence[Feature], images: tf.Tensor, leading: Sequence[int]) -> Iterator[dict[int, tf.Tensor]]:
    """Yields a dict that fills with each feature, by its place, as the model runs. A layer's first call counts.

    A feature is float32, with the `leading` axes in place of its first. The model continues from that very tensor, so
    the logits can be differentiated by it.
    """
    seen: dict[int, tf.Tensor] = {}

    def noted(place: int, values: Any) -> Any:
        if place in seen or not tf.is_tensor(values):
            return values
        seen[place] = tf.cast(tf.reshape(values, [*leading, *values.shape[1:]]) if leading else values, tf.float32)
        same = tf.cast(seen[place], values.dtype)
        return tf.reshape(same, [-1, *values.shape[1:]]) if leading else same

    def record(place: int, call: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        if features[place].is_input:
            return call(noted(place, arguments[0]), *arguments[1:], **options)
        return noted(place, call(*arguments, **options))

    for place, (layer, _) in enumerate(features):
        if isinstance(layer, keras.layers.InputLayer):
            noted(place, images)

    with contextlib.ExitStack() as undo:
        for place, (layer, _) in enumerate(features):
            own = vars(layer)
            undo.callback(own.__setitem__, "call", own["call"]) if "call" in own else undo.callback(own.pop, "call")
            own["call"] = functools.partial(record, place, layer.call)
        yield seen


def freeze(model: keras.Model, patterns: Sequence[str]) -> None:
    layers = {path: layer for path, layer in layers_by_path(model).items() if layer.weights}
    for pattern in patterns:
        for path in matching(pattern, list(layers), "freeze"):
            layers[path].trainable = False
