"""The contracts of samplers, augmentations and mixes."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from .draws import Draws

# From an epoch's number and a generator that is seeded for it to rows of the training split, in their order and with
# any repeats. An epoch has a fixed length: it calls again while it has too few rows, and drops those beyond its end.
# With a third parameter called `memory`, it also gets the loss's tables by name, as they were when the epoch began.
Sampler = Callable[..., np.ndarray]
# From images, their partners' images and draws to the blends and each image's own share [n] of its label.
Mix = Callable[[tf.Tensor, tf.Tensor, Draws], tuple[tf.Tensor, tf.Tensor]]


@dataclass(frozen=True)
class Augmentation:
    """`apply` turns images [n, height, width, channels] into float32 views of that shape, on the 0 to 255 scale.

    It receives an array's pixels in their own type, and the centre crops of image files as whole values in float32.
    With `decodes`, the files come as strings [n]. Views that are uint8, or a cast of it, reach the device as bytes.
    Evaluation and banks never use it: they see stored pixels as they are, and a centre crop of encoded images.
    """

    apply: Callable[[tf.Tensor, Draws], tf.Tensor]
    decodes: bool = False
    # If the teacher is to see other views than the student. It gets the same draws.
    for_teacher: "Augmentation | None" = None


def as_bytes(images: tf.Tensor, *sources: tf.Tensor) -> tf.Tensor:
    """The `images` as uint8 if all the `sources` that they were made from have 8 bits, and otherwise as they are.

    It rounds halves up, and clips to 0 to 255. Without sources, it changes no value: only images that have 8 bits
    themselves become uint8. Those that count as 8 bits are image files, uint8, and a traced cast of uint8 to float32.
    """
    if any(_before_cast(each).dtype not in (tf.uint8, tf.string) for each in sources):
        return images
    images = _before_cast(images)
    if images.dtype == tf.uint8 or not sources:
        return images
    # This clips, rounds and casts in one pass.
    return tf.bitcast(tf.quantization.quantize(tf.cast(images, tf.float32), 0.0, 255.0, tf.quint8).output, tf.uint8)


def _before_cast(images: tf.Tensor) -> tf.Tensor:
    is_cast = tf.is_symbolic_tensor(images) and images.op.type == "Cast" and images.dtype == tf.float32
    return images.op.inputs[0] if is_cast and images.op.inputs[0].dtype == tf.uint8 else images
