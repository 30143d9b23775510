"""A Keras model as a pure function of its arrays."""

import contextlib
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from ..base.errors import InputError
from ..base.migrate import without_marks
from ..base.private_apis import all_layers
from ..contracts import Tensors
from .features import find_feature, recording
from .kernels import with_fast_kernels
from .layout import Layout
from .macs import count_macs


class Forward(NamedTuple):
    """The results of one pass, all float32."""

    logits: tf.Tensor
    features: dict[str, tf.Tensor]
    statistics: Tensors
    regularisation: tf.Tensor


class Network:
    """`weights` are what training changes by gradient; `statistics` are the model's other arrays, frozen ones too.

    With an `image_shape`, it takes images of any size that its layers allow, and its features are those of that shape.
    """

    def __init__(self, model: keras.Model, image_shape: Sequence[int] | None = None) -> None:
        self.model, self._image_shape = model, image_shape
        if image_shape:
            _take_any_size(model)
        self._weights, self._statistics = model.trainable_weights, model.non_trainable_weights
        stored = {id(variable) for variable in model.weights}
        # The state of dropout and its kin is derived from the step, and never averaged or saved.
        self._seeds = [variable for variable in model.variables if id(variable) not in stored]
        self._names: dict[int, str] = {}
        taken: set[str] = set()
        for position, variable in enumerate(model.weights):
            path = without_marks(variable.path)
            self._names[id(variable)] = f"{path}#{position}" if path in taken else path
            taken.add(path)

    @property
    def seed_count(self) -> int:
        return len(self._seeds)

    @property
    def parameters(self) -> int:
        return sum(math.prod(variable.shape) for variable in self._weights)

    @property
    def all_parameters(self) -> int:
        """With those of frozen layers, and without batch norm's running statistics."""
        return sum(math.prod(each.shape) for each in self.model.weights if not each.name.startswith("moving_"))

    @property
    def weight_names(self) -> list[str]:
        return [self._names[id(variable)] for variable in self._weights]

    def weights(self) -> dict[str, np.ndarray]:
        return {self._names[id(variable)]: variable.numpy().astype(np.float32) for variable in self._weights}

    def statistics(self) -> dict[str, np.ndarray]:
        return {self._names[id(variable)]: variable.numpy().astype(np.float32) for variable in self._statistics}

    def arrays(self) -> dict[str, np.ndarray]:
        """The weights, then the statistics."""
        return self.weights() | self.statistics()

    def constrained(self, weights: Tensors) -> Tensors:
        """`weights`, in the order of `weight_names`, under their layers' constraints."""
        pairs = zip(self._weights, weights, strict=True)
        return [variable.constraint(weight) if variable.constraint else weight for variable, weight in pairs]

    def assign(self, arrays: Mapping[str, np.ndarray]) -> None:
        Layout({self._names[id(variable)]: variable for variable in self.model.weights}).check(arrays)
        for variable in self.model.weights:
            variable.assign(arrays[self._names[id(variable)]])
        after_assigning(self.model)

    def __call__(
        self,
        arrays: Tensors,
        images: tf.Tensor,
        *,
        training: bool = False,
        precision: str = "float32",
        features: Sequence[str] = (),
        seeds: tf.Tensor | None = None,
        leading: Sequence[int] = (),
    ) -> Forward:
        """One pass with `arrays`, ordered as `arrays()`. No variable is read or written.

        With `leading`, such as [examples, views], the logits and the features have those axes in place of the first.
        """
        variables = [*self._weights, *self._statistics, *self._seeds]
        # tf.unstack would send integers from a GPU to the host.
        values = [*arrays, *(tf.zeros([2]) if seeds is None else seeds[place] for place in range(self.seed_count))]
        given = {
            id(variable): tf.cast(value, variable.dtype) for variable, value in zip(variables, values, strict=True)
        }
        model, layers = self.model, [find_feature(self.model, name) for name in features]
        with (
            with_fast_kernels(model, precision, fold=not training and not features),
            recording(layers, images, leading) as seen,
        ):
            outputs, updated, penalties = model.stateless_call(
                [given[id(variable)] for variable in model.trainable_variables],
                [given[id(variable)] for variable in model.non_trainable_variables],
                images,
                training=training,
                return_losses=True,
            )
        given |= {id(variable): value for variable, value in zip(model.non_trainable_variables, updated, strict=True)}
        (logits,) = tf.nest.flatten(outputs)
        for place, name in enumerate(features):
            if place not in seen:
                raise InputError(
                    f"the layer of the feature '{name}' does not run, or gives several tensors. Choose another."
                )
        return Forward(
            tf.cast(tf.reshape(logits, [*leading, *logits.shape[1:]]) if leading else logits, tf.float32),
            {name: seen[place] for place, name in enumerate(features)},
            [tf.cast(given[id(variable)], tf.float32) for variable in self._statistics],
            tf.add_n([tf.zeros([]), *(tf.reduce_sum(tf.cast(penalty, tf.float32)) for penalty in penalties)]),
        )

    def feature_shape(self, name: str) -> tuple[int, ...]:
        """The shape, for one image, of the output of the layer with this name. It may lie within a nested model."""
        layer = find_feature(self.model, name).layer
        with contextlib.suppress(AttributeError, ValueError):  # Only a layer of a graph knows its output.
            if None not in (shape := tuple(layer.output.shape[1:])) and not self._image_shape:
                return shape
        return tuple(self._traced(self._input_shape(), [name]).structured_outputs.features[name].shape[1:])

    def inference_graph(self) -> tf.Graph:
        """From one image to its logits, without the values of the weights."""

        def logits(images: tf.Tensor) -> tf.Tensor:
            return self(self._zeros(), images).logits

        image = tf.TensorSpec([1, *self._input_shape()])
        return tf.function(logits, autograph=False).get_concrete_function(image).graph

    def _zeros(self) -> Tensors:
        return [tf.zeros(each.shape) for each in (*self._weights, *self._statistics)]

    def _input_shape(self) -> Sequence[int | None]:
        return self._image_shape or built_for(self.model)

    def _traced(self, image_shape: Sequence[int | None], features: Sequence[str] = ()) -> Any:
        def forward(images: tf.Tensor) -> Forward:
            return self(self._zeros(), images, features=features)

        return tf.function(forward, autograph=False).get_concrete_function(tf.TensorSpec([1, *image_shape]))

    def count_macs(self, image_shape: Sequence[int]) -> int:
        """Multiply-accumulates for one image, in convolutions and matrix products. An InputError if some are hidden."""
        return count_macs(self._traced(image_shape).graph)


def built_for(model: keras.Model) -> Sequence[int | None]:
    """The shape of one image, with None for a side that the model leaves open."""
    shape = model.inputs[0].shape if hasattr(model, "inputs") else model.get_build_config()["input_shape"]
    return shape[1:]


def _take_any_size(model: keras.Layer) -> None:
    """Turns off Keras' check of the inputs against those that a model was built for. Its config stays as it is."""
    for each in (model, *all_layers(model)):
        if isinstance(each, keras.Model):
            each.input_spec = None


def after_assigning(model: keras.Model) -> None:
    """An adapted `Normalization` computes with copies of its weights, which it must be told to make again."""
    for layer in all_layers(model):
        if hasattr(layer, "finalize_state"):
            layer.finalize_state()
