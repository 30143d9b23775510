"""Scoring stored networks on a sample of the training images, so that a wrong one is refused before it is used."""

import dataclasses
import json
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from ..base.checksums import are_among
from ..base.console import log, progress
from ..base.errors import InputError
from ..contracts import UNLABELLED, Dataset, Teacher, Vetting
from ..data.predictions import Predictions
from ..data.subsets import fixed_sample
from ..engine.evaluators import Classifier
from ..engine.inference import Inference, scores
from ..nets.network import Network
from ..storage.loading import names_file
from ..storage.stored_network import StoredNetwork

EXAMPLES, IMAGES_AT_ONCE = 512, 64
# A network below this accuracy is also shown this many of the images in other forms.
LOW_ACCURACY, PROBE_EXAMPLES = 0.8, 96
MAX_LISTED_CLASSES = 200

# From images and their rows of the training split to logits [examples, classes, networks].
Logits = Callable[[np.ndarray, np.ndarray], np.ndarray]


class Sample:
    """The networks' logits on a fixed sample of these labelled `rows`."""

    def __init__(self, inference: Inference, rows: np.ndarray, logits_of: Logits) -> None:
        self._inference, self._logits_of, self._rows = inference, logits_of, np.sort(fixed_sample(rows, EXAMPLES))
        none = np.zeros((0, inference.dataset.classes, 0))
        self._logits = _on_rows(inference, logits_of, self._rows, "scoring") if len(rows) else none
        self._labels = inference.dataset.train.labels[self._rows]
        self.guesses = [Predictions(top, self._labels, inference.dataset.classes) for top in self._logits.argmax(1).T]

    @classmethod
    def of_teacher(cls, inference: Inference, rows: np.ndarray, teacher: Teacher) -> "Sample":
        return cls(inference, rows, _logits_of(teacher))

    @classmethod
    def of_classifiers(cls, inference: Inference, rows: np.ndarray, classifiers: Sequence[Classifier]) -> "Sample":
        return cls(
            inference, rows, lambda images, _: np.stack([each(tf.constant(images), 0) for each in classifiers], -1)
        )

    def best_first(self) -> list[int]:
        """By accuracy, and in a tie by loss. Few or noisy labels decide only against a first that is far behind."""
        losses = [scores(each, self._labels)[:, 0].mean() for each in np.moveaxis(self._logits, -1, 0)]
        order, dataset = (
            np.lexsort([losses, [-each.accuracy for each in self.guesses]]).tolist(),
            self._inference.dataset,
        )
        are_poor = dataset.label_seed is not None or (len(self._rows) < EXAMPLES and UNLABELLED in dataset.train.labels)
        return sorted(order) if are_poor and not self.guesses[0].is_far_behind(self.guesses[order[0]].top) else order

    def report_accuracies(self, vetting: Vetting) -> list[float]:
        if not self.guesses:
            log.info("No training example has a label, so the teachers cannot be scored.")
        for title, own in zip(vetting.titles, self.guesses, strict=bool(self.guesses)):
            log.info("On %d training images, %s scores %.1f%%.", len(self._rows), title, 100 * own.accuracy)
        return [own.accuracy for own in self.guesses]

    def refuse_wrong_teachers(self, vetting: Vetting, switch: str) -> None:
        """`switch` is what turns this check off."""
        also = " or label_noise leaves too few labels right" if self._inference.dataset.label_seed is not None else ""
        for number, own in enumerate(self.guesses):
            advice = None if vetting.trusted else _teachers_order
            if cause := self._misreading(number, advice, vetting.sees_images) or _at_chance(own, vetting):
                raise InputError(
                    f"{vetting.titles[number]} scores {own.accuracy:.1%} on {len(self._rows)} training images, "
                    f"{cause} If the teacher is meant to be so{also}, turn this check off with {switch}."
                )

    def refuse_misread(self, stored: StoredNetwork, title: str) -> None:
        """For one network that is not to teach, and so may be untrained."""

        def advice(order: np.ndarray) -> str:
            names = [self._inference.dataset.class_names[label] for label in np.argsort(order)]
            file = stored.run.classes_file if stored.run else names_file(stored.source)
            listed = f": {json.dumps(names, ensure_ascii=False)}" if len(names) <= MAX_LISTED_CLASSES else ""
            return f"To train a new classifier, set new_head=true. Otherwise list its classes in {file}{listed}"

        if cause := self._misreading(0, advice, sees_images=not stored.is_ours, may_be_untrained=True):
            raise InputError(f"{title} scores {self.guesses[0].accuracy:.1%} on {len(self._rows)} images, {cause}")

    def _misreading(
        self, number: int, advice: Callable[[np.ndarray], str] | None, sees_images: bool, may_be_untrained: bool = False
    ) -> str | None:
        """Why a network's outputs, classes or pixels are not what they are taken for. `advice` is on its classes."""
        return (
            _wrong_values(self._logits[..., number])
            or (self._wrong_pixels(number) if sees_images else None)
            or (
                _wrong_order(self.guesses[number], self._inference.dataset, advice, may_be_untrained)
                if advice
                else None
            )
        )

    def _wrong_pixels(self, number: int) -> str | None:
        if self.guesses[number].accuracy >= LOW_ACCURACY:
            return None
        forms = _pixel_forms(self._inference.dataset)

        def tops(images: np.ndarray, batch: np.ndarray) -> np.ndarray:
            each = (self._logits_of(form.of(images), batch) for form in forms)
            return np.stack([logits[..., number].argmax(1) for logits in each], 1)

        places = np.sort(fixed_sample(np.arange(len(self._rows)), PROBE_EXAMPLES))
        found = _on_rows(self._inference, tops, self._rows[places], "trying other normalisations").T
        own = dataclasses.replace(
            self.guesses[number], top=self.guesses[number].top[places], labels=self._labels[places]
        )
        form, top = max(zip(forms, found, strict=True), key=lambda each: np.sum(each[1] == own.labels))
        if not own.is_far_behind(top):
            return None
        return (
            f"but {np.mean(top == own.labels):.1%} on pixels that are {form.title}. It gets RGB pixels from 0 to 255, "
            "so the preprocessing of its training must be part of it. For a stored network, use the output of: "
            f"python -m tools.convert FILE {form.flags} --output=mended.keras."
        )


