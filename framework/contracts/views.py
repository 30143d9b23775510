"""The contracts of samplers, augmentations and mixes."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from .draws import Draws

# From an epoch's number and a generator that is seeded for it to rows of the training split, in their order and with
# any repeats. An epoch has a fixed length: it calls again while it has too few rows, and drops those beyond its end.
Sampler = Callable[[int, np.random.RandomState], np.ndarray]
# From images, their partners' images and draws to the blends and each image's own share [n] of its label.
Mix = Callable[[tf.Tensor, tf.Tensor, Draws], tuple[tf.Tensor, tf.Tensor]]


@dataclass(frozen=True)
class Augmentation:
    """`apply` turns images [n, height, width, channels] into float32 views of that shape, on the 0 to 255 scale.

    It receives pixels in the dataset's own type. With `decodes`, an encoded split's images come as strings [n].
    Evaluation and banks never use it: they see stored pixels as they are, and a centre crop of encoded images.
    """

    apply: Callable[[tf.Tensor, Draws], tf.Tensor]
    decodes: bool = False
    # If the teacher is to see other views than the student. It gets the same draws.
    for_teacher: "Augmentation | None" = None
