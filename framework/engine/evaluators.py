"""Running the evaluator plugins."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from ..base.errors import InputError
from ..contracts import Evaluator

# From padded images and the number of a local device to logits.
Classifier = Callable[[tf.Tensor, int], np.ndarray]
# For each evaluator, the sums of its values, or all of them if it keeps its rows.
Sums = dict[str, dict[str, Any]]


@dataclass(frozen=True)
class Evaluators:
    plugins: Mapping[str, Evaluator]
    # By "student" and, if the run has one that sees images, "teacher".
    classifiers: Mapping[str, Classifier]
    # From rows of the test split and a device to the teacher's logits, if it reads them at a size of its own.
    teacher_on_rows: Callable[[np.ndarray, int], np.ndarray] | None = None

    def measure(self, rows: np.ndarray, padded: tf.Tensor, logits: np.ndarray, labels: np.ndarray, device: int) -> Sums:
        """On one batch, of which the student's `logits` are known."""
        own, size = padded[: len(labels)].numpy(), len(padded)
        own.flags.writeable = False

        def classify(images: np.ndarray, by: str = "student") -> np.ndarray:
            if by not in self.classifiers:
                raise InputError(
                    f"an evaluator classifies by '{by}', which needs a teacher that runs networks, and a plugin that "
                    "asks for `teacher`. A bank covers only the training split. Set teacher.name=online."
                )
            if images is own and by == "student":
                return logits.copy()
            if images is own and self.teacher_on_rows:
                return self.teacher_on_rows(np.resize(rows, size), device)[: len(rows)]
            if not len(images):
                return logits[:0]
            # In the evaluation's own shape, so that nothing is compiled again.
            filled = np.pad(images, [(0, -len(images) % size), *[(0, 0)] * (np.ndim(images) - 1)]).astype(np.float32)
            batches = np.split(filled, len(filled) // size)
            return np.concatenate([self.classifiers[by](tf.constant(each), device) for each in batches])[: len(images)]

        sums: Sums = {name: {} for name in self.plugins}
        for name, evaluator in self.plugins.items():
            for key, values in evaluator.measure(classify, own, labels.copy()).items():
                if np.shape(values)[:1] != labels.shape:
                    raise InputError(
                        f"the evaluator {name} gives '{key}' the shape {np.shape(values)}. Return a value per image."
                    )
                sums[name][key] = np.array(values) if evaluator.keeps_rows else np.sum(values, 0, dtype=np.float64)
        return sums

    def finish(self, parts: Sequence[Sums], examples: int, result: dict[str, Any]) -> dict[str, Any]:
        """`result` with the evaluators' numbers, from the sums of all batches."""
        for name, evaluator in self.plugins.items():
            values = {key: [part[name][key] for part in parts] for key in parts[0][name]}
            join = np.concatenate if evaluator.keeps_rows else lambda sums: np.sum(sums, 0) / examples
            result = with_values(result, name, evaluator.finish({key: join(each) for key, each in values.items()}))
        return result


def with_values(result: dict[str, Any], evaluator: str, values: Mapping[str, Any]) -> dict[str, Any]:
    for key, value in values.items():
        if key in result or key in ("step", "epoch", "split") or key.startswith(("validation_", "raw_")):
            raise InputError(f"the evaluator {evaluator} reports '{key}', a name that is taken. Rename it.")
        if np.ndim(value) and not isinstance(value, list):
            raise InputError(f"the evaluator {evaluator} reports '{key}' as an array. Give a number, or a list.")
        # A number that is not finite has no place in JSON, and says nothing about the run's health.
        if np.isfinite(value).all():
            result = result | {key: np.asarray(value).tolist() if np.ndim(value) else float(value)}
    return result
