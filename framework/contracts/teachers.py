"""The contract of teachers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace

import keras
import numpy as np
import tensorflow as tf

from ..base.errors import InputError
from .draws import Draws
from .optimizers import Update
from .plan import Tensors


@dataclass(frozen=True)
class TeacherOutputs:
    """Logits [examples, views, classes, teachers], best teacher first, and each feature of each teacher."""

    logits: tf.Tensor
    features: Mapping[str, Sequence[tf.Tensor]] = field(default_factory=dict)

    def with_features(self, names: Sequence[str]) -> "TeacherOutputs":
        """Without the other features."""
        return TeacherOutputs(self.logits, {name: self.features[name] for name in names})


@dataclass(frozen=True)
class Vetting:
    """Asks the engine to score each teacher on training images, and to refuse a wrong one."""

    # What messages call each teacher.
    titles: Sequence[str]
    _: KW_ONLY
    # Whether the logits come from the views, so that another normalisation of those can be tried.
    sees_images: bool = False
    # Given the teachers' numbers with the best first, it makes the teacher give everything in that order.
    reorder: Callable[[Sequence[int]], None] | None = None
    # Teachers that are trained on this very data keep their order, and are scored after `prepare`, not before.
    trusted: bool = False
    # For each teacher, by row: cross-validated logits, which are scored in place of those that it was fitted to give.
    unfitted: Sequence[Mapping[int, np.ndarray]] = ()

    def in_order(self, order: Sequence[int]) -> "Vetting":
        """For the teachers after a call of `reorder`."""
        unfitted = [self.unfitted[number] for number in order] if self.unfitted else ()
        return replace(self, titles=[self.titles[number] for number in order], unfitted=unfitted)


class Teacher(ABC):
    """Outputs to learn from: read on the host by example, computed on the device from the views, or both."""

    # Changes whenever the outputs would. It is known before `prepare`.
    fingerprint: str
    # The number of teachers in the outputs.
    count: int
    # Without logits, it teaches by its features alone.
    has_logits: bool = True
    # Whether it was fitted to the training split as it was built, and so would be another teacher for other data.
    is_fitted: bool = False
    # Float32 arrays that the engine copies to every device and hands to `predict`. Only `follow` can change them.
    weights: Sequence[np.ndarray] = ()
    # None leaves the teachers unscored.
    vetting: Vetting | None = None
    # Reasons to refuse it whatever it scores, as whole sentences with their remedies.
    objections: Sequence[str] = ()
    # The `Split.checksums` of the images that it is known to have trained on. No student is scored on those.
    trained_on: np.ndarray = np.zeros(0, np.uint64)
    # The `label_seed` of the hidden or noisy labels that it has learned from, if any.
    label_seed: int | None = None

    def prepare(self) -> None:  # noqa: B027
        """Does the slow work, such as training. Every worker calls it, once the whole config has proved valid."""

    def test_accuracy(self) -> float | None:
        """For the report, from a teacher that knows it. The engine scores one that sees images itself."""
        return None

    def read(self, indices: np.ndarray) -> np.ndarray:
        """What is stored for these rows of the training split, one entry each."""
        return np.zeros((len(indices), 0), np.float32)

    @abstractmethod
    def predict(self, weights: Tensors, views: tf.Tensor, stored: tf.Tensor, features: Sequence[str]) -> TeacherOutputs:
        """The outputs for one micro-batch of `views` [examples, views, height, width, channels]."""

    def keras_models(self) -> Sequence[keras.Model]:
        """Each teacher's network, for a model or a loss that copies weights from it."""
        raise InputError("a plugin needs the teacher's network, but this teacher has none. Set teacher.name=online.")

    def follow(self, weights: Tensors, student: Tensors, now: Update) -> Tensors:
        """The next weights, after each update. If a teacher defines this, its weights are checkpointed.

        `student` is the student's arrays after the update, in the order of `Network.arrays`.
        """
        return weights

    @property
    def follows(self) -> bool:
        """Whether it defines `follow`."""
        return type(self).follow is not Teacher.follow

    @property
    def sees_images(self) -> bool:
        """Whether its outputs come from the views alone, and not from `read`."""
        return type(self).read is Teacher.read

    def feature_shapes(self, name: str) -> list[tuple[int, ...]]:
        """The shape of a named feature for one image, in each teacher."""
        raise InputError(
            f"the loss needs the teacher's feature '{name}', but this teacher has logits only. "
            "Choose a teacher that runs its networks on the student's views, or a loss on logits."
        )


# From rows of the training split and an epoch to the teacher's views of them, with an example's side by side.
ViewsOf = Callable[[np.ndarray, int], tf.Tensor]


class Replaying(Teacher):
    """A teacher that sees the views before training does, and so decides the augmentation's draws."""

    @abstractmethod
    def draws(self, indices: tf.Tensor, visits: tf.Tensor) -> Draws:
        """For views of these examples. An image's numbers must not depend on its place in a batch."""

    @abstractmethod
    def preview(self, views_of: ViewsOf, fingerprint: str, features: Sequence[str]) -> None:
        """Every worker calls it after `prepare`, with a fingerprint of how views are made and the loss's features."""

    @abstractmethod
    def recall(self, indices: np.ndarray, epoch: int) -> np.ndarray:
        """In training it takes the place of `read`."""
