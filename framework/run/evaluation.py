"""One evaluation: which networks are scored on which splits, and with which evaluators."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from ..base.files import Arrays
from ..contracts import Evaluator, Split, Teacher
from ..engine.evaluators import Classifier, Evaluators
from ..engine.inference import Inference
from ..nets.network import Network


@dataclass(frozen=True)
class Evaluation:
    inference: Inference
    student: Network
    validation: Split | None
    evaluators: Mapping[str, Evaluator]
    # If an evaluator asks for it.
    teacher: Teacher | None

    def score(
        self,
        arrays: Arrays,
        ema: Arrays | None,
        teacher: Arrays | None,
        others: Mapping[str, Classifier],
        is_interim: bool,
    ) -> dict[str, Any]:
        inference, test = self.inference, self.inference.dataset.test
        student = inference.classifier(self.student, ema or arrays)
        classifiers = {"student": student}
        if self.teacher and self._teacher_sees_images:
            classifiers["teacher"] = inference.teacher_classifier(self.teacher, teacher)
        due = {name: each for name, each in self.evaluators.items() if not (is_interim and each.skips_interim)}
        result = inference.evaluate(student, test, evaluators=Evaluators(due, classifiers) if due else None)

        extras = {name: inference.evaluate(other, test) for name, other in others.items()}
        if self.validation:
            extras["validation"] = inference.evaluate(student, self.validation)
        if ema:
            extras["raw"] = inference.evaluate(inference.classifier(self.student, arrays), test)
        return result | {f"{kind}_{key}": extra[key] for kind, extra in extras.items() for key in ("loss", "accuracy")}

    def try_evaluators(self) -> None:
        """On blank images, so that a broken one shows before an epoch has been trained."""
        dataset = self.inference.dataset
        blank = np.zeros((2, dataset.classes), np.float32)
        names = ["student", "teacher"] if self._teacher_sees_images else ["student"]
        trial = Evaluators(self.evaluators, dict.fromkeys(names, lambda *_: blank))
        with np.errstate(all="ignore"):
            sums = trial.measure(tf.zeros([2, *dataset.image_shape]), blank, np.zeros(2, np.int64), 0)
            trial.finish([sums], 2, dict.fromkeys(("loss", "accuracy", "top5_accuracy", "examples")))

    @property
    def _teacher_sees_images(self) -> bool:
        return self.teacher is not None and type(self.teacher).read is Teacher.read
