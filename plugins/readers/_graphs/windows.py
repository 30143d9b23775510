"""Convolutions, pooling and padding. Each function has the name and the arguments of an ATen operation."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import layers, ops

from .values import LOWEST, Constant, Site, Value, channels_last

IMAGES = channels_last(4)


def convolution(
    site: Site,
    x: Value,
    weight: Constant | Value,
    bias: Constant | Value | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    transposed: bool,
    groups: int,
    **_: Any,
) -> Value:
    filters, channels, *window = weight.shape
    if transposed or len(window) > 2:
        raise NotImplementedError("it is transposed or has three axes")
    order, strides, rates = channels_last(len(x.order)), _each(stride, len(window)), _each(dilation, len(window))
    spans = [(size - 1) * rate + 1 for size, rate in zip(window, rates, strict=True)]
    inputs, mode = _padded(x.arranged(order), [(each, each) for each in _each(padding, len(window))], spans, strides)
    axes, is_depthwise = (*range(2, len(order)), 1, 0), channels == 1 < groups and len(set(strides)) == 1
    if isinstance(weight, Value) or isinstance(bias, Value):  # Such as a kernel that forward() standardises.
        kernel = site.value(weight).arranged(axes)
        kernel = ops.reshape(kernel, (*window, groups, filters // groups)) if is_depthwise else kernel
        # Keras loads a stored tuple of strides as a list, which its depthwise operation cannot take.
        convolve, steps = (ops.depthwise_conv, strides[0]) if is_depthwise else (ops.conv, strides)
        outputs = convolve(inputs, kernel, steps, mode, dilation_rate=rates[0] if len(set(rates)) == 1 else rates)
        return Value(ops.add(outputs, site.operand(bias, (0,))) if bias else outputs, order)
    options: dict[str, Any] = {"kernel_size": window, "strides": strides, "padding": mode, "dilation_rate": rates}
    if is_depthwise:
        kind = f"DepthwiseConv{len(window)}D"
        options["depth_multiplier"] = filters // groups
    else:
        kind = f"Conv{len(window)}D"
        options |= {"filters": filters, "groups": groups}
    weights = [weight.transposed(*axes), bias]
    return Value(site.layer(getattr(layers, kind), inputs, weights, use_bias=bool(bias), **options), order)


def max_pool2d_with_indices(
    site: Site, x: Value, kernel_size: list[int], stride: list[int], padding: list[int], dilation: list[int], **_: Any
) -> list[Value]:
    if max(_each(dilation)) > 1:
        raise NotImplementedError("it is dilated")
    window, strides = _each(kernel_size), _each(stride or kernel_size)
    sides = _sides(x, site.shape[0], window, strides, _each(padding))
    inputs, mode = _padded(x.arranged(IMAGES), sides, window, strides, LOWEST * (not x.is_rectified))
    return [Value(layers.MaxPooling2D(window, strides, mode)(inputs), IMAGES)]


def avg_pool2d(
    site: Site,
    x: Value,
    kernel_size: list[int],
    stride: list[int],
    padding: list[int],
    count_include_pad: bool,
    divisor_override: int | None,
    **_: Any,
) -> Value:
    window, strides, pads = _each(kernel_size), _each(stride or kernel_size), _each(padding)
    sides = _sides(x, site.shape, window, strides, pads)
    inputs = x.arranged(IMAGES)
    pooled = layers.AveragePooling2D(window, strides)(layers.ZeroPadding2D(sides)(inputs) if np.any(sides) else inputs)
    counts = []
    for size, count, span, step, pad in zip(x.shape[2:], site.shape[2:], window, strides, pads, strict=True):
        starts, counted = np.arange(count) * step - pad, pad * count_include_pad
        counts.append(np.minimum(starts + span, size + counted) - np.maximum(starts, -counted))
    factors = np.prod(window) / (divisor_override or np.outer(*counts)[..., None])
    return Value(pooled if np.all(factors == 1) else ops.multiply(pooled, np.float32(factors)), IMAGES)


def adaptive_avg_pool2d(site: Site, x: Value, output_size: list[int]) -> Value:
    inputs = x.arranged(IMAGES)
    if max(output_size) == 1:
        return Value(layers.GlobalAveragePooling2D(keepdims=True)(inputs), IMAGES)
    window, rest = np.divmod(inputs.shape[1:3], output_size)
    if rest.any():
        return Value(layers.AdaptiveAveragePooling2D(tuple(output_size))(inputs), IMAGES)
    return Value(layers.AveragePooling2D(window.tolist())(inputs) if window.max() > 1 else inputs, IMAGES)


def adaptive_max_pool2d(site: Site, x: Value, output_size: list[int]) -> list[Value]:
    if max(output_size) == 1:
        return [Value(layers.GlobalMaxPooling2D(keepdims=True)(x.arranged(IMAGES)), IMAGES)]
    return [Value(layers.AdaptiveMaxPooling2D(tuple(output_size))(x.arranged(IMAGES)), IMAGES)]


def constant_pad_nd(site: Site, x: Value, pad: list[int], value: float) -> Value:
    sides = [(0, 0)] * (len(x.order) - len(pad) // 2) + list(zip(pad[::2], pad[1::2], strict=True))[::-1]
    sides = [sides[dim] for dim in x.order]
    if not np.any(sides):
        return x
    if len(sides) == 4 and not np.any([*sides[0], *sides[3], value]):
        return x.like(layers.ZeroPadding2D(tuple(sides[1:3]))(x.tensor))
    return x.like(ops.pad(x.tensor, tuple(sides), constant_values=max(value, LOWEST)))


def upsample_bilinear2d(site: Site, x: Value, align_corners: bool = False, **_: Any) -> Value:
    if align_corners:
        raise NotImplementedError("it aligns the corners")
    return Value(layers.Resizing(*site.shape[2:])(x.arranged(IMAGES)), IMAGES)


def resample(site: Site, x: Value, rows: list[list[float]], columns: list[list[float]]) -> Value:
    """Any of PyTorch's resizings of a table of positions, by its matrices from the old places to the new."""
    across = ops.matmul(x.arranged(), np.array(columns, np.float32))
    return Value(ops.matmul(ops.swapaxes(across, 2, 3), np.array(rows, np.float32)), (0, 1, 3, 2))


