"""One evaluation of an experiment: which networks are scored on which splits, and with which evaluators."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import tensorflow as tf

from ..base.errors import InputError
from ..base.files import Arrays
from ..config.registry import find
from ..contracts import Teacher
from ..data.subsets import HeldOut
from ..engine.evaluators import Classifier, Evaluators
from ..engine.state import follow_of

if TYPE_CHECKING:
    from .experiment import Experiment


def evaluate_arrays(
    experiment: "Experiment",
    arrays: Arrays,
    ema: Arrays | None,
    teacher: Arrays | None,
    others: Mapping[str, Classifier],
    is_interim: bool,
) -> dict[str, Any]:
    inference, dataset = experiment.inference, experiment.dataset
    test, everything = dataset.test, np.arange(len(dataset.test))
    classifiers = {"student": inference.classifier(experiment.student, ema or arrays)}
    if compared := _compared_teacher(experiment):
        classifiers["teacher"] = inference.teacher_classifier(compared, teacher)
    student = classifiers["student"]
    due = {name: each for name, each in experiment.evaluators.items() if not (is_interim and each.skips_interim)}
    result = inference.evaluate(student, test, everything, Evaluators(due, classifiers) if due else None)

    extras = {name: inference.evaluate(other, test, everything) for name, other in others.items()}
    if isinstance(test, HeldOut):
        extras["validation"] = result
    elif len(experiment.rows.held_out):
        extras["validation"] = inference.evaluate(student, dataset.train, experiment.rows.held_out)
    elif split := experiment.validation_split:
        extras["validation"] = inference.evaluate(student, split, np.arange(len(split)))
    if ema:
        extras["raw"] = inference.evaluate(inference.classifier(experiment.student, arrays), test, everything)
    return result | {f"{kind}_{key}": extra[key] for kind, extra in extras.items() for key in ("loss", "accuracy")}


def try_evaluators(experiment: "Experiment") -> None:
    """On blank images, so that a fault shows before an epoch has been trained."""
    blank = np.zeros((2, experiment.dataset.classes), np.float32)
    names = ["student", "teacher"] if _compared_teacher(experiment) else ["student"]
    trial = Evaluators(experiment.evaluators, dict.fromkeys(names, lambda *_: blank))
    with np.errstate(all="ignore"):
        sums = trial.measure(tf.zeros([2, *experiment.dataset.image_shape]), blank, np.zeros(2, np.int64), 0)
        trial.finish([sums], 2, dict.fromkeys(("loss", "accuracy", "top5_accuracy", "examples")))


def _compared_teacher(experiment: "Experiment") -> Teacher | None:
    """The teacher, if an evaluator asks for it and its outputs come from the images alone."""
    is_asked_for = any("teacher" in find("evaluator", name).needs for name in experiment.evaluators)
    teacher = experiment.teacher if is_asked_for else None
    if follow_of(teacher) and not experiment.training_teacher:
        raise InputError(
            "the teacher follows the student only while a loss uses it, so an evaluator has nothing to compare "
            "with. Turn that evaluator off for this loss."
        )
    return teacher if teacher and type(teacher).read is Teacher.read else None
