"""PyTorch's tensors as Keras holds them: with their axes in any order, so that images can stay channels-last."""

import collections
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import keras
import numpy as np
from keras import layers, ops

from .._layouts import Place

# A size that grows with the batch is None.
Shape = Sequence[Any]
Order = tuple[int, ...]
# Minus infinity in a mask. It is finite in 16 bits too, and a softmax still gives it no weight.
LOWEST = -6e4


def channels_last(rank: int) -> Order:
    return (0, *range(2, rank), 1)


@dataclass(frozen=True, eq=False)
class Value:
    tensor: keras.KerasTensor
    # For each axis of the tensor, which of PyTorch's it is.
    order: Order
    # After a ReLU, padding with zeros gives the same maxima as padding with minus infinity.
    is_rectified: bool = False

    @classmethod
    def plain(cls, tensor: keras.KerasTensor) -> "Value":
        return cls(tensor, tuple(range(len(tensor.shape))))

    @property
    def shape(self) -> Shape:
        return [self.tensor.shape[self.axis(dim)] for dim in range(len(self.order))]

    def axis(self, dim: int) -> int:
        return self.order.index(dim % len(self.order))

    def like(self, tensor: keras.KerasTensor) -> "Value":
        return Value(tensor, self.order)

    def arranged(self, order: Sequence[int] | None = None) -> keras.KerasTensor:
        """The tensor with its axes in this order, by default PyTorch's."""
        order = tuple(range(len(self.order)) if order is None else order)
        if order == self.order:
            return self.tensor
        if self._long_axes(order) == self._long_axes(self.order):
            return reshaped(self.tensor, [self.shape[dim] for dim in order])
        return ops.transpose(self.tensor, tuple(map(self.axis, order)))

    def ending_in(self, count: int) -> "Value":
        """With PyTorch's last `count` axes last, and the others as they are."""
        first = len(self.order) - count
        order = (*(dim for dim in self.order if dim < first), *range(first, len(self.order)))
        return Value(self.arranged(order), order)

    def with_shape(self, shape: Shape) -> "Value":
        if list(shape) == list(self.shape):
            return self
        is_in_order = self._long_axes(self.order) == sorted(self._long_axes(self.order))
        is_pooled_map = len(shape) == 4 and list(shape[2:]) == [1, 1]
        order = channels_last(4) if is_pooled_map else tuple(range(len(shape)))
        return Value(reshaped(self.tensor if is_in_order else self.arranged(), [shape[dim] for dim in order]), order)

    def _long_axes(self, order: Order) -> list[int]:
        return [dim for dim in order if self.shape[dim] != 1]


@dataclass(frozen=True, eq=False)
class Constant:
    # As it is for a batch of one image.
    array: np.ndarray
    shape: Shape
    # The key of the trainable parameter that it is a view of, if any.
    parameter: str | None
    # Where it lies within a parameter or a buffer.
    place: Place | None = None

    def transposed(self, *axes: int) -> "Constant":
        place = self.place and self.place.transposed(axes)
        return Constant(self.array.transpose(axes), [self.shape[axis] for axis in axes], self.parameter, place)


def reshaped(tensor: keras.KerasTensor, shape: Shape) -> keras.KerasTensor:
    """By a layer where the batch stays the first axis, since a pruner can follow that."""
    if tuple(shape) == tensor.shape:
        return tensor
    if None not in (*shape[1:], *tensor.shape[1:]) and math.prod(shape[1:]) == math.prod(tensor.shape[1:]) > 1:
        return (layers.Flatten() if len(shape) == 2 else layers.Reshape(tuple(shape[1:])))(tensor)
    return ops.reshape(tensor, tuple(-1 if size is None else size for size in shape))


