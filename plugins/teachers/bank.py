from collections.abc import Sequence
from typing import Annotated

import numpy as np
import tensorflow as tf

from framework import (
    Bank,
    Dataset,
    Incidental,
    InputError,
    Location,
    Plan,
    Teacher,
    TeacherOutputs,
    Tensors,
    Vetting,
    register,
)


class StoredLogits(Teacher):
    """Serves a bank: every view of an example gets that example's row."""

    bank: Bank
    _order: Sequence[int] | None = None

    def __init__(self, plan: Plan) -> None:
        if plan.mixed:
            raise InputError(
                "stored logits belong to unmixed images, so they cannot teach under a mix. "
                "Set teacher.name=online, or mix.name=none."
            )

    def read(self, indices: np.ndarray) -> np.ndarray:
        logits = self.bank.read(indices)
        return logits if self._order is None else logits[..., self._order]

    def reorder(self, order: Sequence[int]) -> None:
        self._order, self.vetting = order, self.vetting and self.vetting.in_order(order)

    def predict(self, weights: Tensors, views: tf.Tensor, stored: tf.Tensor, features: Sequence[str]) -> TeacherOutputs:
        return TeacherOutputs(tf.tile(stored[:, None], [1, views.shape[1], 1, 1]))


@register("teacher")
def bank(dataset: Dataset, plan: Plan, *, path: Location, scan: Annotated[bool, Incidental()] = True) -> Teacher:
    """Stored logits: a memory-mapped .npy [examples, classes, teachers].

    `scan` checks once that every row is finite and that the rows belong to this dataset's images, and scores
    the teachers, so that a wrong one is refused and the best comes first.
    """
    teacher = StoredLogits(plan)
    teacher.bank = Bank(path, dataset, scan)
    teacher.count, teacher.fingerprint = teacher.bank.count, teacher.bank.fingerprint
    teacher.trained_on, teacher.objections = teacher.bank.trained_on, teacher.bank.objections
    if scan:
        titles = [f"teacher {number} of the bank {path}" for number in range(teacher.count)]
        teacher.vetting = Vetting(titles, reorder=teacher.reorder)
    return teacher
