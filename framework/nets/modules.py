"""The Keras modules that a loss owns, as one pure function of their arrays."""

import contextlib
import inspect
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar
from unittest import mock

import keras
import tensorflow as tf

from ..base.private_apis import all_layers
from ..contracts import Tensors
from .network import Forward, Network

Result = TypeVar("Result")
_STOCK_CALL = keras.Layer.__call__


def without_interception() -> contextlib.AbstractContextManager[Any]:
    """For a network that runs within `intercepting_calls`, and is none of that block's business."""
    return mock.patch.object(keras.Layer, "__call__", _STOCK_CALL)


@contextlib.contextmanager
def intercepting_calls(before: Callable[[keras.Layer, tuple[Any, ...], dict[str, Any]], None]) -> Iterator[None]:
    """Calls `before(layer, arguments, keywords)` for each layer that the block calls itself, not through another."""
    call, free = keras.Layer.__call__, {threading.get_ident()}

    def intercepted(layer: keras.Layer, *arguments: Any, **keywords: Any) -> Any:
        if threading.get_ident() not in free:
            return call(layer, *arguments, **keywords)
        before(layer, arguments, keywords)
        free.clear()
        try:
            return call(layer, *arguments, **keywords)
        finally:
            free.add(threading.get_ident())

    with mock.patch.object(keras.Layer, "__call__", intercepted):
        yield


class _Holder(keras.Model):
    """Modules that are called within its `call` use the arrays that it was given."""

    def __init__(self, modules: list[keras.Layer]) -> None:
        super().__init__(name="modules")
        self.parts, self.built = modules, True
        self.work: Callable[[], None] | None = None

    def call(self, unused: tf.Tensor, training: bool | None = None) -> tf.Tensor:
        assert self.work
        self.work()
        return unused


class Modules(Network):
    """An array's name is its module's, a slash, and its name within that module."""

    def __init__(self, modules: Mapping[str, keras.Layer]) -> None:
        super().__init__(_Holder(list(modules.values())))
        self._layers = set(map(id, all_layers(self.model)))
        for name, module in modules.items():
            self._names |= {key: f"{name}/{own}" for key, own in Network(module)._names.items()}

    def owns(self, layer: keras.Layer) -> bool:
        return id(layer) in self._layers

    def run(self, work: Callable[[], Result], arrays: Tensors, seeds: tf.Tensor) -> tuple[Result, Forward]:
        """The result of `work`, in which the modules train with `arrays`, and their statistics and penalties."""
        if not self._layers:
            return work(), Forward(tf.zeros([0]), {}, [], tf.zeros([]))
        results = []

        def train_by_default(layer: keras.Layer, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
            if "training" not in inspect.signature(layer.call).bind_partial(*arguments).arguments:
                keywords.setdefault("training", self.owns(layer))

        def within_the_holder() -> None:
            with intercepting_calls(train_by_default):
                results.append(work())

        self.model.work = within_the_holder
        forward = self(arrays, tf.zeros([1]), seeds=seeds)
        return results[0], forward