def _each(values: Any, count: int = 2) -> tuple[int, ...]:
    return tuple(np.resize(values, count).tolist())


def _sides(x: Value, shape: Any, *geometry: Sequence[int]) -> list[tuple[int, int]]:
    """A pooling's padding, with what its `ceil_mode` adds at the far sides."""
    each = zip(x.shape[2:], shape[2:], *geometry, strict=True)
    return [(pad, max(pad, (count - 1) * step + span - size - pad)) for size, count, span, step, pad in each]


def _padded(
    inputs: keras.KerasTensor, sides: Any, spans: Sequence[int], strides: Sequence[int], fill: float = 0.0
) -> tuple[keras.KerasTensor, str]:
    """The input and the `padding` of a windowed layer. With a stride, "same" pads the far side more than PyTorch."""
    if not np.any(sides):
        return inputs, "valid"
    if max(strides) == 1 and all(a == b == (span - 1) / 2 for (a, b), span in zip(sides, spans, strict=True)):
        return inputs, "same"
    if fill or len(sides) == 1:
        return ops.pad(inputs, ((0, 0), *sides, (0, 0)), constant_values=fill), "valid"
    return layers.ZeroPadding2D(tuple(sides))(inputs), "valid"


OPERATIONS = {
    each.__name__: each
    for each in (
        convolution,
        max_pool2d_with_indices,
        avg_pool2d,
        adaptive_avg_pool2d,
        adaptive_max_pool2d,
        constant_pad_nd,
        upsample_bilinear2d,
        resample,
    )
}
