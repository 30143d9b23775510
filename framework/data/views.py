"""From a batch's images to the views of the student and of the teacher."""

import dataclasses
import functools
from collections.abc import Callable

import tensorflow as tf

from ..base.errors import InputError
from ..base.scopes import part
from ..contracts import Augmentation, Dataset, Draws, Mix
from ..contracts.views import as_bytes
from ..nets.resizing import resizer
from .images import as_evaluated

# Pixels that vary less than this, such as values from 0 to 16, would lose too much by rounding.
MIN_DEVIATION_OF_BYTES = 16


class Sizes:
    """The dataset as the `student` trains on it, as the `teacher` sees it, and as views are `cut` for both."""

    def __init__(self, dataset: Dataset, train_size: int, teacher_size: int) -> None:
        self.student = _at_size(dataset, train_size)
        self.teacher = _at_size(dataset, teacher_size) if teacher_size else self.student
        larger = max(self.student, self.teacher, key=lambda each: each.image_shape)
        self.cut = larger if dataset.train.encoded else dataset


class Views:
    """Both networks' views come from one cut, so they show the same part of an image under any augmentation."""

    def __init__(self, sizes: Sizes, augmentation: Augmentation, mix: Mix | None, has_teacher: bool) -> None:
        self._sizes, self._cut, self._own, self._mix = sizes, sizes.cut, augmentation, mix
        self._theirs = (augmentation.for_teacher or augmentation) if has_teacher else None
        self.are_shared = not has_teacher or (not augmentation.for_teacher and sizes.teacher is sizes.student)
        self._resizers = [
            resizer(sizes.cut.image_shape, each.image_shape, keep_bytes=True) for each in (sizes.student, sizes.teacher)
        ]

    def __call__(
        self,
        images: tf.Tensor,
        for_each_view: Callable[[tf.Tensor], tf.Tensor],
        partners: Callable[[tf.Tensor], tf.Tensor],
        draws: Callable[[], tuple[Draws, Draws]],
    ) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor | None]:
        """The student's views, the teacher's, and under a mix each view's own share of its label.

        Views are uint8 where the augmentation and the mix end in bytes, and float32 otherwise.
        """
        # TensorFlow would decode them even if nothing used the result.
        pixels = functools.cache(lambda: self._pixels(images))

        def made_by(augmentation: Augmentation) -> tuple[tf.Tensor, tf.Tensor | None]:
            given = _rearranged(for_each_view, images if self._takes_files(augmentation, images) else pixels())
            own_draws, mix_draws = draws()
            shape = (given.shape[0], *self._cut.image_shape)
            with part("augmentation"):
                views = _shaped(augmentation.apply(given, own_draws), shape, "views")
            if not self._mix:
                return views, None
            views = tf.cast(views, tf.float32)
            others = _rearranged(partners, views)
            with part("mix"):
                blends, shares = self._mix(views, others, mix_draws)
            return _shaped(blends, shape, "blends"), tf.cast(_shaped(shares, shape[:1], "shares"), tf.float32)

        own, shares = made_by(self._own)
        theirs = made_by(self._theirs)[0] if self._theirs and self._theirs is not self._own else own
        return self._resizers[0](own), self._resizers[1](theirs), shares

    def without_teacher(self) -> "Views":
        return Views(self._sizes, self._own, self._mix, has_teacher=False)

    def of_teacher(self, images: tf.Tensor, draws: Draws) -> tf.Tensor:
        """Its unmixed views alone, as float32."""
        augmentation = self._own.for_teacher or self._own
        given = images if self._takes_files(augmentation, images) else self._pixels(images)
        views = _shaped(augmentation.apply(given, draws), (images.shape[0], *self._cut.image_shape), "views")
        return tf.cast(self._resizers[1](views), tf.float32)

    def _takes_files(self, augmentation: Augmentation, images: tf.Tensor) -> bool:
        return augmentation.decodes and images.dtype == tf.string

    def _pixels(self, images: tf.Tensor) -> tf.Tensor:
        if images.dtype == tf.uint8 and max(self._cut.deviation) < MIN_DEVIATION_OF_BYTES:
            return tf.identity(tf.cast(images, tf.float32))  # A bare cast would still count as bytes.
        return as_evaluated(self._cut, images, rounded=True)


def _at_size(dataset: Dataset, side: int) -> Dataset:
    """With this shorter side, and the same proportions."""
    height, width, channels = dataset.image_shape
    if side in (0, min(height, width)):
        return dataset
    shape = (round(height * side / min(height, width)), round(width * side / min(height, width)), channels)
    return dataclasses.replace(dataset, image_shape=shape, whole_size=(height, width))


def _rearranged(rearrange: Callable[[tf.Tensor], tf.Tensor], images: tf.Tensor) -> tf.Tensor:
    """A cast from bytes stays the last operation, where `as_bytes` finds it."""
    return tf.cast(rearrange(as_bytes(images)), images.dtype)


def _shaped(values: tf.Tensor, shape: tuple[int, ...], title: str) -> tf.Tensor:
    """What a plugin has returned, as bytes if it came from those, and otherwise as float32."""
    values = as_bytes(tf.cast(values, tf.float32))
    if not values.shape.is_compatible_with(shape):
        raise InputError(f"the {title} have the shape {values.shape}. Return them as {shape}.")
    return tf.ensure_shape(values, shape)