class PixelForm(NamedTuple):
    """A preprocessing that a network may lack. The `mean` and the `deviation` are on the scale of 0 to 1."""

    title: str
    mean: Sequence[float] = ()
    deviation: Sequence[float] = ()
    is_bgr: bool = False

    def of(self, pixels: np.ndarray) -> np.ndarray:
        pixels = pixels[..., ::-1] if self.is_bgr else pixels
        return np.asarray((pixels / 255 - self.mean) / self.deviation if len(self.mean) else pixels, np.float32)

    @property
    def flags(self) -> str:
        values = {"mean": self.mean, "deviation": self.deviation} if len(self.mean) else {}
        flags = [f"--{name}={','.join(f'{each:.4g}' for each in own)}" for name, own in values.items()]
        return " ".join(["--channel_order=bgr", *flags] if self.is_bgr else flags)


def _pixel_forms(dataset: Dataset) -> list[PixelForm]:
    mean, deviation = ([min(each / 255, 1) for each in own] for own in (dataset.mean, dataset.deviation))
    channels = len(mean)
    forms = [
        PixelForm("divided by 255", [0] * channels, [1] * channels),
        PixelForm("scaled to -1 to 1", [0.5] * channels, [0.5] * channels),
        PixelForm("standardised with the dataset's mean and standard deviation", mean, deviation),
    ]
    if channels == 3:
        forms.append(PixelForm("in BGR order", is_bgr=True))
        forms.append(PixelForm("less their mean and in BGR order", mean[::-1], [1 / 255] * 3, is_bgr=True))
    return forms


