"""Whether a loss keeps its contract, found by trying it once before training."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from ..base.errors import InputError
from ..contracts import Loss, LossInputs, TeacherOutputs
from ..nets.modules import Modules
from ..nets.network import Network

# What the update adds to the objective's metrics.
UPDATE_METRICS = ("learning_rate", "loss_scale", "skipped", "updates")
LABELLED_SHARE = "labelled_share"
# Keys of a train line that are the engine's to fill.
RESERVED_NAMES = (
    *("step", "epoch", "split", "accuracy", "regularisation", "replicas", "examples_per_second", "input_wait"),
    *UPDATE_METRICS,
    LABELLED_SHARE,
)


def check_state(loss: Loss, examples: int) -> None:
    if twice := loss.statistics.keys() & loss.memory.keys():
        raise InputError(f"the loss has both a statistic and a memory called '{min(twice)}'. Rename one.")
    for name, value in loss.statistics.items():
        if not np.isfinite(value).all():
            raise InputError(
                f"the loss's statistic '{name}' does not start finite. Start it near the values it will have."
            )
    for name, table in loss.memory.items():
        if np.shape(table)[:1] != (examples,):
            raise InputError(
                f"the loss's memory '{name}' has the shape {np.shape(table)}. Give it len(dataset.train) rows, "
                f"which is {examples}: examples keep their numbers under a holdout."
            )


def tried_terms(loss: Loss, zeros: LossInputs) -> Mapping[str, tf.Tensor]:
    try:
        terms, examples = loss.terms(zeros), zeros.logits.shape[0]
    except RuntimeError as error:
        if "tf.gradients" not in str(error):
            raise
        raise InputError("it calls tf.gradients, which needs a graph. Call batch.gradient(values, by).") from None
    if not isinstance(terms, Mapping) or "loss" not in terms:
        raise InputError('the loss returns no term called "loss". Return a dict that has one.')
    for name, term in terms.items():
        if name in RESERVED_NAMES:
            raise InputError(f"the loss has a term '{name}', a name that the engine logs. Rename the term.")
        shape = tuple(tf.convert_to_tensor(term).shape)
        if shape != (examples,) and (shape or name == "loss"):
            raise InputError(
                f"the loss's term '{name}' has the shape {shape}. Return one value for each of the {examples} "
                "examples; the engine takes the mean."
            )
    return terms


def check_unlabelled(loss: Loss, zeros: LossInputs) -> None:
    """The argmax of an unlabelled example's zeros is the first class, and a mean over no labels is not finite."""
    count, _, classes = zeros.logits.shape
    logits = zeros.logits + tf.range(classes, dtype=tf.float32) / classes
    if isinstance(teacher := zeros.teacher, TeacherOutputs):
        teacher = dataclasses.replace(teacher, logits=teacher.logits + logits[..., None])

    def with_label(label: int) -> np.ndarray:
        batch = dataclasses.replace(zeros, logits=logits, teacher=teacher, labels=tf.one_hot([label] * count, classes))
        with keras.StatelessScope():
            return np.asarray(loss.terms(batch)["loss"])

    none, first, second = map(with_label, (-1, 0, 1))
    is_first_class = np.array_equal(none, first) and not np.array_equal(first, second)
    if is_first_class or (np.isfinite(first).all() and not np.isfinite(none).all()):
        fault = "takes an unlabelled example for the first class" if is_first_class else "is not finite without labels"
        raise InputError(
            f"it {fault}. Weigh its label terms by the sum of each row of batch.labels, or set its labels_only."
        )


def check_modules(loss: Loss, modules: Modules, student: Network, called: list[keras.Layer]) -> None:
    for name in loss.classifiers:
        if not isinstance(loss.modules.get(name), keras.Model):
            raise InputError(f"the loss's classifier '{name}' is not a keras.Model among its modules. List it there.")
    for name, module in loss.modules.items():
        if set(map(id, student.model.weights)) & set(map(id, module.weights)):
            raise InputError(f"the loss's module '{name}' shares weights with the student. Read a feature instead.")
    for layer in {id(layer): layer for layer in called if not modules.owns(layer)}.values():
        if len(layer.variables) > len(layer.weights) and not layer.weights:
            raise InputError(
                f"the loss calls the random layer {layer.name}, which is not among its modules, so a resume or "
                "another split would draw other numbers. List it there."
            )
        if set(map(id, layer.weights)) & set(map(id, student.model.trainable_weights)):
            raise InputError(
                f"the loss calls the student's {layer.name}, which would have its initial weights there throughout. "
                "Read its output as a feature."
            )
        if layer.trainable_weights:
            raise InputError(
                f"the loss calls {layer.name}, which is not among its modules, so nothing trains it. List it there, or "
                "set its trainable to False."
            )


class NoTeacher:
    """Stands for the teacher's outputs when a loss that has not asked for them is tried."""

    def __getattr__(self, name: str) -> Any:
        raise InputError(f"it reads batch.teacher.{name} without asking for a teacher. Give it a parameter `teacher`.")


class NoLogits(NamedTuple):
    features: Mapping[str, Any]

    @property
    def logits(self) -> Any:
        raise InputError(
            "it reads the logits of a teacher that has features only. Label every class, or use a loss on features."
        )
