import base64
import io
from collections.abc import Mapping
from typing import Annotated, Any

import numpy as np
import tensorflow as tf
from PIL import Image

from framework import Classify, Dataset, Evaluator, Range, register
from framework.internal import as_evaluated, process_images

from ._softmax import log_softmax

PICTURE_SIDE = 128


@register("evaluator")
def per_class(
    dataset: Dataset, *, every_epoch: bool = False, mistakes: Annotated[int, Range(at_least=0, at_most=200)] = 12
) -> Evaluator:
    """Each class's recall as `recall_NAME`, and in the summary the `confusion` matrix, which the report draws.

    The matrix is a list of [label, guess, count], without the pairs that never occur. A class without test images has
    no recall. A training takes them only at its end, unless `every_epoch` is set. It keeps small pictures of the most
    confident `mistakes` in mistakes.json, which the report shows too.
    """

    def measure(classify: Classify, images: np.ndarray, labels: np.ndarray) -> dict[str, np.ndarray]:
        logarithms = log_softmax(classify(images))
        return {"pairs": np.stack([labels, logarithms.argmax(1)], 1), "confidence": np.exp(logarithms.max(1))}

    def finish(rows: Mapping[str, np.ndarray]) -> dict[str, Any]:
        labels, guesses = rows["pairs"].T
        sizes, hits = (np.bincount(each, minlength=dataset.classes) for each in (labels, labels[labels == guesses]))
        names = dataset.class_names
        if len(set(names)) < len(names):  # As ImageNet's two cranes.
            names = tuple(f"{number}_{name}" for number, name in enumerate(names))
        recalls = {f"recall_{names[label]}": hits[label] / sizes[label] for label in np.flatnonzero(sizes)}
        confusion = np.column_stack(np.unique(rows["pairs"], axis=0, return_counts=True)).tolist()
        wrong = np.flatnonzero(labels != guesses)
        worst = wrong[np.argsort(-rows["confidence"][wrong], kind="stable")[:mistakes]]
        found = np.column_stack([worst, rows["pairs"][worst], rows["confidence"][worst]]).tolist()
        return recalls | {"confusion": confusion} | ({"mistakes": found} if found else {})

    def files(final: Mapping[str, Any]) -> dict[str, Any]:
        return {"mistakes.json": [_described(dataset, *each) for each in final.get("mistakes", ())]} if mistakes else {}

    return Evaluator(measure, finish, skips_interim=not every_epoch, keeps_rows=True, files=files)


def _described(dataset: Dataset, index: float, label: float, guess: float, confidence: float) -> dict[str, Any]:
    """With the image as the network saw it."""
    (pixels,) = process_images(
        dataset.test, np.array([int(index)]), lambda each: as_evaluated(dataset, tf.constant(each))
    )
    pixels = np.asarray(pixels).round().astype(np.uint8)
    picture, file = Image.fromarray(pixels[..., :3] if pixels.shape[-1] >= 3 else pixels[..., 0]), io.BytesIO()
    picture.thumbnail((PICTURE_SIDE, PICTURE_SIDE))
    picture.save(file, "PNG")
    names = {"label": dataset.class_names[int(label)], "guess": dataset.class_names[int(guess)]}
    image = {"image": dataset.test.describe(int(index)).rstrip(","), "png": base64.b64encode(file.getvalue()).decode()}
    return names | {"confidence": confidence} | image
