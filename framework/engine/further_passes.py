"""What a loss may compute besides its inputs: the networks' outputs for other pixels, and gradients."""

import contextlib
from collections.abc import Iterator, Sequence

import tensorflow as tf

from ..base.errors import InputError


class Gradients:
    """`LossInputs.gradient`, both in a graph and when functions run eagerly."""

    def __init__(self) -> None:
        self._tape = tf.GradientTape(persistent=True) if tf.executing_eagerly() else None

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        with self._tape or contextlib.nullcontext():
            yield

    def watch(self, pixels: tf.Tensor) -> None:
        if self._tape:
            self._tape.watch(pixels)

    def __call__(self, values: tf.Tensor, by: tf.Tensor) -> tf.Tensor:
        found = self._tape.gradient(values, by) if self._tape else tf.gradients(values, by)[0]
        if found is None:
            raise InputError(
                "the loss asks for the gradient of values by a tensor that they do not depend on. Give the very "
                "features or pixels that they came from. For the teacher's gradient, call batch.run_teacher."
            )
        return tf.convert_to_tensor(found)


def check_pixels(pixels: tf.Tensor, image_shape: Sequence[int]) -> None:
    if pixels.shape.rank != 5 or tuple(pixels.shape[2:]) != tuple(image_shape):
        raise InputError(
            f"it runs a network on pixels of the shape {pixels.shape}. Give [examples, views, "
            f"{', '.join(map(str, image_shape))}], like batch.views."
        )
