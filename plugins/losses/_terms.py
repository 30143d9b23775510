"""Pieces that several losses share. They work in log space, so extreme logits stay finite."""

import tensorflow as tf

from framework import LossInputs


def label_loss(batch: LossInputs, smoothing: float = 0.0) -> tf.Tensor:
    """Each example's cross-entropy, averaged over its views."""
    labels = batch.labels * (1 - smoothing) + smoothing / batch.labels.shape[-1]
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
