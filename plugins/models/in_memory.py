import keras

from framework import InputError, register
from framework.internal import Given


@register("model")
def in_memory(given: Given) -> keras.Model:
    """The Keras model that was passed to `framework.train` or to an `Experiment` as the `student`."""
    if given.student is None:
        raise InputError("the run's student was passed in memory. Pass it again, as framework.train's `student`.")
    return given.student
