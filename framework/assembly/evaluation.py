"""One evaluation: which networks are scored on which splits, and with which evaluators."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from ..base.files import Arrays
from ..contracts import Evaluator, Probe, Split, Teacher
from ..engine.evaluators import Classifier, Evaluators, with_values
from ..engine.inference import Inference
from ..engine.probe import HessianProbe
from ..hardware.cluster import on_chief
from ..nets.network import Network
from ..nets.resizing import resizer


@dataclass(frozen=True)
class Evaluation:
    inference: Inference
    student: Network
    test_split: Callable[[], Split]
    validation: Split | None
    evaluators: Mapping[str, Evaluator]
    # If an evaluator asks for it.
    teacher: Teacher | None
    # Reads the images at the teacher's size.
    teacher_inference: Inference
    landscape: HessianProbe

    def score(
        self,
        arrays: Arrays,
        ema: Arrays | None,
        teacher: Arrays | None,
        others: Mapping[str, Classifier],
        is_interim: bool,
    ) -> dict[str, Any]:
        inference, test = self.inference, self.test_split()
        student = inference.classifier(self.student, ema or arrays)
        due = {name: each for name, each in self.evaluators.items() if not (is_interim and each.skips_interim)}
        result = inference.evaluate(student, test, evaluators=self._measuring(due, student, teacher) if due else None)
        if due:
            result = on_chief(lambda: _probed(due, self.landscape.at(ema or arrays), result))

        extras = {name: inference.evaluate(other, test) for name, other in others.items()}
        if self.validation:
            extras["validation"] = inference.evaluate(student, self.validation)
        if ema:
            extras["raw"] = inference.evaluate(inference.classifier(self.student, arrays), test)
        result |= {f"{kind}_{key}": extra[key] for kind, extra in extras.items() for key in ("loss", "accuracy")}
        if inference.dataset.test.has_labels:
            return result
        return {key.replace("accuracy", "agreement"): each for key, each in result.items() if key != "teacher_accuracy"}

    def try_evaluators(self) -> None:
        """On blank images, so that a broken one shows before an epoch has been trained."""
        dataset, rows = self.inference.dataset, np.zeros(2, np.int64)
        blank = np.zeros((2, dataset.classes), np.float32)
        names = ["student", "teacher"] if self.teacher and self.teacher.sees_images else ["student"]
        trial = Evaluators(self.evaluators, dict.fromkeys(names, lambda *_: blank))
        with np.errstate(all="ignore"):
            sums = trial.measure(rows, tf.zeros([2, *dataset.image_shape]), blank, rows, 0)
            result = trial.finish([sums], 2, dict.fromkeys(("loss", "accuracy", "top5_accuracy", "examples")))
            _probed(self.evaluators, self.landscape.at(self.student.arrays(), is_trial=True), result)

    def _measuring(self, due: Mapping[str, Evaluator], student: Classifier, arrays: Arrays | None) -> Evaluators:
        if not self.teacher or not self.teacher.sees_images:
            return Evaluators(due, {"student": student})
        own, theirs = self.inference.dataset, self.teacher_inference
        teacher, resize = (
            theirs.teacher_classifier(self.teacher, arrays),
            resizer(own.image_shape, theirs.dataset.image_shape),
        )
        classifiers = {"student": student, "teacher": lambda images, device: teacher(resize(images), device)}
        if theirs is self.inference:
            return Evaluators(due, classifiers)
        return Evaluators(due, classifiers, lambda rows, device: teacher(theirs.images(own.test, rows), device))


def _probed(evaluators: Mapping[str, Evaluator], probe: Probe, result: dict[str, Any]) -> dict[str, Any]:
    for name, evaluator in evaluators.items():
        result = with_values(result, name, evaluator.probe(probe))
    return result
