"""Batch norm's statistics, estimated for given weights from training images, with dropout off."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any
from unittest import mock

import keras
import numpy as np
import tensorflow as tf

from ..base.files import Arrays
from ..base.private_apis import all_layers, in_modes, thawed
from ..nets.network import Network

MIN_BATCHES, MIN_IMAGES = 16, 1024
# Moving averages serve while they look back no further than this, and hold no more than this share of their start.
MAX_MOMENTUM, MAX_SHARE_OF_START = 0.9, 1e-3


class Estimator:
    """A frozen batch norm keeps its statistics unless `frozen_too`, as after channels before it have been cut."""

    def __init__(self, network: Network, frozen_too: bool = False) -> None:
        self._network, self._frozen_too = network, frozen_too
        self._norms = [each for each in _batch_norms(network.model) if each.trainable or frozen_too]
        self._forward = tf.function(self._statistics_of, autograph=False)

    def are_stale(self, steps: int) -> bool:
        """Whether the moving averages, after this many updates, belong to other weights or to other activations."""
        slowest = max((each.momentum for each in self._norms), default=0)
        return self._network.seed_count > 0 or slowest > MAX_MOMENTUM or slowest**steps > MAX_SHARE_OF_START

    def __call__(self, arrays: Arrays, batches: Iterable[tf.Tensor]) -> Arrays:
        """Those of the `arrays` that change: the means of the statistics of the first few `batches` of images."""
        if not self._norms:
            return {}
        tensors, names = list(map(tf.constant, arrays.values())), list(arrays)[len(self._network.weight_names) :]
        totals = [np.zeros(arrays[name].shape) for name in names]
        for count, images in enumerate(batches, 1):
            totals = [total + each.numpy() for total, each in zip(totals, self._forward(tensors, images), strict=True)]
            if count >= MIN_BATCHES and count * len(images) >= MIN_IMAGES:
                break
        means = ((total / count).astype(np.float32) for total in totals)
        return {name: mean for name, mean in zip(names, means, strict=True) if not np.array_equal(mean, arrays[name])}

    def _statistics_of(self, arrays: list[tf.Tensor], images: tf.Tensor) -> list[tf.Tensor]:
        with self._on_this_batch_alone():
            return self._network(arrays, images, training=True).statistics

    @contextlib.contextmanager
    def _on_this_batch_alone(self) -> Iterator[None]:
        random = (each for each in all_layers(self._network.model) if len(each.variables) > len(each.weights))
        modes = {id(each): False for each in random if not _batch_norms(each)}
        modes |= {id(each): True for each in self._norms if self._frozen_too}
        with contextlib.ExitStack() as undo, in_modes(modes):
            for layer in self._norms:
                undo.enter_context(mock.patch.object(layer, "momentum", 0.0))
                undo.enter_context(thawed(layer))
            yield


def _batch_norms(layer: keras.Layer) -> list[Any]:
    return [each for each in all_layers(layer) if isinstance(each, keras.layers.BatchNormalization)]
