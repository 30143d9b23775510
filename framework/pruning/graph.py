"""A Keras model as a flat list of calls, of which any stretch can be run."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from ..base.errors import InputError
from ..base.private_apis import graph_of, thawed
from ..nets.kernels import with_fast_kernels

# Tensors go by number.
PIXELS = 0


class Call(NamedTuple):
    operation: Any
    inputs: list[int]
    outputs: list[int]
    run: Callable[[list[tf.Tensor], bool], Any]
    # Whether it is also given constant arrays, whose sizes are part of the wiring.
    has_arrays: bool


class Graph:
    """Nested models are opened up. Batch norm runs as in training, even if frozen, and the rest as in evaluation."""

    def __init__(self, model: keras.Model, image_shape: Sequence[int]) -> None:
        if graph_of(model) is None:
            raise InputError(
                f"{model.name} has its own call(), so its wiring is unknown. Give a Functional or Sequential model."
            )
        self.model, self._numbers = model, itertools.count(PIXELS + 1)
        self.calls: list[Call] = []
        # The tensor that each nested model is given, by the model's id.
        self.given_to: dict[int, int] = {}
        (self.logits,) = self._open(model, [PIXELS])
        level = {PIXELS: 0}
        for call in self.calls:
            level |= dict.fromkeys(call.outputs, 1 + max(level[each] for each in call.inputs))
        self.calls.sort(key=lambda call: level[call.outputs[0]])
        values = self.run({PIXELS: tf.zeros([2, *image_shape])}, {})
        self.shapes = {number: tuple(tensor.shape[1:]) for number, tensor in values.items()}

    def _open(self, model: keras.Model, given: list[int]) -> list[int]:
        functional, nodes = graph_of(model)
        numbers = dict(zip(map(id, functional.inputs), given, strict=True))
        for node in nodes:
            operation, inputs = node.operation, [numbers[id(tensor)] for tensor in node.input_tensors]
            if graph_of(operation) and len(inputs) == 1 and id(operation) not in self.given_to:
                self.given_to[id(operation)] = inputs[0]
                outputs = self._open(operation, inputs)
            else:
                outputs = [next(self._numbers) for _ in node.outputs]
                self.calls.append(Call(operation, inputs, outputs, _runner(node), _has_arrays(node)))
            numbers |= zip(map(id, node.outputs), outputs, strict=True)
        return [numbers[id(tensor)] for tensor in functional.outputs]

    def run(
        self,
        values: Mapping[int, tf.Tensor],
        arrays: Mapping[int, tf.Tensor],
        start: int = 0,
        end: int | None = None,
        precise: bool = False,
    ) -> dict[int, tf.Tensor]:
        """`values` with the outputs of these calls. `arrays` stand in for the model's weights at those places.

        `precise` is slower. The fused batch norm's sums are good to about 1e-5, which leaves the logits as they are,
        but flips enough ReLUs to move a channel's gradient by some percent.
        """
        values, weights = dict(values), self.model.weights
        with (
            with_fast_kernels(self.model, "float32"),
            keras.StatelessScope([(weights[at], each) for at, each in arrays.items()]),
        ):
            for call in self.calls[start:end]:
                outputs = call.run([values[number] for number in call.inputs], precise)
                values |= zip(call.outputs, tf.nest.flatten(outputs), strict=True)
        return values

    def needed_at(self, start: int) -> list[int]:
        """The tensors that are made before this call and used from it on."""
        made = {PIXELS, *(number for call in self.calls[:start] for number in call.outputs)}
        return sorted(made & {self.logits, *(number for call in self.calls[start:] for number in call.inputs)})


def _runner(node: Any) -> Callable[[list[tf.Tensor], bool], Any]:
    layer = node.operation

    def run(tensors: list[tf.Tensor], precise: bool) -> Any:
        arguments, options = node.arguments.fill_in(dict(zip(map(id, node.input_tensors), tensors, strict=True)))
        if not isinstance(layer, keras.Layer):
            return layer(*arguments, **options)
        if type(layer) is not keras.layers.BatchNormalization:
            return layer(*arguments, **options | {"training": False})
        if precise and layer.axis in (-1, tensors[0].shape.rank - 1):
            return _precise_batch_norm(layer, tensors[0])
        with thawed(layer):
            return layer(*arguments, **options | {"training": True})

    return run


def _precise_batch_norm(layer: Any, inputs: tf.Tensor) -> tf.Tensor:
    def mean_of(values: tf.Tensor) -> tf.Tensor:  # Two short sums round far less than one long one.
        return tf.reduce_mean(tf.reshape(tf.reduce_mean(values, 0), [-1, values.shape[-1]]), 0)

    mean = mean_of(inputs)
    variance = mean_of(tf.math.squared_difference(inputs, tf.stop_gradient(mean)))
    beta, gamma = layer.beta.value if layer.center else None, layer.gamma.value if layer.scale else None
    return tf.nn.batch_normalization(inputs, mean, variance, beta, gamma, layer.epsilon)


def _has_arrays(node: Any) -> bool:
    given = tf.nest.flatten([node.arguments.args, node.arguments.kwargs])
    constants = [each for each in given if each is not None and not isinstance(each, keras.KerasTensor)]
    return sum(math.prod(np.shape(each)) for each in constants) > 1
