"""Random numbers that depend on an image and its visit, and so are the same in any batch, dataset and seed."""

import math
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from framework import Draws


class ReplayedDraws(Draws):
    """TensorFlow's generators take one seed a call, so each image's numbers are hashed from its own, by SplitMix64."""

    def __init__(
        self, checksums: tf.Tensor, visits: tf.Tensor, indices: Callable[[], tf.Tensor], calls: int = 0
    ) -> None:
        """`indices` is called only if an augmentation asks for the examples' places in the dataset."""
        self._checksums, self.visits, self._indices, self._calls = checksums, visits, indices, calls
        self._keys = _stream(_stream(_number(0), checksums), visits)

    @property
    def indices(self) -> tf.Tensor:  # type: ignore[override]
        return self._indices()

    def uniform(self, *shape: int, low: float = 0.0, high: float = 1.0) -> tf.Tensor:
        # Odd multiples of 2^-24, which are exact and never 0 or 1.
        return low + (high - low) * (tf.cast(self._bits(shape, 23) * 2 + 1, tf.float32) / 2**24)

    def integers(self, *shape: int, below: int) -> tf.Tensor:
        return tf.cast(self._bits(shape, 63) % tf.cast(below, tf.int64), tf.int32)

    def normal(self, *shape: int) -> tf.Tensor:
        return tf.sqrt(-2 * tf.math.log(self.uniform(*shape))) * tf.cos(self.uniform(*shape, high=2 * np.pi))

    def beta(self, alpha: float) -> tf.Tensor:
        def pair_of(seed: tf.Tensor) -> tf.Tensor:
            return tf.random.stateless_gamma([2], seed, np.float64(alpha), dtype=tf.float64)

        pairs = tf.map_fn(pair_of, self.seeds(), fn_output_signature=tf.float64)
        return tf.cast(pairs[:, 0] / tf.reduce_sum(pairs, 1), tf.float32)

    def subset(self, images: np.ndarray) -> Draws:
        checksums, visits = (tf.gather(each, images) for each in (self._checksums, self.visits))
        return ReplayedDraws(checksums, visits, lambda: tf.gather(self.indices, images), self._calls)

    def _bits(self, shape: tuple[int, ...], count: int) -> tf.Tensor:
        self._calls += 1
        values = _stream(_stream(self._keys, self._calls)[:, None], np.arange(math.prod(shape)))
        return tf.reshape(tf.cast(tf.bitwise.right_shift(values, _number(64 - count)), tf.int64), [-1, *shape])


def _stream(keys: tf.Tensor, places: tf.Tensor | np.ndarray | int) -> tf.Tensor:
    """The outputs at these places of the generators with these seeds."""
    state = keys + tf.cast(places + 1, tf.uint64) * _number(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        state = tf.bitwise.bitwise_xor(state, tf.bitwise.right_shift(state, _number(shift))) * _number(factor)
    return state


def _number(value: int) -> tf.Tensor:
    return tf.constant(np.uint64(value))
