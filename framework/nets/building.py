"""The circumstances in which a plugin builds its Keras layers."""

import contextlib
import math
import random
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

import keras
import numpy as np

from ..base.errors import InputError
from ..base.files import digest
from .precision import mark_as_loaded

# The weights travel as one vector, whose length must fit in 32 bits.
MAX_VALUES, MAX_ARRAYS = 2**31 - 1, 20_000


def own_seed(seed: int, purpose: str) -> int:
    """For a network that must not start as the student does, under this seed or any other of a sweep."""
    return int(digest(seed, purpose)[:8], 16)


@contextlib.contextmanager
def building(seed: int, keras_seed: int | None = None) -> Iterator[None]:
    """Within this block Keras draws the same weights and gives the same names every time, and refuses absurd sizes.

    Keras' initialisers draw from Python's generator, which may have a seed apart.
    """
    python_state, numpy_state = random.getstate(), np.random.get_state()
    keras.backend.clear_session(free_memory=False)
    keras.utils.set_random_seed(seed)
    random.seed(seed if keras_seed is None else keras_seed)
    add_weight, sizes = keras.Layer.add_weight, {"values": 0, "arrays": 0}

    def counted(layer: keras.Layer, *arguments: Any, **options: Any) -> Any:
        shape: Sequence[Any] = options.get("shape", arguments[0] if arguments else None) or ()
        sizes["values"] += math.prod(size for size in shape if isinstance(size, int))
        sizes["arrays"] += 1
        if sizes["values"] > MAX_VALUES or sizes["arrays"] > MAX_ARRAYS:
            raise InputError(
                f"at its layer {layer.name}, the model passes the limit of {MAX_VALUES:,} values or {MAX_ARRAYS:,} "
                "arrays. Make it narrower or shallower."
            )
        return add_weight(layer, *arguments, **options)

    def loaded(cls: type, config: dict[str, Any]) -> keras.Layer:
        layer = keras.Operation.from_config.__func__(cls, config)
        mark_as_loaded([layer])
        return layer

    try:
        with mock.patch.multiple(keras.Layer, add_weight=counted, from_config=classmethod(loaded)):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
