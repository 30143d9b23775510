"""What a loss may compute besides its inputs: the networks' outputs for other pixels, and gradients."""

import contextlib
from collections.abc import Iterator, Sequence

import tensorflow as tf

from ..base.errors import InputError


class Gradients:
    """`LossInputs.gradient`, both in a graph and when functions run eagerly."""

    def __init__(self) -> None:
        self._tape = tf.GradientTape(persistent=True) if tf.executing_eagerly() else None
        self._originals: list[tuple[tf.Tensor, tf.Tensor]] = []

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        with self._tape or contextlib.nullcontext():
            yield

    def watch(self, pixels: tf.Tensor) -> None:
        if self._tape:
            self._tape.watch(pixels)

    def copy_for_loss(self, original: tf.Tensor, leading: Sequence[int]) -> tf.Tensor:
        """As float32 [examples, views, ...]. The logits do not follow from that copy, so its original is noted."""
        copy = tf.reshape(tf.cast(original, tf.float32), [*leading, *original.shape[1:]])
        self._originals.append((copy, original))
        return copy

    def __call__(self, values: tf.Tensor, by: tf.Tensor) -> tf.Tensor:
        source = next((original for copy, original in self._originals if copy is by), by)
        found = self._tape.gradient(values, source) if self._tape else tf.gradients(values, source)[0]
        if found is None:
            raise InputError(
                "the loss asks for the gradient of values by a tensor that they do not depend on. Give the very "
                "features or pixels that they came from. For the teacher's gradient, call batch.run_teacher."
            )
        return tf.reshape(tf.cast(tf.convert_to_tensor(found), tf.float32), by.shape)


def check_pixels(pixels: tf.Tensor, image_shape: Sequence[int]) -> None:
    if pixels.shape.rank != 5 or tuple(pixels.shape[2:]) != tuple(image_shape):
        raise InputError(
            f"it runs a network on pixels of the shape {pixels.shape}. Give [examples, views, "
            f"{', '.join(map(str, image_shape))}], like batch.views."
        )
