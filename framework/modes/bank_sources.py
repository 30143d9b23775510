"""What a bank can be made from: a stored network, or any function from pixels to logits."""

import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from ..base.errors import InputError
from ..base.files import digest
from ..engine.evaluators import Classifier
from ..engine.inference import Inference
from ..nets.outputs import refuse_probabilities
from ..storage.fitting import ClassList, TeacherNetwork, teachers_classes
from ..storage.stored_network import StoredNetwork

# A function gets float32 RGB pixels [images, height, width, channels] from 0 to 255, as a NumPy array.
BankSource = str | Path | StoredNetwork | Callable[[np.ndarray], Any]
# A function is known by its logits for this many of the first images.
TELLING_IMAGES = 8
# Batches are prepared on several threads, and two functions may share a model.
_one_at_a_time = threading.Lock()


class Loaded(NamedTuple):
    classifier: Classifier
    fingerprint: str
    title: str
    objections: Sequence[str] = ()
    trained_on: np.ndarray = np.zeros(0, np.uint64)
    label_seed: int | None = None


def load_source(inference: Inference, source: BankSource, classes: ClassList) -> Loaded:
    if callable(source) and not (isinstance(source, keras.Model) and StoredNetwork.of(source)):
        return _from_function(inference, source, classes)
    teacher = TeacherNetwork(source, inference.dataset, classes)
    plain = inference.classifier(teacher.network)

    def classify(images: tf.Tensor, device: int) -> np.ndarray:
        return np.asarray(teacher.classes.select(plain(teacher.resize(images), device)))

    return Loaded(
        classify, teacher.fingerprint, teacher.title, teacher.objections, teacher.trained_on, teacher.stored.label_seed
    )


def _from_function(inference: Inference, function: Callable[[np.ndarray], Any], classes: ClassList) -> Loaded:
    title, split = f"the function {getattr(function, '__name__', type(function).__name__)}", inference.dataset.train

    def call(images: tf.Tensor) -> np.ndarray:
        with _one_at_a_time:
            return _as_logits(function(np.array(images, np.float32)), len(images), title)

    first = call(inference.images(split, np.arange(min(TELLING_IMAGES, len(split)))))
    refuse_probabilities(first, title)
    match = teachers_classes((), first.shape[1], inference.dataset, title, classes)
    return Loaded(lambda images, _: np.asarray(match.select(call(images))), digest(first, match.places), title)


def _as_logits(result: Any, count: int, title: str) -> np.ndarray:
    if hasattr(result, "detach"):  # PyTorch's tensors, wherever they are.
        result = result.detach().float().cpu()
    try:
        logits = np.array(np.asarray(result), np.float32)
        if logits.ndim == 2 and len(logits) == count:
            return logits
        found = f"an array of shape {logits.shape}"
    except (TypeError, ValueError):
        found = f"a {type(result).__name__}"
    raise InputError(f"{title} returned {found} for {count} images. Return the logits alone, as [images, classes].")
