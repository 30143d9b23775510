"""A stored network, fitted to a dataset's image size and classes: as a teacher, or as the start of a student."""

from collections.abc import Sequence
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

from ..base.console import log
from ..base.errors import InputError
from ..base.files import digest
from ..contracts import Dataset, Tensors
from ..contracts.datasets import other_labels
from ..nets.class_names import check_count, conflict, listed, match_by_name, places_by_name
from ..nets.network import Forward, Network
from ..nets.outputs import count_outputs
from ..nets.resizing import input_shape, resizer
from .identity.networks import network_digest
from .loading import load_stored
from .rebuilding import at_size, heads_of, with_classifier
from .stored_network import StoredNetwork

ClassList = Sequence[int | str]


class ClassMatch:
    """Which of `count` outputs with these `names` stands for each of the dataset's classes.

    `places` is None where they stand in that order already. `objection` says that their names speak against that.
    """

    def __init__(self, names: Sequence[str], count: int, dataset: Dataset, title: str, classes: ClassList = ()) -> None:
        self.is_binary = count == 1 and dataset.classes == 2
        count += self.is_binary
        check_count(names, count, title)
        if classes:
            places: list[int] | None = listed(classes, names, count, dataset.classes, title)
        else:
            places = match_by_name(names, count, dataset.class_names)
        self.is_possible = places is not None or count == dataset.classes
        self.objection = conflict(names, dataset.class_names) if places is None else None
        self.places = None if places == list(range(count)) else places
        if self.places and not classes:
            log.info("%d of the %d classes of %s are matched by name.", dataset.classes, count, title)

    def select(self, logits: tf.Tensor) -> tf.Tensor:
        """The dataset's logits. A single logit is the second class's lead over the first."""
        if self.is_binary:
            logits = tf.concat([tf.zeros_like(logits), logits], -1)
        return logits if self.places is None else tf.gather(logits, self.places, axis=-1)


def teachers_classes(names: Sequence[str], count: int, dataset: Dataset, title: str, classes: ClassList) -> ClassMatch:
    match = ClassMatch(names, count, dataset, title, classes)
    if not match.is_possible:
        remedy = (
            "For each of the dataset's classes, list the teacher's in teacher.classes, or in a bank's --classes. If it "
            "gives features and no logits, mark it so: python -m tools.convert FILE --headless --output=backbone.keras."
            if count > dataset.classes
            else "Fine-tune it on this dataset first, with init_from and new_head=true."
        )
        raise InputError(
            f"{title} has {count} outputs, but the dataset has {dataset.classes} classes, and names do not say which "
            f"is which. {remedy}"
        )
    return match


class TeacherNetwork:
    """The network at `source`, or one that is loaded, made to take the dataset's images and to give its classes.

    It sees the images resized to its own size. `classes` lists its class, by number or name, for each of the dataset's.
    `objections` has the reasons to refuse it that need no scoring.
    """

    def __init__(
        self, source: str | Path | keras.Model | StoredNetwork, dataset: Dataset, classes: ClassList = ()
    ) -> None:
        self.stored = stored = _as_stored(source)
        self.title, model = f"the teacher {stored.source}", stored.model
        stored.refuse_unfinished()
        stored.refuse_headless()
        self.network, self._dataset, self.trained_on = Network(model), dataset, stored.seen_images(dataset.train)
        self.image_shape = shape = input_shape(model, dataset.image_shape)
        if dataset.image_shape[2] not in (1, shape[2]):
            raise InputError(
                f"{self.title} takes images of shape {shape}, but the dataset's are {dataset.image_shape}. "
                "Give a network that takes as many channels, on the last axis."
            )
        count = count_outputs(model, shape, self.title)
        self.classes = teachers_classes(stored.class_names, count, dataset, self.title, classes)
        self.objections = other_labels([stored.label_seed], dataset, self.title)
        if self.classes.objection:
            self.objections.append(
                f"{self.title} has other class names: {self.classes.objection}. For each of the dataset's classes, "
                "list the teacher's in teacher.classes, or in a bank's --classes."
            )
        method = stored.reading.interpolation
        self.resize = lambda images: resizer(tuple(images.shape[1:]), shape, method=method)(images)
        self.fingerprint = network_digest(model)
        if shape != dataset.image_shape:
            log.info("The images are resized from %s to %s for %s.", dataset.image_shape, shape, self.title)
            self.fingerprint = digest(self.fingerprint, shape, *([] if method == "bilinear" else [method]))
        if self.classes.places:
            self.fingerprint = digest(self.fingerprint, self.classes.places)

    def __call__(
        self,
        arrays: Tensors,
        images: tf.Tensor,
        *,
        precision: str = "float32",
        features: Sequence[str] = (),
        leading: Sequence[int] = (),
    ) -> Forward:
        forward = self.network(arrays, self.resize(images), precision=precision, features=features, leading=leading)
        logits = self.classes.select(
            tf.reshape(forward.logits, [-1, forward.logits.shape[-1]]) if leading else forward.logits
        )
        return forward._replace(logits=tf.reshape(logits, [*leading, -1]) if leading else logits)

    def keras_model(self) -> keras.Model:
        """The network, with a classifier that gives the dataset's classes in the dataset's order."""
        model, places = self.network.model, self.classes.places
        return with_classifier(model, self.title, places) if places else model

    def feature_shape(self, name: str) -> tuple[int, ...]:
        """The shape, for one image, of the output of the layer with this name."""
        if None not in (shape := self.network.feature_shape(name)):
            return shape
        arrays = [tf.constant(array) for array in self.network.arrays().values()]
        image = tf.constant(np.zeros((1, *self._dataset.image_shape), np.float32))
        return tuple(self(arrays, image, features=[name]).features[name].shape[1:])


