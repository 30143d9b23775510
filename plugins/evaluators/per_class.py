from collections.abc import Mapping
from typing import Any

import numpy as np

from framework import Classify, Dataset, Evaluator, register


@register("evaluator")
def per_class(dataset: Dataset, *, every_epoch: bool = False) -> Evaluator:
    """Each class's recall as `recall_NAME`, and in the summary the `confusion` matrix, which the report draws.

    The matrix is a list of [label, guess, count], without the pairs that never occur. A class without test images has
    no recall. A training takes them only at its end, unless `every_epoch` is set.
    """

    def measure(classify: Classify, images: np.ndarray, labels: np.ndarray) -> dict[str, np.ndarray]:
        return {"pairs": np.stack([labels, classify(images).argmax(1)], 1)}

    def finish(rows: Mapping[str, np.ndarray]) -> dict[str, Any]:
        labels, guesses = rows["pairs"].T
        sizes, hits = (np.bincount(each, minlength=dataset.classes) for each in (labels, labels[labels == guesses]))
        names = dataset.class_names
        if len(set(names)) < len(names):  # As ImageNet's two cranes.
            names = tuple(f"{number}_{name}" for number, name in enumerate(names))
        recalls = {f"recall_{names[label]}": hits[label] / sizes[label] for label in np.flatnonzero(sizes)}
        return recalls | {"confusion": np.column_stack(np.unique(rows["pairs"], axis=0, return_counts=True)).tolist()}

    return Evaluator(measure, finish, skips_interim=not every_epoch, keeps_rows=True)
