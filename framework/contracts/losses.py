"""The contract of losses."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from .draws import Draws
from .teachers import TeacherOutputs

# For the fields that only the engine fills, so that a test can make a `LossInputs` without them.
_ABSENT: Any = None


@dataclass(frozen=True)
class StudentOutputs:
    """Logits [examples, views, classes], and the loss's `student_features` by name."""

    logits: tf.Tensor
    features: Mapping[str, tf.Tensor]


@dataclass(frozen=True)
class LossInputs:
    """One micro-batch as a loss sees it. Everything but `indices` is float32."""

    # [examples, views, classes]
    logits: tf.Tensor
    # [examples, classes]: one-hot, or soft under a mix. An unlabelled example, or its share of a blend, has zeros.
    labels: tf.Tensor
    # The student's, by layer name: [examples, views, ...]
    features: Mapping[str, tf.Tensor]
    teacher: TeacherOutputs
    # The loss's own trainable weights.
    weights: Mapping[str, tf.Tensor]
    # Epochs done, with the fraction of the current one.
    epoch: tf.Tensor
    # [examples]: each one's row in the training split, as int32.
    indices: tf.Tensor = _ABSENT
    # [examples, views, height, width, channels]: the pixels that the student saw, from 0 to 255.
    views: tf.Tensor = _ABSENT
    # Random numbers [examples, ...] of the loss's own. All passes over one micro-batch get the same.
    draws: Draws = _ABSENT
    # As the step began: each of the loss's `statistics`, and these examples' rows of each table of its `memory`.
    state: Mapping[str, tf.Tensor] = field(default_factory=dict)
    # `propose(name, value)` gives the next value of `state[name]`. It takes effect with the step's update.
    propose: Callable[[str, tf.Tensor], None] = _ABSENT
    # `recall(name, indices)` reads any rows of a table of the `memory`, as the step began.
    recall: Callable[[str, tf.Tensor], tf.Tensor] = _ABSENT
    # `run_student(pixels, training=True)` runs the student on pixels like `views`, at its current weights. Gradients
    # flow through it, each call has its own dropout, and batch norm's running statistics do not move.
    run_student: Callable[..., StudentOutputs] = _ABSENT
    # `run_teacher(pixels)` does the same for a teacher that runs its networks.
    run_teacher: Callable[[tf.Tensor], TeacherOutputs] = _ABSENT
    # `gradient(values, by)` is the gradient of the sum of `values` by pixels or by a feature. The loss is trained
    # through it, unless you wrap it in tf.stop_gradient.
    gradient: Callable[[tf.Tensor, tf.Tensor], tf.Tensor] = _ABSENT


@dataclass(frozen=True)
class Loss:
    """`terms` returns named values of shape [examples]. The one called "loss" is minimised; the others are logged.

    Whatever the loss owns is checkpointed with the model, and is no part of the exported student.
    """

    terms: Callable[[LossInputs], Mapping[str, tf.Tensor]]
    student_features: Sequence[str] = ()
    teacher_features: Sequence[str] = ()
    # Initial values of weights that are trained with the model.
    weights: Mapping[str, np.ndarray] = field(default_factory=dict)
    # Keras layers or models that are trained with the model. Within `terms` they run in training mode, in float32.
    modules: Mapping[str, keras.Layer] = field(default_factory=dict)
    # Initial values of state that is not trained. The micro-batches' proposals are averaged.
    statistics: Mapping[str, np.ndarray] = field(default_factory=dict)
    # Initial tables [len(dataset.train), ...] with a row for each training example. Proposals replace their rows.
    memory: Mapping[str, np.ndarray] = field(default_factory=dict)
    # The names of those modules that map pixels to logits, and are to be evaluated and exportable like the student.
    classifiers: Sequence[str] = ()
    # Whether it learns nothing from unlabelled examples. Its epochs are then filled with the labelled ones.
    labels_only: bool = False
    # Reasons not to start a new run with it, as whole sentences with their remedies.
    objections: Sequence[str] = ()
