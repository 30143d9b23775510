"""Faster and more reproducible ways to run stock Keras layers.

They are swapped in only while a model is traced, so every model gains from them and the saved one stays stock.
"""

import contextlib
import contextvars
import functools
import itertools
import math
import threading
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from ..base.private_apis import all_layers, convolutions_through, inlined_convolutions, is_compiling_with_xla
from .batch_norm import fused_batch_norm
from .convolutions import tuned_convolution
from .fusion import COMPOUND_ACTIVATIONS, fused_activation, fused_layer_norm
from .precision import ALWAYS_FLOAT32, pinned_layers

_swapping = threading.RLock()
_are_stock = contextvars.ContextVar("stock_kernels", default=False)


@contextlib.contextmanager
def stock_kernels() -> Iterator[None]:
    """Within this block no kernel is swapped in that follows from the hardware and changes only the rounding."""
    token = _are_stock.set(True)
    try:
        yield
    finally:
        _are_stock.reset(token)


@contextlib.contextmanager
def with_fast_kernels(model: keras.Model, precision: str, fold: bool = False) -> Iterator[None]:
    """Within this block the model computes in `precision`, with the kernels below.

    With `fold`, batch norm is folded into the convolution before it. No gradient then reaches that layer's output.
    """
    policy = keras.DTypePolicy(precision if precision == "float32" else f"mixed_{precision}")
    with _swapping, contextlib.ExitStack() as undo:
        undo.enter_context(inlined_convolutions() if _are_stock.get() else convolutions_through(tuned_convolution))
        pinned = set(map(id, pinned_layers(model)))
        for layer in all_layers(model):
            undo.callback(setattr, layer, "dtype_policy", layer.dtype_policy)
            layer.dtype_policy = "float32" if isinstance(layer, ALWAYS_FLOAT32) or id(layer) in pinned else policy
            if kernel := _kernel_for(layer, fold):
                undo.callback(vars(layer).pop, "call")
                vars(layer)["call"] = functools.partial(kernel, layer)
        yield


def _kernel_for(layer: keras.Layer, fold: bool) -> Callable[..., tf.Tensor] | None:
    if type(layer) is keras.layers.Dropout and layer.rate < 1:
        return _dropout
    if _are_stock.get():
        return None
    if type(layer) is keras.layers.BatchNormalization and not getattr(layer, "renorm", False):
        return functools.partial(fused_batch_norm, fold=fold)
    if type(layer) is keras.layers.Activation and layer.activation in COMPOUND_ACTIVATIONS:
        return fused_activation
    if type(layer) is keras.layers.LayerNormalization:
        return fused_layer_norm
    if type(layer) is keras.layers.Rescaling:
        return _rescaled
    if type(layer) is keras.layers.MaxPooling2D and is_compiling_with_xla():
        return _max_pool if layer.data_format == "channels_last" else None
    return None


def _rescaled(layer: Any, inputs: tf.Tensor) -> tf.Tensor:
    """A value for each of three channels is broadcast several times slower than one for a whole row of pixels."""
    row = tf.ones([size or 1 for size in inputs.shape[2:]], layer.compute_dtype)
    scale, offset = (keras.ops.cast(each, row.dtype) * row for each in (layer.scale, layer.offset))
    return tf.cast(inputs, row.dtype) * scale + offset


def _dropout(layer: Any, inputs: tf.Tensor, training: bool = False) -> tf.Tensor:
    """The same mask with XLA and without. They agree on Philox's raw bits, but not on keys from seeds or on floats."""
    if not training or layer.rate == 0:
        return inputs
    seed, shape = layer.seed_generator.next(), tf.shape(inputs)
    if noise_shape := layer.noise_shape:
        shape = [size or shape[axis] for axis, size in enumerate(noise_shape)]
    bits = tf.raw_ops.StatelessRandomUniformFullIntV2(
        shape=shape,
        key=tf.cast(seed[:1], tf.uint64),
        counter=tf.cast(seed * [0, 1], tf.uint64),
        alg=tf.random.Algorithm.PHILOX.value,
        dtype=tf.int32,
    )
    # A GPU would send int32 to the host to compare it.
    kept = tf.cast(bits, tf.int64) >= int((layer.rate - 0.5) * 2**32)
    return inputs * (tf.cast(kept, inputs.dtype) * (1 / (1 - layer.rate)))


def _max_pool(layer: Any, inputs: tf.Tensor) -> tf.Tensor:
    """The maximum of shifted slices: XLA has no deterministic gradient for the pooling op."""
    paddings, slices = [], []
    for size, window, stride in zip(inputs.shape[1:3], layer.pool_size, layer.strides, strict=True):
        count = math.ceil((size if layer.padding == "same" else size - window + 1) / stride)
        span = (count - 1) * stride + 1
        missing = max(span + window - 1 - size, 0)
        paddings.append([missing // 2, missing - missing // 2])
        slices.append([slice(shift, shift + span, stride) for shift in range(window)])
    padded = tf.pad(inputs, [[0, 0], *paddings, [0, 0]], constant_values=tf.cast(-math.inf, inputs.dtype))
    return functools.reduce(tf.maximum, (padded[:, rows, columns] for rows, columns in itertools.product(*slices)))
