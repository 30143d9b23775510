from typing import Annotated

from framework import Dataset, Incidental, InputError, Plan, Rows, StoredNetwork, register
from framework.internal import Given

from .online import Online


@register("teacher", "in_memory")
class InMemory(Online):
    """As `online`, for the Keras model that was passed to `framework.train` or to an `Experiment` as the `teacher`."""

    def __init__(
        self,
        dataset: Dataset,
        plan: Plan,
        rows: Rows,
        given: Given,
        *,
        classes: tuple[int | str, ...] = (),
        scan: Annotated[bool, Incidental()] = True,
    ) -> None:
        if given.teacher is None:
            raise InputError("the run's teacher was passed in memory. Pass it again, as framework.train's `teacher`.")
        self.adopt(
            [StoredNetwork.of(given.teacher) or StoredNetwork(given.teacher)], dataset, plan, rows, classes, scan
        )
