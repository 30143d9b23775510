"""Where each Keras weight lies in its PyTorch state dict, so that the way back needs no rule for a family."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np

from framework import InputError
from framework.internal import heads_of, layers_by_path


class Place(NamedTuple):
    """A view of the tensor with this `key` and the shape `whole`. Its elements are in the Keras weight's order."""

    key: str
    whole: tuple[int, ...]
    offset: int
    strides: tuple[int, ...]
    shape: tuple[int, ...]

    @classmethod
    def of_all(cls, key: str, whole: Sequence[int]) -> "Place":
        strides = tuple(int(np.prod(whole[axis + 1 :])) for axis in range(len(whole)))
        return cls(key, tuple(whole), 0, strides, tuple(whole))

    def transposed(self, axes: Sequence[int]) -> "Place":
        return self._replace(
            strides=tuple(self.strides[axis] for axis in axes), shape=tuple(self.shape[axis] for axis in axes)
        )

    def indices(self) -> np.ndarray:
        """Of its elements, in the flattened tensor."""
        steps = np.ix_(*(np.arange(size) * stride for size, stride in zip(self.shape, self.strides, strict=True)))
        return np.ravel(sum(steps, np.array(self.offset)))


def state_dict_of(model: keras.Model, places: Mapping[str, Any], title: object) -> dict[str, np.ndarray]:
    """The model's weights by PyTorch's keys. A head that is new, or has other classes, is under `head/`."""
    state, heads = dict[str, np.ndarray](), heads_of(model)
    for layer in (each for each in layers_by_path(model).values() if not isinstance(each, keras.Model)):
        for variable in layer.weights:
            stated, values = places.get(f"{layer.name}/{variable.name}"), variable.numpy()
            place = Place(*stated) if stated else None
            if place and np.prod(place.shape) == values.size:
                tensor = state.setdefault(place.key, np.zeros(place.whole, np.float32))
                tensor.reshape(-1)[place.indices()] = values.ravel()
            elif layer in heads:
                key = "bias" if variable.name == "bias" else "weight"
                key = place.key if place and len(heads) > 1 else f"head/{key}"
                state[key] = np.ascontiguousarray(
                    values if values.ndim == 1 else values.reshape(-1, values.shape[-1]).T
                )
            elif layer.trainable or place:
                raise InputError(
                    f"{title} has {variable.path} of shape {values.shape}, which its original has no place for. A "
                    "pruned or rebuilt network cannot go back to PyTorch. Export it to ONNX."
                )
    return state