@dataclass(eq=False)
class Site:
    """The model that is being built, and the node that it has reached."""

    pixels: keras.KerasTensor
    shape: Any = ()
    module: str = ""
    # By each variable's path, its place in PyTorch's state dict.
    places: dict[str, Place] = field(default_factory=dict)
    _names: collections.Counter[str] = field(default_factory=collections.Counter)
    _layers: dict[Any, keras.Layer] = field(default_factory=dict)

    def name(self, wanted: str) -> str:
        self._names[wanted] += 1
        return wanted if self._names[wanted] == 1 else self.name(f"{wanted}_{self._names[wanted]}")

    def layer(
        self, kind: type[keras.Layer], x: Any, weights: Sequence[Constant | None], **options: Any
    ) -> keras.KerasTensor:
        """Calls a layer with these weights, named as the module of the first. A second call shares the first's."""
        owner = weights[0]
        key = ((owner and owner.place) or object(), kind, str(options))
        if key not in self._layers:
            path = owner.parameter.removesuffix(".weight") if owner and owner.parameter else self.module
            # A fixed filter, such as a blur, is a buffer and no parameter.
            trainable = not owner or bool(owner.parameter)
            self._layers[key] = layer = kind(
                name=self.name(path or kind.__name__.lower()), trainable=trainable, **options
            )
            layer.build(x.shape)
            for variable, given in zip(layer.weights, filter(None, weights), strict=True):
                variable.assign(given.array.reshape(variable.shape))
                self.places |= {f"{layer.name}/{variable.name}": given.place} if given.place else {}
        return self._layers[key](x)

    def operand(self, given: Any, order: Order) -> Any:
        """A value, a constant or a number with these axes, of which PyTorch's broadcasting adds the first."""
        if isinstance(given, Constant):
            array = np.maximum(given.array, LOWEST) if given.array.dtype.kind == "f" else given.array
            if not given.parameter and None not in given.shape:
                array = array.reshape((1,) * (len(order) - array.ndim) + array.shape).transpose(order)
                return array.item() if array.size == 1 else array
            given = self.value(given)
        if not isinstance(given, Value):
            return max(given, LOWEST)
        return given.with_shape([1] * (len(order) - len(given.order)) + list(given.shape)).arranged(order)

    def value(self, given: Value | Constant) -> Value:
        """No stock layer holds a free weight, so a parameter becomes the bias of a layer norm that is given zeros.

        As a bias, a class token or a layer scale is also spared the weight decay, as it is by timm. A kernel that
        forward() computes with is not spared: it becomes that of a dense layer that is given a one.
        """
        if isinstance(given, Value):
            return given
        array = np.maximum(given.array, LOWEST, dtype=np.float32)
        # Keras wants a way from the input to every layer. Of this one, only a constant is left in a traced graph.
        zero = ops.zeros_like(ops.min(self._zeros), "float32")
        if (
            given.parameter
            and given.place
            and re.search(r"weight(_v|\.original1)?$", given.parameter)
            and len(given.place.whole) > 1
        ):
            one = ops.reshape(zero, (1, 1)) + 1
            tensor = ops.reshape(self.layer(layers.Dense, one, [given], units=array.size, use_bias=False), array.shape)
        elif given.parameter:
            zeros = ops.tile(ops.reshape(zero, (1, 1)), (1, array.size))
            tensor = ops.reshape(self.layer(layers.LayerNormalization, zeros, [given], scale=False), array.shape)
        else:
            tensor = ops.add(zero, array)
        return self.expanded(Value.plain(tensor), given.shape)

    def expanded(self, value: Value, shape: Shape) -> Value:
        """Repeated to this shape. Along an axis that grows with the batch, it is repeated once an image."""
        value = value.with_shape([1] * (len(shape) - len(value.order)) + list(value.shape))
        repeats = [wanted // size if size and wanted else 1 for size, wanted in zip(value.shape, shape, strict=True)]
        if max(repeats, default=1) > 1:
            value = value.like(ops.tile(value.tensor, tuple(repeats[dim] for dim in value.order)))
        for dim in (dim for dim, size in enumerate(value.shape) if size and shape[dim] is None):
            sizes = [-1 if each == dim else 1 for each in range(len(shape) + 1)]
            zeros = ops.reshape(ops.cast(self._zeros, "float32"), tuple(sizes))
            value = Value.plain(reshaped(ops.add(ops.expand_dims(value.arranged(), dim), zeros), shape))
        return value

    @cached_property
    def _zeros(self) -> keras.KerasTensor:
        """One for each image."""
        return ops.zeros_like(self.pixels[:, 0, 0, 0], "int32")
