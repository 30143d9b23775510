from collections.abc import Sequence
from typing import Annotated

import keras
import numpy as np
import tensorflow as tf

from framework import (
    Dataset,
    Incidental,
    InputError,
    Plan,
    Source,
    Teacher,
    TeacherNetwork,
    TeacherOutputs,
    Tensors,
    Vetting,
    digest,
    register,
)


@register("teacher", "online")
class Online(Teacher):
    """Frozen networks that see the student's views: run folders, weight files or hf:// names.

    A network for another image size sees the views resized. Its classes are matched to the dataset's by name, unless
    `classes` lists, for each of the dataset's, the teacher's number or name. `scan` refuses a wrong teacher,
    and puts the best first.
    """

    def __init__(
        self,
        dataset: Dataset,
        plan: Plan,
        *,
        sources: tuple[Source, ...],
        classes: tuple[int | str, ...] = (),
        scan: Annotated[bool, Incidental()] = True,
    ) -> None:
        if not sources:
            raise InputError("teacher.sources is empty. List at least one run folder or weight file.")
        self._teachers = [TeacherNetwork(source, dataset, classes) for source in sources]
        self._precision, self.count = plan.precision, len(sources)
        self.fingerprint = digest([teacher.fingerprint for teacher in self._teachers])
        self.weights = [array for teacher in self._teachers for array in teacher.network.arrays().values()]
        self.trained_on = np.concatenate([teacher.trained_on for teacher in self._teachers])
        if scan:
            objections = [teacher.objection for teacher in self._teachers if teacher.objection]
            self.vetting = Vetting([each.title for each in self._teachers], sees_images=True, objections=objections)

    def keras_models(self) -> list[keras.Model]:
        return [teacher.keras_model() for teacher in self._teachers]

    def feature_shapes(self, name: str) -> list[tuple[int, ...]]:
        return [teacher.feature_shape(name) for teacher in self._teachers]

    def predict(self, weights: Tensors, views: tf.Tensor, stored: tf.Tensor, features: Sequence[str]) -> TeacherOutputs:
        images, remaining, passes = tf.reshape(views, [-1, *views.shape[2:]]), iter(weights), []
        for teacher in self._teachers:
            arrays = [next(remaining) for _ in teacher.network.model.weights]
            passes.append(teacher(arrays, images, precision=self._precision, features=features))

        def by_example(values: tf.Tensor) -> tf.Tensor:
            return tf.reshape(values, [*views.shape[:2], *values.shape[1:]])

        return TeacherOutputs(
            tf.stack([by_example(forward.logits) for forward in passes], -1),
            {name: [by_example(forward.features[name]) for forward in passes] for name in features},
        )
