"""Scoring teachers on a sample of the training images, so that a wrong one is refused before it teaches."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from ..base.console import log, progress
from ..base.errors import InputError
from ..contracts import Dataset, Teacher, Vetting
from ..data.guesses import Guesses
from ..data.subsets import spread
from ..engine.inference import Inference

EXAMPLES, IMAGES_AT_ONCE = 512, 64
# A teacher below this accuracy is also shown this many of the images in other forms.
LOW_ACCURACY, PROBE_EXAMPLES = 0.8, 96
MAX_LISTED_CLASSES = 200

# From images and their rows of the training split to logits [examples, classes, teachers].
Logits = Callable[[np.ndarray, np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Verdict:
    """Each teacher's accuracy, and what speaks against using them."""

    accuracies: list[float]
    objections: list[str]

    def refuse_if_wrong(self, switch: str) -> None:
        if self.objections:
            raise InputError(
                f"{self.objections[0]} If the teacher is meant to be so, turn this check off with {switch}."
            )


def vet_teacher(inference: Inference, rows: np.ndarray, teacher: Teacher | None, is_begun: bool) -> Verdict:
    if teacher is None or teacher.vetting is None:
        return Verdict([], [])
    weights = [tf.constant(array) for array in teacher.weights]

    def logits(images: np.ndarray, batch: np.ndarray) -> np.ndarray:
        views, stored = tf.constant(images[:, None], tf.float32), tf.constant(teacher.read(batch))
        return teacher.predict(weights, views, stored, ()).logits.numpy()[:, 0]

    return vet(inference, rows, logits, teacher.vetting, is_begun)


def vet(inference: Inference, rows: np.ndarray, logits_of: Logits, vetting: Vetting, is_begun: bool = False) -> Verdict:
    """On a sample of these `rows`. A run that `is_begun` is stopped only by a teacher's classes in another order."""
    dataset, rows = inference.dataset, np.sort(spread(rows, EXAMPLES))
    logits = _on_rows(inference, logits_of, rows, "scoring the teacher")
    guesses = [Guesses(top, dataset.train.labels[rows], dataset.classes) for top in logits.argmax(1).T]
    for title, own in zip(vetting.titles, guesses, strict=True):
        log.info("On %d training images, %s scores %.1f%%.", len(rows), title, 100 * own.accuracy)

    objections = [] if is_begun else list(vetting.objections)
    other_forms: dict[str, np.ndarray] | None = None
    for number, (title, own) in enumerate([] if vetting.trusted else zip(vetting.titles, guesses, strict=True)):
        cause = (not is_begun and _wrong_values(logits[..., number])) or _wrong_order(own, dataset)
        if not cause and not is_begun and vetting.sees_images and own.accuracy < LOW_ACCURACY:
            other_forms = other_forms or _guesses_on_other_forms(inference, logits_of, rows)
            cause = _wrong_pixels(own, rows, {form: top[:, number] for form, top in other_forms.items()})
        if not cause and own.is_near_chance:
            if is_begun or number >= vetting.must_be_good:
                log.warning("At %.1f%%, %s is near chance.", 100 * own.accuracy, title)
                continue
            cause = (
                f"where chance is {own.chance:.1%}. The likely cause is its normalisation: it gets RGB pixels from 0 "
                "to 255, and must normalise them itself. Otherwise its classes are others or in another order, "
                "or it was hardly trained."
            )
        if cause:
            objections.append(f"{title} scores {own.accuracy:.1%} on {len(rows)} training images, {cause}")
    return Verdict([own.accuracy for own in guesses], objections)


def _on_rows(inference: Inference, function: Logits, rows: np.ndarray, title: str) -> np.ndarray:
    results = []
    with progress(title, len(rows), "images") as advance:
        for batch in np.split(rows, range(IMAGES_AT_ONCE, len(rows), IMAGES_AT_ONCE)):
            results.append(function(inference.images(inference.dataset.train, batch).numpy(), batch))
            advance(len(batch))
    return np.concatenate(results)


def _wrong_values(logits: np.ndarray) -> str | None:
    if not np.isfinite(logits).all():
        return "with logits that are not finite. Give a network that did not diverge, or a wider precision."
    if logits.size >= 100 and logits.min() >= 0 and 0.9 < logits.max() <= 1:
        return "but its outputs lie between 0 and 1, where logits are needed. Remove its final sigmoid or softmax."
    return None


def _wrong_order(guesses: Guesses, dataset: Dataset) -> str | None:
    if (order := guesses.order_as_text(dataset.class_names)) is not None:
        cause = "with the classes sorted as text (0, 1, 10, 11, 2, ...), as Keras and torchvision sort folders"
    elif (order := guesses.better_order()) is not None:
        cause = "with its classes in another order. The likely cause is folders that were sorted as text, or renamed"
    else:
        return None
    accuracy = np.mean(guesses.top == order[guesses.labels])
    example = ""
    if len(order) <= MAX_LISTED_CLASSES:
        example = (
            f" On these images it fits {','.join(map(str, order))}. If its classes are already listed or matched by "
            "name, those numbers are places in that list."
        )
    return (
        f"but {accuracy:.1%} {cause}. For each of the dataset's classes, list the teacher's in teacher.classes, or "
        f"make the bank again with that list as --classes.{example}"
    )


def _probe_places(rows: np.ndarray) -> np.ndarray:
    return np.sort(spread(np.arange(len(rows)), PROBE_EXAMPLES))


def _guesses_on_other_forms(inference: Inference, logits_of: Logits, rows: np.ndarray) -> dict[str, np.ndarray]:
    mean, deviation = np.array(inference.dataset.mean), np.array(inference.dataset.deviation)
    forms: dict[str, Callable[[np.ndarray], np.ndarray]] = {
        "divided by 255": lambda pixels: pixels / 255,
        "scaled to -1 to 1": lambda pixels: pixels / 127.5 - 1,
        "standardised with the dataset's mean and deviation": lambda pixels: (pixels - mean) / deviation,
        "less their mean and in BGR order": lambda pixels: (pixels - mean)[..., ::-1],
        "in BGR order": lambda pixels: pixels[..., ::-1],
    }

    def tops(images: np.ndarray, batch: np.ndarray) -> np.ndarray:
        return np.stack([logits_of(form(images).astype(np.float32), batch).argmax(1) for form in forms.values()], 1)

    found = _on_rows(inference, tops, rows[_probe_places(rows)], "trying other normalisations")
    return dict(zip(forms, found.swapaxes(0, 1), strict=True))


def _wrong_pixels(guesses: Guesses, rows: np.ndarray, other_forms: dict[str, np.ndarray]) -> str | None:
    places = _probe_places(rows)
    own = Guesses(guesses.top[places], guesses.labels[places], guesses.classes)
    form, top = max(other_forms.items(), key=lambda each: np.sum(each[1] == own.labels))
    if not own.is_far_behind(top):
        return None
    return (
        f"but {np.mean(top == own.labels):.1%} on pixels that are {form}. Its normalisation is missing: it gets RGB "
        "pixels from 0 to 255. Put that of its training in front of it, as in "
        "keras.Sequential([keras.Input(SHAPE), keras.layers.Rescaling(SCALE, OFFSET), model]).save(FILE)."
    )
