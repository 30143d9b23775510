"""What is minimised on one micro-batch: the student, the teacher and the loss, put together."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from ..base.files import Arrays
from ..base.scopes import part
from ..contracts import (
    Dataset,
    Loss,
    LossInputs,
    MicroBatchDraws,
    Plan,
    StudentOutputs,
    Teacher,
    TeacherOutputs,
    Tensors,
)
from ..nets.kernels import stock_kernels
from ..nets.modules import Modules, intercepting_calls, without_interception
from ..nets.network import Forward, Network
from ..nets.resizing import resizer
from .further_passes import Gradients
from .loss_checks import LABELLED_SHARE, check_modules, check_state, check_unlabelled, tried_terms
from .proposals import Proposals
from .rehearsal import Rehearsal

# Between the seeds of the student's random layers in one pass of a loss and in its next.
SEED_STRIDE = 1_000_003


class Trained(NamedTuple):
    """What a pass reads of the state."""

    # The student's, then the loss's.
    weights: Tensors
    statistics: Tensors
    loss_statistics: Tensors
    recall: Callable[[str, tf.Tensor], tf.Tensor]
    teacher_weights: Callable[[], Tensors]


class MicroBatch(NamedTuple):
    # [examples * views, height, width, channels], as bytes or floats
    images: tf.Tensor
    # The same for the teacher, or empty if it sees the student's.
    teacher_images: tf.Tensor
    labels: tf.Tensor
    stored: tf.Tensor
    # Its number in the whole run.
    number: tf.Tensor
    # For the random layers of the student, then for those of the loss's modules.
    seeds: tf.Tensor
    indices: tf.Tensor


class Outcome(NamedTuple):
    # The micro-batch's mean of each, with "loss" among them.
    metrics: dict[str, tf.Tensor]
    # The very tensors that the loss is made of.
    terms: dict[str, tf.Tensor]
    # What it proposes: the student's statistics, the loss's, and its examples' rows of each table of memory.
    statistics: Tensors
    loss_statistics: Tensors
    rows: Tensors


@dataclass(eq=False)
class Objective:
    """Making one tries the loss on zeros, which builds its modules, names its terms and finds faults early."""

    network: Network
    loss: Loss
    teacher: Teacher | None
    plan: Plan
    examples: int
    # At the size that the student trains on.
    dataset: Dataset
    has_unlabelled: bool

    def __post_init__(self) -> None:
        check_state(self.loss, len(self.dataset.train))
        rehearsal = Rehearsal(self.network, self.loss, self.teacher, self.dataset)
        called, zeros = list[keras.Layer](), rehearsal.inputs(self.examples, self.plan.views)
        with keras.StatelessScope(), intercepting_calls(lambda layer, *_: called.append(layer)):
            terms = tried_terms(self.loss, zeros)
        # Our faster kernels have first derivatives only, and some have none by the pixels.
        self._kernels: Callable[[], Any] = stock_kernels if rehearsal.has_gone_further else contextlib.nullcontext
        self.metric_names = list(dict.fromkeys(["loss", "accuracy", *terms, "regularisation"]))
        if self.has_unlabelled and not self.loss.labels_only:
            check_unlabelled(self.loss, zeros)
            self.metric_names.append(LABELLED_SHARE)
        self.modules = Modules(self.loss.modules)
        check_modules(self.loss, self.modules, self.network, called)
        self.loss_weights = _as_float32(self.loss.weights) | self.modules.weights()
        self.loss_statistics = _as_float32(self.loss.statistics) | self.modules.statistics()

    @property
    def weight_names(self) -> list[str]:
        return [*self.network.weight_names, *(f"loss/{name}" for name in self.loss_weights)]

    def constrained(self, weights: Tensors) -> Tensors:
        """Under the constraints of the student's layers and of the loss's."""
        own, rest = _cut(weights, len(self.network.weight_names))
        plain, of_modules = _cut(rest, len(self.loss.weights))
        return [*self.network.constrained(own), *plain, *self.modules.constrained(of_modules)]

    @property
    def seed_count(self) -> int:
        return self.network.seed_count + self.modules.seed_count

    @property
    def micro_batches(self) -> int:
        """In a step, over all replicas."""
        return self.plan.batch_size // self.examples

    @property
    def scales_loss(self) -> bool:
        return self.plan.precision == "float16"

    def teach(self, weights: Tensors, batch: MicroBatch, features: Sequence[str]) -> TeacherOutputs:
        if self.teacher is None:
            return TeacherOutputs(tf.zeros([self.examples, self.plan.views, self.dataset.classes, 0]))
        images = tf.cast(batch.teacher_images if batch.teacher_images.shape[0] else batch.images, tf.float32)
        with part("teacher"):
            views = tf.reshape(images, [self.examples, self.plan.views, *images.shape[1:]])
            return self.teacher.predict(weights, views, batch.stored, features)

    def __call__(self, state: Trained, batch: MicroBatch, teacher: TeacherOutputs, epoch: tf.Tensor) -> Outcome:
        loss, gradients = self.loss, Gradients()
        model_weights, loss_weights = _cut(state.weights, len(state.weights) - len(self.loss_weights))
        own_weights, module_weights = _cut(loss_weights, len(loss.weights))
        own_statistics, module_statistics = _cut(state.loss_statistics, len(loss.statistics))
        own = dict(zip(loss.statistics, own_statistics, strict=True))
        own |= {name: state.recall(name, batch.indices) for name in loss.memory}
        proposals, passes = Proposals(own, "the loss"), list[Forward]()

        def run_student(pixels: tf.Tensor, training: bool = True) -> StudentOutputs:
            gradients.watch(pixels)
            seeds = batch.seeds[: self.network.seed_count]
            seeds = seeds + np.array([len(passes) * SEED_STRIDE, 0]) if passes else seeds
            passes.append(forward := self._student([*model_weights, *state.statistics], pixels, training, seeds))
            return StudentOutputs(forward.logits, forward.features)

        def run_teacher(pixels: tf.Tensor) -> TeacherOutputs:
            gradients.watch(pixels)
            return self._teacher(state.teacher_weights(), pixels, batch)

        views = tf.reshape(tf.cast(batch.images, tf.float32), [self.examples, self.plan.views, *batch.images.shape[1:]])
        with gradients.recording():
            student = run_student(views)
            inputs = LossInputs(
                logits=student.logits,
                labels=batch.labels,
                features=student.features,
                teacher=teacher,
                weights=dict(zip(loss.weights, own_weights, strict=True)),
                epoch=epoch,
                indices=tf.cast(batch.indices, tf.int32),
                views=views,
                draws=MicroBatchDraws(self.plan.seed, batch.number, self.examples),
                state=own,
                propose=proposals.propose,
                recall=state.recall,
                run_student=run_student,
                run_teacher=run_teacher,
                gradient=gradients,
            )
            with part("loss"):
                arrays, seeds = [*module_weights, *module_statistics], batch.seeds[self.network.seed_count :]
                terms, modules = self.modules.run(lambda: loss.terms(inputs), arrays, seeds)
        metrics = {name: tf.reduce_mean(tf.cast(term, tf.float32)) for name, term in terms.items()}
        # Under a mix, a prediction earns its class's share of the label.
        predictions = tf.one_hot(tf.argmax(inputs.logits, -1), self.dataset.classes)
        metrics["accuracy"] = tf.reduce_mean(tf.reduce_sum(predictions * batch.labels[:, None], -1))
        metrics[LABELLED_SHARE] = tf.reduce_sum(batch.labels) / self.examples
        metrics["regularisation"] = passes[0].regularisation + modules.regularisation
        metrics["loss"] += metrics["regularisation"]
        proposed, rows = _cut(list(proposals.values.values()), len(loss.statistics))
        return Outcome(metrics, {**metrics, **terms}, passes[0].statistics, [*proposed, *modules.statistics], rows)

    def _student(self, arrays: Tensors, pixels: tf.Tensor, training: bool, seeds: tf.Tensor) -> Forward:
        images, features = _as_images(pixels), self.loss.student_features
        with part("model"), without_interception(), self._kernels():
            return self.network(
                arrays,
                images,
                training=training,
                precision=self.plan.precision,
                features=features,
                seeds=seeds,
                leading=pixels.shape[:2],
            )

    def _teacher(self, weights: Tensors, pixels: tf.Tensor, batch: MicroBatch) -> TeacherOutputs:
        assert self.teacher
        images = _as_images(pixels)
        if batch.teacher_images.shape[0]:
            images = resizer(tuple(images.shape[1:]), tuple(batch.teacher_images.shape[1:]))(images)
        views = tf.reshape(images, [*pixels.shape[:2], *images.shape[1:]])
        with part("teacher"), without_interception(), self._kernels():
            return self.teacher.predict(weights, views, tf.zeros([views.shape[0], 0]), self.loss.teacher_features)


def _as_images(pixels: tf.Tensor) -> tf.Tensor:
    return tf.reshape(tf.cast(pixels, tf.float32), [-1, *pixels.shape[2:]])


def _cut(values: Tensors, count: int) -> tuple[Tensors, Tensors]:
    return values[:count], values[count:]


def _as_float32(arrays: Mapping[str, np.ndarray]) -> Arrays:
    return {name: np.asarray(value, np.float32) for name, value in arrays.items()}
