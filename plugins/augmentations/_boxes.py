"""Random rectangles, for cutout and CutMix."""

import tensorflow as tf

from framework import Draws


def random_boxes(images: tf.Tensor, extents: tf.Tensor, draws: Draws) -> tf.Tensor:
    """A mask [n, height, width, 1] of boxes with `extents` [n, 2], each centred on any pixel and cut at the edges."""
    spans = []
    for axis, size in enumerate(images.shape[1:3]):
        extent = extents[:, axis, None]
        from_start = tf.range(size) - (draws.integers(1, below=size) - extent // 2)
        spans.append((from_start >= 0) & (from_start < extent))
    return spans[0][:, :, None, None] & spans[1][:, None, :, None]