def vet_network(inference: Inference, rows: np.ndarray, network: Network, stored: StoredNetwork, title: str) -> None:
    """`network` is the `stored` one, as it fits the dataset. One that has trained on these examples fits them."""
    split = inference.dataset.train
    if len(rows) and not (stored.is_ours and are_among(split.checksums[rows], stored.seen_images(split)).mean() > 0.5):
        Sample.of_classifiers(inference, rows, [inference.classifier(network)]).refuse_misread(stored, title)


def put_best_first(
    inference: Inference, rows: np.ndarray, teacher: Teacher, kept: list[int] | None
) -> list[int] | None:
    """Has `teacher` reorder itself, by its scores or as a run has `kept` it. Returns None if it cannot."""
    if not (teacher.count > 1 and len(rows) and teacher.vetting and teacher.vetting.reorder):
        return None
    order = Sample.of_teacher(inference, rows, teacher).best_first() if kept is None else kept
    if order != sorted(order):
        teacher.vetting.reorder(order)
        log.info("The teachers are used best first, in the order %s.", order)
    return order


def teachers_classes_of(inference: Inference, rows: np.ndarray, teacher: Teacher) -> np.ndarray:
    """For these examples of the training split, the top class of the teachers' mean logits."""
    logits_of = _logits_of(teacher)
    return _on_rows(inference, lambda *batch: logits_of(*batch).mean(-1).argmax(1), rows, "asking the teacher")


def _logits_of(teacher: Teacher) -> Logits:
    weights = [tf.constant(array) for array in teacher.weights]
    # Run eagerly, Keras would hold every layer's output to the end.
    predict = tf.function(lambda own, x, stored: teacher.predict(own, x, stored, ()).logits, autograph=False)

    def logits(images: np.ndarray, batch: np.ndarray) -> np.ndarray:
        views, stored = tf.constant(images[:, None], tf.float32), tf.constant(teacher.read(batch))
        found = predict(weights, views, stored).numpy()[:, 0]
        for number, known in enumerate(teacher.vetting.unfitted if teacher.vetting else ()):
            found[..., number] = [known.get(*each) for each in zip(batch, found[..., number], strict=True)]
        return found

    return logits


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


def _wrong_order(
    guesses: Predictions, dataset: Dataset, advice: Callable[[np.ndarray], str], may_be_untrained: bool
) -> str | None:
    if (order := guesses.order_as_text(dataset.class_names)) is not None:
        cause = "with the classes sorted as text (0, 1, 10, 11, 2, ...), as Keras and torchvision sort folders"
    elif (order := guesses.better_order()) is not None:
        # Even random weights tell easy classes apart a little, so some order fits them better too.
        if may_be_untrained and np.mean(guesses.top == order[guesses.labels]) < (1 + guesses.chance) / 2:
            return None
        cause = "with its classes in another order. The likely cause is folders that were sorted as text, or renamed"
    else:
        return None
    return f"but {np.mean(guesses.top == order[guesses.labels]):.1%} {cause}. {advice(order)}"


def _teachers_order(order: np.ndarray) -> str:
    advice = (
        "For each of the dataset's classes, list the teacher's in teacher.classes, or make the bank again with that "
        "list as --classes."
    )
    if len(order) > MAX_LISTED_CLASSES:
        return advice
    return (
        f"{advice} On these images it fits {','.join(map(str, order))}. If its classes are already listed or matched "
        "by name, those numbers are places in that list."
    )


def _at_chance(guesses: Predictions, vetting: Vetting) -> str | None:
    if not guesses.is_near_chance:
        return None
    if vetting.trusted:
        return f"where chance is {guesses.chance:.1%}. Train it for longer, or ask for fewer teachers."
    return (
        f"where chance is {guesses.chance:.1%}. The likely cause is its normalisation: it gets RGB pixels from 0 to "
        "255, and must normalise them itself. Otherwise its classes are others or in another order, or it was hardly "
        "trained."
    )
