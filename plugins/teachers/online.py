from collections.abc import Sequence
from typing import Annotated, Literal

import keras
import numpy as np
import tensorflow as tf

from framework import (
    Dataset,
    Incidental,
    InputError,
    Plan,
    Rows,
    Source,
    StoredNetwork,
    Teacher,
    TeacherNetwork,
    TeacherOutputs,
    Tensors,
    Vetting,
    digest,
    load_stored,
    log,
    network_digest,
    register,
)
from framework.internal import reader_of

from ..readers._prompts import text_model_of, text_vectors
from ._probe import HEAD, can_be_fitted, fit_head, with_empty_head
from ._zero_shot import texts_for

ImageSize = int | Literal["nearest", "views", "test"]


@register("teacher", "online")
class Online(Teacher):
    """Frozen networks that see the student's views: run folders, weight files or hf:// names.

    A network for another image size sees the views resized. Its classes are matched to the dataset's by name, unless
    `classes` lists, for each of the dataset's, the teacher's number or name. `scan` scores each teacher,
    refuses a wrong one and puts the best first. A network without a classifier gets a linear probe. `image_size` is a
    hub model's resolution: the views', its test resolution, or the views' clamped between its training and test ones.
    A model of images and texts classifies by `prompts` if those are set or labels are lacking, by default
    "a photo of a {}." and two like it.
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
        prompts: tuple[str, ...] = (),
        scan: Annotated[bool, Incidental()] = True,
    ) -> None:
        if not sources:
            raise InputError("teacher.sources is empty. List at least one run folder or weight file.")
        sizings = [_sizing(source, image_size, dataset) for source in sources]
        if image_size != "nearest" and not any(sizings):
            raise InputError(
                f"teacher.image_size is for hub models, and {sources[0]} runs at the size that it was stored for. Set "
                "teacher.image_size=nearest. To change that size, convert the model with --image_size."
            )
        networks = [load_stored(source, options=sizing) for source, sizing in zip(sources, sizings, strict=True)]
        self.adopt(networks, dataset, plan, rows, classes, scan, prompts)

    def adopt(
        self,
        networks: list[StoredNetwork],
        dataset: Dataset,
        plan: Plan,
        rows: Rows,
        classes: tuple[int | str, ...],
        scan: bool,
        prompts: Sequence[str] = (),
    ) -> None:
        if classes and not any(each.has_head for each in networks):
            raise InputError("teacher.classes picks a teacher's classes, and this one has none. Leave it out.")
        self._teachers, self._precision, self.count = list[TeacherNetwork](), plan.precision, len(networks)
        # The teachers' numbers, in the order in which their outputs are given.
        self._order: Sequence[int] = range(self.count)
        # By a teacher's number: the kernel and the bias of its probe or prompts, and a fingerprint of the rest.
        self.probes: dict[int, list[np.ndarray]] = {}
        self._bodies: dict[int, str] = {}
        labelled, unfitted = dataset.train.labelled(rows.train), [dict[int, np.ndarray]() for _ in networks]
        all_texts = []
        for number, stored in enumerate(networks):
            if stored.has_head:
                self._teachers.append(TeacherNetwork(stored, dataset, classes))
                continue
            text_model = text_model_of(stored.source) if prompts or not len(labelled) else None
            has_probe = not text_model and can_be_fitted(stored.source, dataset, labelled)
            text_model = None if has_probe else text_model or text_model_of(stored.source)
            self._teachers.append(
                teacher := TeacherNetwork(with_empty_head(stored, dataset, bool(text_model)), dataset)
            )
            self._bodies[number] = digest(network_digest(stored.model), teacher.image_shape, bool(text_model))
            head = teacher.network.model.get_layer(HEAD)
            if text_model:
                all_texts.append(texts := texts_for(dataset.class_names, prompts))
                log.info("%s classifies by prompts such as '%s'", stored.source, texts[0][0])
                head.kernel.assign(text_vectors(text_model, texts).T)
            elif has_probe:
                self.is_fitted, unfitted[number] = True, fit_head(teacher, self._bodies[number], dataset, labelled)
            else:
                self.has_logits = False
            self.probes[number] = head.get_weights()
        if prompts and not all_texts:
            raise InputError(
                f"teacher.prompts needs a model of transformers with a text tower, such as CLIP or SigLIP, and "
                f"{networks[0].source} is none. Give one by its hf:// name or its folder, or leave the prompts out."
            )
        # A probe follows from the run's own labels, which may follow its seed.
        self.fingerprint = digest([teacher.fingerprint for teacher in self._teachers], *all_texts)
        self.weights = [array for teacher in self._teachers for array in teacher.network.arrays().values()]
        self.trained_on = np.concatenate([teacher.trained_on for teacher in self._teachers])
        self.label_seed = next((each.label_seed for each in networks if each.label_seed is not None), None)
        self.objections = [objection for teacher in self._teachers for objection in teacher.objections]
        if scan and self.has_logits:
            titles = [each.title for each in self._teachers]
            self.vetting = Vetting(titles, sees_images=True, reorder=self._reorder, unfitted=unfitted)

    def _reorder(self, order: Sequence[int]) -> None:
        self._order, self.vetting = order, self.vetting and self.vetting.in_order(order)

    def keras_models(self) -> list[keras.Model]:
        return [self._teachers[number].keras_model() for number in self._order]

    def feature_shapes(self, name: str) -> list[tuple[int, ...]]:
        return [self._teachers[number].feature_shape(name) for number in self._order]

    def predict(self, weights: Tensors, views: tf.Tensor, stored: tf.Tensor, features: Sequence[str]) -> TeacherOutputs:
        images, remaining, passes = tf.reshape(views, [-1, *views.shape[2:]]), iter(weights), []
        for teacher in self._teachers:
            arrays = [next(remaining) for _ in teacher.network.model.weights]
            passes.append(
                teacher(arrays, images, precision=self._precision, features=features, leading=views.shape[:2])
            )
        return TeacherOutputs(
            tf.stack([passes[number].logits for number in self._order], -1),
            {name: [passes[number].features[name] for number in self._order] for name in features},
        )


def _sizing(source: Source, image_size: ImageSize, dataset: Dataset) -> dict[str, int | str]:
    """The options that make the source's reader give it at this size, if it can."""
    side, reader = min(dataset.image_shape[:2]), reader_of(source)
    if not reader or "nearest_to" not in reader.options:
        return {}
    if image_size == "nearest":
        return {"nearest_to": side}
    return {"image_size": side if image_size == "views" else image_size}
