from collections.abc import Sequence
from typing import Annotated, Literal

import keras
import numpy as np
import tensorflow as tf

from framework import (
    HEADLESS,
    Dataset,
    Incidental,
    InputError,
    Plan,
    Rows,
    Source,
    Teacher,
    TeacherNetwork,
    TeacherOutputs,
    Tensors,
    Vetting,
    digest,
    load_network,
    register,
)

from ._probe import HEAD, fit_head, with_empty_head

ImageSize = int | Literal["nearest", "test", "train"]


@register("teacher", "online")
class Online(Teacher):
    """Frozen networks that see the student's views: run folders, weight files or hf:// names.

    A network for another image size sees the views resized. Its classes are matched to the dataset's by name, unless
    `classes` lists, for each of the dataset's, the teacher's number or name. `scan` refuses a wrong teacher,
    and puts the best first. A network without a classifier gets a linear probe. `image_size` is the side at which a
    hub model is run. By default it is the nearest to the views' between those of the model's training and its test.
    """

    def __init__(
        self,
        dataset: Dataset,
        plan: Plan,
        rows: Rows,
        *,
        sources: tuple[Source, ...],
        classes: tuple[int | str, ...] = (),
        image_size: ImageSize = "nearest",
        scan: Annotated[bool, Incidental()] = True,
    ) -> None:
        if not sources:
            raise InputError("teacher.sources is empty. List at least one run folder or weight file.")
        self._teachers, self._precision, self.count = list[TeacherNetwork](), plan.precision, len(sources)
        # By a teacher's number, the kernel and the bias of its probe.
        self.probes: dict[int, list[np.ndarray]] = {}
        labelled, fitted_on = dataset.train.labelled(rows.train), []
        sizing = {"nearest_to": min(dataset.image_shape[:2])} if image_size == "nearest" else {"image_size": image_size}
        for number, source in enumerate(sources):
            is_of_the_hub = str(source).startswith("hf://") or str(source).endswith("config.json")
            model = load_network(source, options=sizing if is_of_the_hub else None)
            if not model.name.endswith(HEADLESS):
                self._teachers.append(TeacherNetwork(model, dataset, classes))
                continue
            self._teachers.append(TeacherNetwork(with_empty_head(model, dataset), dataset))
            self.has_logits = len(np.unique(dataset.train.labels[labelled])) > 1
            fitted_on += [fit_head(self._teachers[-1], dataset, labelled)] if self.has_logits else []
            self.probes[number] = self._teachers[-1].network.model.get_layer(HEAD).get_weights()
        self.fingerprint = digest([teacher.fingerprint for teacher in self._teachers], *fitted_on)
        self.weights = [array for teacher in self._teachers for array in teacher.network.arrays().values()]
        self.trained_on = np.concatenate([teacher.trained_on for teacher in self._teachers])
        if scan and self.has_logits:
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
