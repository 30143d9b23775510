from framework import Dataset, InputError, register
from framework.internal import Given


@register("dataset")
def in_memory(given: Given) -> Dataset:
    """The `dataset` that was passed to `framework.train` or to an `Experiment`."""
    if given.dataset is None:
        raise InputError("the run's dataset was passed in memory. Pass it again, or name a dataset in dataset.name.")
    return given.dataset
