"""What the formats have in common."""

import contextlib
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import keras
import numpy as np
import tensorflow as tf

from framework import InputError, StillhouseError
from framework.internal import layers_by_path

from ..runtimes import INPUT, OUTPUT, Runtime, silenced

# Protocol buffers and flat buffers end at 2 GiB.
MAX_VALUES = 500_000_000


class Operation(NamedTuple):
    name: str
    # The size of its kernel, if it has one.
    weights: int


class Format(ABC):
    """A network in float, as `data`."""

    title: str
    runtime: type[Runtime]
    data: bytes

    def __init__(self, model: keras.Model, shape: Sequence[int]) -> None:
        if model.count_params() > MAX_VALUES:
            raise InputError(
                f"the network has over {MAX_VALUES:,} values, the limit of {self.title}. Use a SavedModel."
            )
        for layer in (model, *layers_by_path(model).values()):  # As evaluation computes.
            layer.dtype_policy = "float32"
        arrays = [
            [each.numpy() for each in kind] for kind in (model.trainable_variables, model.non_trainable_variables)
        ]

        def forward(pixels: tf.Tensor) -> dict[str, tf.Tensor]:
            """With constants for weights, so that nothing of dropout or of the statistics' updates is left."""
            constants = tf.nest.map_structure(tf.constant, arrays)
            (logits,) = tf.nest.flatten(model.stateless_call(*constants, pixels, training=False)[0])
            return {OUTPUT: with_both_logits(logits)}

        self._signature = [tf.TensorSpec([None, *shape], tf.float32, INPUT)]
        self._forward = tf.function(forward, input_signature=self._signature, autograph=False)
        with self.converting():
            self._folder = tempfile.TemporaryDirectory(prefix="stillhouse-")
            self._scratch = Path(self._folder.name)
            with _in_plain_operations():
                self._forward.get_concrete_function()
            self.data = self._converted()

    @abstractmethod
    def _converted(self) -> bytes: ...

    @abstractmethod
    def calibrate(self, images: np.ndarray) -> list[Operation]:
        """Returns the operations in order."""

    @abstractmethod
    def in_int8(self, but: Collection[str]) -> bytes:
        """After `calibrate`. The operations with these names stay in float."""

    @abstractmethod
    def kernels(self) -> list[Operation]:
        """The operations in order, with the sizes of their kernels."""

    @abstractmethod
    def with_int8_weights(self, but: Collection[str]) -> bytes:
        """After `kernels`. Those are stored in 8 bits and computed with in float, but for the ones with these names."""

    @abstractmethod
    def with_facts(self, data: bytes, facts: dict[str, Any]) -> bytes: ...

    def run(self, data: bytes, threads: int = 0) -> Runtime:
        with self.converting():
            return self.runtime(data, threads)

    def lacking(self, operations: Collection[str]) -> InputError:
        return InputError(
            f"{self.title} has no operation for TensorFlow's {', '.join(sorted(operations))}, which the network uses. "
            "Replace that layer, or export to another format."
        )

    @contextlib.contextmanager
    def converting(self) -> Iterator[None]:
        """The converters print much, also from C++, and fail in many ways."""
        try:
            with silenced():
                yield
        except StillhouseError:
            raise
        except OSError as error:
            raise StillhouseError(
                f"cannot write to {tempfile.gettempdir()}: {error.strerror or error}. Free some space, or set TMPDIR."
            ) from None
        except Exception as error:
            cause = " ".join(str(error).split())[:300]
            raise InputError(f"the network cannot be made {self.title} ({cause}). Export to another format.") from None


@contextlib.contextmanager
def _in_plain_operations() -> Iterator[None]:
    """Keras calls a grouped convolution as a function of its own, and an exact GELU has an erfc, which ONNX lacks."""

    def gelu(features: tf.Tensor, approximate: bool = False, stock: Any = tf.nn.gelu) -> tf.Tensor:
        return stock(features, True) if approximate else 0.5 * features * (1 + tf.math.erf(features / 2**0.5))

    with contextlib.ExitStack() as undo:
        undo.callback(tf.config.run_functions_eagerly, tf.config.functions_run_eagerly())
        tf.config.run_functions_eagerly(True)
        undo.enter_context(mock.patch.object(tf.nn, "gelu", gelu))
        yield


def in_8_bits(kernel: np.ndarray, axis: int) -> tuple[np.ndarray, np.ndarray]:
    """Whole numbers from -127 to 127, and for each output channel on this axis the scale that restores them."""
    others = tuple(each for each in range(kernel.ndim) if each != axis % kernel.ndim)
    scales = np.maximum(np.abs(kernel).max(others, keepdims=True) / 127, np.finfo(np.float32).tiny)
    return np.round(kernel / scales).astype(np.int8), scales.astype(np.float32)


def with_both_logits(logits: tf.Tensor) -> tf.Tensor:
    """A single logit is the second class's lead, and the largest of one would always be the first."""
    return tf.pad(logits, [[0, 0], [1, 0]]) if logits.shape[-1] == 1 else logits
