"""A micro-batch of zeros, on which a loss is tried before training."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from ..base.errors import InputError
from ..contracts import Dataset, Loss, LossInputs, MicroBatchDraws, Replaying, StudentOutputs, Teacher, TeacherOutputs
from ..nets.network import Network
from .further_passes import check_pixels
from .loss_checks import NoLogits, NoTeacher
from .proposals import Declared, Proposals


class Rehearsal:
    """No network runs. Their outputs are zeros that depend on the pixels, so a loss's own tape finds a gradient."""

    def __init__(self, student: Network, loss: Loss, teacher: Teacher | None, dataset: Dataset) -> None:
        self._student, self._loss, self._teacher, self._dataset = student, loss, teacher, dataset
        # Whether the loss has taken a gradient or run a network itself.
        self.has_gone_further = False

    def inputs(self, examples: int, views: int) -> LossInputs:
        loss, indices = self._loss, tf.zeros([examples], tf.int32)
        pixels = tf.zeros([examples, views, *self._dataset.image_shape])
        state = _as_tensors(loss.statistics) | {name: self._recall(name, indices) for name in loss.memory}
        student = self._student_outputs(pixels)
        return LossInputs(
            logits=student.logits,
            labels=tf.one_hot(indices, self._dataset.classes),
            features=student.features,
            teacher=self._teacher_outputs(pixels),
            weights=Declared(_as_tensors(loss.weights), "Loss.weights"),
            epoch=tf.zeros([]),
            indices=indices,
            views=pixels,
            draws=MicroBatchDraws(0, 0, examples),
            state=Declared(state, "Loss.statistics or Loss.memory"),
            propose=Proposals(state, "the loss").propose,
            recall=self._recall,
            run_student=self._run_student,
            run_teacher=self._run_teacher,
            gradient=self._gradient,
        )

    def _recall(self, name: str, rows: tf.Tensor) -> tf.Tensor:
        return tf.constant(np.asarray(Declared(self._loss.memory, "Loss.memory")[name])[rows], tf.float32)

    def _gradient(self, values: tf.Tensor, by: tf.Tensor) -> tf.Tensor:
        self.has_gone_further = True
        return tf.zeros_like(by)

    def _run_student(self, pixels: tf.Tensor, training: bool = True) -> StudentOutputs:
        check_pixels(pixels, self._dataset.image_shape)
        self.has_gone_further = True
        return self._student_outputs(pixels)

    def _run_teacher(self, pixels: tf.Tensor) -> Any:
        check_pixels(pixels, self._dataset.image_shape)
        if not (teacher := self._teacher):
            raise InputError("it calls batch.run_teacher without asking for a teacher. Give it a parameter `teacher`.")
        if not teacher.sees_images or isinstance(teacher, Replaying):
            raise InputError(
                "it runs the teacher on new pixels, and this one has stored outputs. Set teacher.name=online."
            )
        self.has_gone_further = True
        return self._teacher_outputs(pixels)

    def _student_outputs(self, pixels: tf.Tensor) -> StudentOutputs:
        features = {name: _zeros(pixels, self._student.feature_shape(name)) for name in self._loss.student_features}
        logits = sum((_zeros(each, [self._dataset.classes]) for each in (pixels, *features.values())), 0.0)
        return StudentOutputs(logits, Declared(features, "Loss.student_features"))

    def _teacher_outputs(self, pixels: tf.Tensor) -> Any:
        if not (teacher := self._teacher):
            return NoTeacher()
        shapes = {name: teacher.feature_shapes(name) for name in self._loss.teacher_features}
        maps = {name: [_zeros(pixels, shape) for shape in each] for name, each in shapes.items()}
        sources = pixels, *(each for own in maps.values() for each in own)
        logits = tf.add_n([_zeros(each, [self._dataset.classes, teacher.count]) for each in sources])
        features = Declared(maps, "Loss.teacher_features")
        return TeacherOutputs(logits, features) if teacher.has_logits else NoLogits(features)


def _zeros(source: tf.Tensor, shape: Sequence[int]) -> tf.Tensor:
    """[examples, views, *shape], computed from `source`."""
    leading = source.shape[:2]
    nothing = tf.where(False, tf.reshape(source, [math.prod(source.shape)])[0], 0.0)
    return tf.zeros([*leading, *shape]) + nothing


def _as_tensors(arrays: Mapping[str, np.ndarray]) -> dict[str, tf.Tensor]:
    return {name: tf.constant(np.asarray(value, np.float32)) for name, value in arrays.items()}
