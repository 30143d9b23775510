"""Random numbers that depend on the seed, the step and an example's place in the batch, and on nothing else."""

import enum

import numpy as np
import tensorflow as tf


class Stream(enum.IntEnum):
    """The uses of a run's seed, which must not share numbers."""

    ORDER = 0
    AUGMENTATION = 1
    MIX = 2
    LAYERS = 3
    LOSS = 4
    KEPT_LABELS = 5
    LABEL_NOISE = 6
    GRADIENT_HOOK = 7


def stream_key(seed: int, stream: Stream) -> int:
    """A well-mixed 62-bit number, so that neighbouring seeds share nothing."""
    return int(np.random.SeedSequence([seed, stream]).generate_state(1, np.uint64)[0] >> np.uint64(2))


class Draws:
    """Gives each image its own numbers: every method returns [images, *shape], and every call is independent.

    The numbers are drawn for all `total` places of the global batch and then picked by `places`, so an image gets
    the same ones whichever worker holds it. Call the methods outside `tf.map_fn` and `tf.while_loop`.

    An augmentation's also have two int64 values an image: its example's row in the training split, in `indices`, and
    epoch * views + view, in `visits`. Without a sampler, that is how many views of the example come before it.
    """

    def __init__(
        self,
        key: int,
        step: tf.Tensor | int,
        places: tf.Tensor | np.ndarray,
        total: int,
        indices: tf.Tensor | None = None,
        visits: tf.Tensor | None = None,
    ) -> None:
        self.indices, self.visits = indices, visits
        self._key, self._step, self._places, self._total = key, tf.cast(step, tf.int64), places, total
        self._calls = 0

    def uniform(self, *shape: int, low: float = 0.0, high: float = 1.0) -> tf.Tensor:
        return self._pick(tf.random.stateless_uniform([self._total, *shape], self._next_seed(), low, high))

    def integers(self, *shape: int, below: int) -> tf.Tensor:
        return self._pick(tf.random.stateless_uniform([self._total, *shape], self._next_seed(), 0, below, tf.int32))

    def normal(self, *shape: int) -> tf.Tensor:
        return self._pick(tf.random.stateless_normal([self._total, *shape], self._next_seed()))

    def beta(self, alpha: float) -> tf.Tensor:
        """One draw an image from Beta(alpha, alpha)."""
        # In float32 both gamma draws of a small alpha often underflow.
        pair = tf.random.stateless_gamma([self._total, 2], self._next_seed(), np.float64(alpha), dtype=tf.float64)
        return self._pick(tf.cast(pair[:, 0] / tf.reduce_sum(pair, 1), tf.float32))

    def seeds(self) -> tf.Tensor:
        """A seed [2] an image, for `tf.image.stateless_*` functions."""
        return self.integers(2, below=tf.int32.max)

    def subset(self, images: np.ndarray) -> "Draws":
        """For some of the images, by their places here, the numbers that they would get from the next calls here."""
        fields = (None if each is None else tf.gather(each, images) for each in (self.indices, self.visits))
        return Draws(self._key + self._calls, self._step, tf.gather(self._places, images), self._total, *fields)

    def _next_seed(self) -> tf.Tensor:
        self._calls += 1
        return tf.stack([tf.constant(self._key + self._calls, tf.int64), self._step])

    def _pick(self, values: tf.Tensor) -> tf.Tensor:
        return tf.gather(values, self._places)


class MicroBatchDraws(Draws):
    """A loss's draws, which are keyed by the micro-batch's number in the run.

    They are made from Philox's raw bits, on which XLA and TensorFlow's own kernels agree. Only `beta` differs.
    """

    def __init__(self, seed: int, number: tf.Tensor | int, examples: int, stream: Stream = Stream.LOSS) -> None:
        super().__init__(stream_key(seed, stream), number, np.arange(examples), examples)

    def uniform(self, *shape: int, low: float = 0.0, high: float = 1.0) -> tf.Tensor:
        # Odd multiples of 2^-24, which are exact and never 0 or 1.
        return low + (high - low) * (tf.cast(self._bits(shape) // 2**8 * 2 + 1, tf.float32) / 2**24)

    def integers(self, *shape: int, below: int) -> tf.Tensor:
        """`below` may also be a tensor that broadcasts to the result."""
        return tf.cast(self._bits(shape) % tf.cast(below, tf.int64), tf.int32)

    def normal(self, *shape: int) -> tf.Tensor:
        return tf.sqrt(-2 * tf.math.log(self.uniform(*shape))) * tf.cos(self.uniform(*shape, high=2 * np.pi))

    def _bits(self, shape: tuple[int, ...]) -> tf.Tensor:
        """31 for each value, as int64: a GPU leaves arithmetic on int32 to the host."""
        self._calls += 1
        bits = tf.raw_ops.StatelessRandomUniformFullIntV2(
            shape=[self._total, *shape],
            key=tf.cast([self._key + self._step], tf.uint64),
            counter=tf.constant([0, self._calls], tf.uint64),
            alg=tf.random.Algorithm.PHILOX.value,
            dtype=tf.int32,
        )
        return tf.bitwise.bitwise_and(tf.cast(bits, tf.int64), tf.int32.max)


class HookDraws:
    """A gradient hook's random numbers, in the very shape that is asked for. Each micro-batch and call has its own."""

    def __init__(self, seed: int, number: tf.Tensor | int) -> None:
        self._draws = MicroBatchDraws(seed, number, 1, Stream.GRADIENT_HOOK)

    def uniform(self, *shape: int, low: float = 0.0, high: float = 1.0) -> tf.Tensor:
        return self._draws.uniform(*shape, low=low, high=high)[0]

    def integers(self, *shape: int, below: int) -> tf.Tensor:
        return self._draws.integers(*shape, below=below)[0]

    def normal(self, *shape: int) -> tf.Tensor:
        return self._draws.normal(*shape)[0]