def _as_stored(source: str | Path | keras.Model | StoredNetwork) -> StoredNetwork:
    if isinstance(source, keras.Model):
        return StoredNetwork.of(source) or StoredNetwork(source, source=source.name)
    return source if isinstance(source, StoredNetwork) else load_stored(source)


class InitialNetwork:
    """A `stored` network for the dataset's image size, with a fresh classifier or its own cut to the classes.

    Build it where Keras is seeded, since a fresh classifier draws its weights.
    """

    def __init__(self, stored: StoredNetwork, dataset: Dataset, title: str, new_head: bool = False) -> None:
        self.stored, self.title, self.has_new_head, self.model = stored, title, new_head, stored.model
        self.objection: str | None = None
        self._places: list[int] | None = None
        if input_shape(self.model, dataset.image_shape) != dataset.image_shape:
            self.model = at_size(self.model, dataset.image_shape, title)
        if not new_head:
            self._keep_head(dataset)
        elif stored.has_head:
            self.model = with_classifier(self.model, title, self._classes_that_remain(dataset))
        else:
            logits = keras.layers.Dense(dataset.classes, name="fc")(self.model.outputs[0])
            self.model = keras.Model(self.model.inputs[0], logits, name=self.model.name)

    def _classes_that_remain(self, dataset: Dataset) -> list[int | None]:
        """A new head for the very same classes is meant to start afresh."""
        places = places_by_name(self.stored.class_names, dataset.class_names)
        outputs = heads_of(self.model)[0].weights[0].shape[-1]
        if len(self.stored.class_names) != outputs or (None not in places and len(places) == outputs):
            return [None] * dataset.classes
        if count := len(places) - places.count(None):
            log.info("The new head keeps what %s has learned for %d of the %d classes.", self.title, count, len(places))
        return places

    def _keep_head(self, dataset: Dataset) -> None:
        self.stored.refuse_headless()
        title, count = self.title, count_outputs(self.model, dataset.image_shape, self.title)
        match = ClassMatch(self.stored.class_names, count, dataset, title)
        remedy = "To train it on the dataset's classes, give it as init_from and set new_head=true."
        if not match.is_possible or match.is_binary:
            detail = f", and {match.objection}" if match.objection else ""
            raise InputError(
                f"{title} has {count} outputs, but the dataset has {dataset.classes} classes{detail}. {remedy}"
            )
        if match.objection:
            self.objection = (
                f"{title} has other class names: {match.objection}. {remedy} If they are the same classes, write the "
                "dataset's names in its classes.json."
            )
        if match.places:
            self.model, self._places = with_classifier(self.model, title, match.places), match.places

    def fingerprint(self) -> str:
        """A fresh classifier follows from the seed, and the image size from the dataset, so neither is in it."""
        own = network_digest(self.stored.model)
        return digest(own, self._places) if self._places else own
