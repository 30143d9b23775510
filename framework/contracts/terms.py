"""Pieces that many losses share. They work in log space, so extreme logits stay finite."""

from collections.abc import Callable

import numpy as np
import tensorflow as tf

from .losses import LossInputs


def label_loss(batch: LossInputs, smoothing: float = 0.0) -> tf.Tensor:
    """Each example's cross-entropy, averaged over its views. It is 0 for an unlabelled one."""
    labels = batch.labels * (1 - smoothing) + smoothing * tf.reduce_mean(batch.labels, -1, keepdims=True)
    return -tf.reduce_mean(tf.reduce_sum(labels[:, None] * tf.nn.log_softmax(batch.logits), -1), 1)


def divergence(teacher_logits: tf.Tensor, student_logits: tf.Tensor) -> tf.Tensor:
    """KL(softmax(teacher) || softmax(student)) along the last axis."""
    log_teacher, log_student = tf.nn.log_softmax(teacher_logits), tf.nn.log_softmax(student_logits)
    return tf.reduce_sum(tf.exp(log_teacher) * (log_teacher - log_student), -1)


def ensemble_logits(batch: LossInputs) -> tf.Tensor:
    """The mean of the teachers' logits, [examples, views, classes]."""
    return tf.reduce_mean(batch.teacher.logits, -1)


def resized_like(maps: tf.Tensor, student: tf.Tensor) -> tf.Tensor:
    """A teacher's maps [examples, views, height, width, channels], bilinearly at the student's height and width."""
    if maps.shape[2:-1] == student.shape[2:-1]:
        return maps
    resized = tf.image.resize(tf.reshape(maps, [-1, *maps.shape[2:]]), student.shape[2:4])
    return tf.reshape(resized, [*student.shape[:4], maps.shape[-1]])


def pooled_to(maps: tf.Tensor, height: int, width: int) -> tf.Tensor:
    """Maps [..., height, width, channels] averaged down to this size, as PyTorch's adaptive pooling does."""

    def windows(size: int, count: int) -> np.ndarray:
        places, starts = np.arange(size), np.arange(count)[:, None] * size
        inside = (places >= starts // count) & (places < -(-(starts + size) // count))
        return (inside / inside.sum(1, keepdims=True)).astype(np.float32)

    if tuple(maps.shape[-3:-1]) == (height, width):
        return maps
    rows = tf.einsum("yh,...hwc->...ywc", windows(maps.shape[-3], height), maps)
    return tf.einsum("xw,...ywc->...yxc", windows(maps.shape[-2], width), rows)


def on_views(module: Callable[[tf.Tensor], tf.Tensor], values: tf.Tensor) -> tf.Tensor:
    """Calls a module that takes [images, ...] on `values` [examples, views, ...], and gives [examples, views, ...]."""
    outputs = module(tf.reshape(values, [-1, *values.shape[2:]]))
    return tf.reshape(outputs, [*values.shape[:2], *outputs.shape[1:]])
