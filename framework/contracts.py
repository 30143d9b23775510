"""What plugins return and what they are given. The dataset contract is in `datasets`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tensorflow as tf

from .draws import Draws
from .errors import InputError

Tensors = list[tf.Tensor]


@dataclass(frozen=True)
class Plan:
    """The size of a run. It says nothing about the hardware, so that no method can depend on it."""

    epochs: int
    steps_per_epoch: int
    batch_size: int
    views: int
    seed: int
    precision: str
    # Whether each example is a blend of two, with soft labels.
    mixed: bool

    @property
    def total_steps(self) -> int:
        return self.epochs * self.steps_per_epoch


# From the number of updates done to the learning rate of the next one.
Schedule = Callable[[int], float]

# From images, their partners' images and draws to the blends and each image's own share [n] of its label.
Mix = Callable[[tf.Tensor, tf.Tensor, Draws], tuple[tf.Tensor, tf.Tensor]]


@dataclass(frozen=True)
class Augmentation:
    """`apply` turns images [n, height, width, channels] into float32 views of that shape, on the 0 to 255 scale.

    It receives pixels in the dataset's own type. With `decodes`, an encoded split's images come as strings [n].
    Evaluation and banks never use it: they see stored pixels as they are, and a centre crop of encoded images.
    """

    apply: Callable[[tf.Tensor, Draws], tf.Tensor]
    decodes: bool = False


@dataclass(frozen=True)
class TeacherOutputs:
    """Logits [examples, views, classes, teachers], best teacher first, and each feature of each teacher."""

    logits: tf.Tensor
    features: Mapping[str, Sequence[tf.Tensor]] = field(default_factory=dict)


class Teacher(ABC):
    """Outputs to learn from: read on the host by example, computed on the device from the views, or both."""

    # Changes whenever the outputs would. It is known before `prepare`.
    fingerprint: str
    # The number of teachers in the outputs.
    count: int
    # Constant float32 arrays that the engine copies to every device and hands to `predict`.
    weights: Sequence[np.ndarray] = ()

    def prepare(self) -> None:  # noqa: B027
        """Does the slow work, such as training. Every worker calls it, once the whole config has proved valid."""

    def read(self, indices: np.ndarray) -> np.ndarray:
        """What is stored for these rows of the training split, one entry each."""
        return np.zeros((len(indices), 0), np.float32)

    @abstractmethod
    def predict(self, weights: Tensors, views: tf.Tensor, stored: tf.Tensor, features: Sequence[str]) -> TeacherOutputs:
        """The outputs for one micro-batch of `views` [examples, views, height, width, channels]."""

    def feature_shapes(self, name: str) -> list[tuple[int, ...]]:
        """The shape of a named feature for one image, in each teacher."""
        raise InputError(
            f"the loss needs the teacher's feature '{name}', but this teacher has logits only. "
            "Choose a teacher that runs its networks on the student's views, or a loss on logits."
        )


@dataclass(frozen=True)
class LossInputs:
    """One micro-batch as a loss sees it. Everything is float32."""

    # [examples, views, classes]
    logits: tf.Tensor
    # [examples, classes]: one-hot, or soft under a mix.
    labels: tf.Tensor
    # The student's, by layer name: [examples, views, ...]
    features: Mapping[str, tf.Tensor]
    teacher: TeacherOutputs
    # The loss's own trainable weights.
    weights: Mapping[str, tf.Tensor]
    # Epochs done, with the fraction of the current one.
    epoch: tf.Tensor


@dataclass(frozen=True)
class Loss:
    """`terms` returns named values of shape [examples]. The one called "loss" is minimised; the others are logged."""

    terms: Callable[[LossInputs], Mapping[str, tf.Tensor]]
    student_features: Sequence[str] = ()
    teacher_features: Sequence[str] = ()
    # Initial values of weights that are trained and checkpointed with the model, but not exported.
    weights: Mapping[str, np.ndarray] = field(default_factory=dict)


@dataclass(frozen=True)
class Update:
    """The circumstances of one update."""

    # Updates done so far, as a float32.
    step: tf.Tensor
    learning_rate: tf.Tensor
    # The coefficient of each weight, which is 0 for those left out.
    weight_decay: Sequence[float]


GradientFn = Callable[[Tensors], Tensors]


def _plain_gradient(gradient_at: GradientFn, weights: Tensors) -> Tensors:
    return gradient_at(weights)


@dataclass(frozen=True)
class Optimizer:
    """Pure functions over lists of tensors. The state is any nest of float32 tensors.

    `init(weights)` gives the first state, and `update(weights, gradients, state, update)` the next weights and state.
    `gradient(gradient_at, weights)` takes one micro-batch's gradient. It may call `gradient_at` several times;
    metrics and moving statistics come from the first call.
    """

    init: Callable[[Tensors], Any]
    update: Callable[[Tensors, Tensors, Any, Update], tuple[Tensors, Any]]
    gradient: Callable[[GradientFn, Tensors], Tensors] = _plain_gradient
