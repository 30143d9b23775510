"""ATen's operations in stock Keras. Each function takes the site, the first tensor as `x`, and ATen's arguments."""

import itertools
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import layers, ops

from . import windows
from .values import LOWEST, Constant, Site, Value, channels_last

Operand = Value | Constant
OPERATIONS: dict[str, Callable[..., Any]] = dict(windows.OPERATIONS)

ACTIVATIONS = ("relu", "leaky_relu", "prelu", "hardtanh", "hardswish", "gelu", "silu", "mish", "elu", "tanh")


def operation(*names: str) -> Callable[[Any], Any]:
    def add(function: Callable[..., Any]) -> Callable[..., Any]:
        OPERATIONS.update(dict.fromkeys(names, function))
        return function

    return add


@operation("linear")
def _linear(site: Site, x: Operand, weight: Operand, bias: Operand | None) -> Value:
    """forward() may have computed the weight or the bias, which no layer can then hold."""
    x = site.value(x).ending_in(1)
    own_bias = bias if isinstance(weight, Constant) and isinstance(bias, Constant) else None
    if isinstance(weight, Value):
        outputs = ops.matmul(x.tensor, weight.arranged((1, 0)))
    else:
        weights = [weight.transposed(1, 0), own_bias]
        outputs = site.layer(layers.Dense, x.tensor, weights, units=weight.shape[0], use_bias=bool(own_bias))
    return x.like(outputs if bias is own_bias else ops.add(outputs, site.operand(bias, (0,))))


def _normalised(site: Site, kind: type, x: Value, affine: list[Any], *statistics: Constant, **options: Any) -> Any:
    scale, centre = affine
    return [
        x.like(site.layer(kind, x.tensor, [*affine, *statistics], scale=bool(scale), center=bool(centre), **options))
    ]


def _channels_last(x: Value) -> Value:
    return Value(x.arranged(order := channels_last(len(x.order))), order)


@operation("_native_batch_norm_legit_no_training")
def _batch_norm(
    site: Site, x: Value, weight: Any, bias: Any, running_mean: Any, running_var: Any, momentum: float, eps: float
) -> list[Value]:
    statistics, options = (running_mean, running_var), {"momentum": 1 - (momentum or 0.1), "epsilon": eps}
    return _normalised(site, layers.BatchNormalization, _channels_last(x), [weight, bias], *statistics, **options)


@operation("_native_batch_norm_legit")
def _standardised(
    site: Site, x: Value, weight: Any, bias: Any, training: bool, momentum: float, eps: float
) -> list[Value]:
    """A batch norm that keeps no statistics, which is how BiT and NFNets standardise their kernels."""
    x = site.value(x)
    axes = tuple(axis for axis, dim in enumerate(x.order) if dim != 1)
    centred = x.tensor - ops.mean(x.tensor, axes, keepdims=True)
    outputs = centred * ops.rsqrt(ops.mean(ops.square(centred), axes, keepdims=True) + eps)
    per_channel = [size if dim == 1 else 1 for dim, size in enumerate(x.shape)]
    for given, function in ((weight, ops.multiply), (bias, ops.add)):
        outputs = function(outputs, site.value(given).with_shape(per_channel).arranged(x.order)) if given else outputs
    return [x.like(outputs)]


@operation("dropout")
def _dropout(site: Site, x: Value, p: float, shared_axes: list[int], **_: Any) -> Value:
    """Stochastic depth is a dropout in which all of an image's values share a draw."""
    if not p:
        return x
    noise_shape = [1 if dim in shared_axes else None for dim in x.order] if shared_axes else None
    layer = layers.Dropout(round(p, 9), noise_shape, name=site.name(f"{site.module}_dropout".lstrip("_")))
    return Value(layer(x.tensor), x.order, x.is_rectified)


@operation("native_layer_norm")
def _layer_norm(site: Site, x: Operand, normalized_shape: list[int], weight: Any, bias: Any, eps: float) -> list[Value]:
    count = len(normalized_shape)
    options = {"axis": list(range(-count, 0)), "epsilon": eps}
    return _normalised(site, layers.LayerNormalization, site.value(x).ending_in(count), [weight, bias], **options)


@operation("native_group_norm")
def _group_norm(site: Site, x: Value, weight: Any, bias: Any, group: int, eps: float, **_: Any) -> list[Value]:
    return _normalised(site, layers.GroupNormalization, _channels_last(x), [weight, bias], groups=group, epsilon=eps)


def _activated(site: Site, x: Value, kind: type, *arguments: Any, **options: Any) -> Value:
    return x.like(kind(*arguments, name=site.name(f"{site.module}_activation".lstrip("_")), **options)(x.tensor))


def _activation(name: str) -> Callable[..., Value]:
    return lambda site, x, **_: _activated(site, x, layers.Activation, name)


OPERATIONS |= {name: _activation(name) for name in ("sigmoid", "tanh", "silu", "mish", "softplus", "elu")}
OPERATIONS |= {"hardswish": _activation("hard_silu"), "hardsigmoid": _activation("hard_sigmoid")}


@operation("relu", "leaky_relu")
def _relu(site: Site, x: Value, negative_slope: float = 0.0) -> Value:
    if negative_slope:
        return _activated(site, x, layers.LeakyReLU, negative_slope)
    return Value(_activated(site, x, layers.ReLU).tensor, x.order, is_rectified=True)


@operation("prelu")
def _prelu(site: Site, x: Value, weight: Constant) -> Value:
    x = _channels_last(x)
    shared = list(range(1, len(x.order) - (weight.array.size > 1)))
    return x.like(site.layer(layers.PReLU, x.tensor, [weight], shared_axes=shared or None))


@operation("gelu")
def _gelu(site: Site, x: Value, approximate: str) -> Value:
    return x.like(ops.gelu(x.tensor, True)) if approximate == "tanh" else _activated(site, x, layers.Activation, "gelu")


@operation("hardtanh", "clamp")
def _clamp(site: Site, x: Value, **bounds: Any) -> Value:
    low, high = (bounds.get(name, bounds.get(f"{name}_val")) for name in ("min", "max"))
    if low == 0:
        return _activated(site, x, layers.ReLU, high)
    x = x if low is None else OPERATIONS["maximum"](site, x, other=low)
    return x if high is None else OPERATIONS["minimum"](site, x, other=high)


def _elementwise(function: Callable[..., keras.KerasTensor]) -> Callable[..., Value]:
    def apply(site: Site, x: Any, alpha: float = 1, rounding_mode: str | None = None, **others: Any) -> Value:
        if alpha != 1 or rounding_mode:
            raise NotImplementedError("it scales or rounds")
        given = [x, *others.values()]
        widest = (each for each in given if isinstance(each, Value) and len(each.order) == len(site.shape))
        largest = max(widest, key=lambda each: np.prod([size or 2 for size in each.shape]), default=None)
        order = largest.order if largest else tuple(range(len(site.shape)))
        given = given if any(isinstance(each, Value) for each in given) else [site.value(each) for each in given]
        return Value(function(*(site.operand(each, order) for each in given)), order)

    return apply


_SAME_NAMES = ("maximum", "minimum", "sqrt", "rsqrt", "exp", "log", "abs", "erf", "reciprocal", "sin", "cos")
_OTHER_NAMES = {"sub": "subtract", "mul": "multiply", "div": "true_divide", "pow": "power", "neg": "negative"}
OPERATIONS |= {name: _elementwise(getattr(ops, _OTHER_NAMES.get(name, name))) for name in (*_SAME_NAMES, *_OTHER_NAMES)}
OPERATIONS["where"] = lambda site, x, condition, other: _elementwise(ops.where)(site, condition, chosen=x, other=other)


def _is_zero(given: Any) -> bool:
    return isinstance(given, Constant) and not given.parameter and not given.array.any()


@operation("add")
def _add(site: Site, x: Any, other: Any, alpha: float = 1) -> Value:
    """transformers adds a mask of zeros to every table of attention scores."""
    if _is_zero(other) and isinstance(x, Value) and list(x.shape) == site.shape:
        return x
    return _elementwise(ops.add)(site, x, alpha, other=other)


def _reduction(function: Callable[..., keras.KerasTensor]) -> Callable[..., Value]:
    def apply(site: Site, x: Value, dim: list[int], keepdim: bool, **_: Any) -> Value:
        axes = tuple(sorted(map(x.axis, dim)))
        if function is ops.mean and axes == (1, 2) and len(x.order) == 4:
            tensor = layers.GlobalAveragePooling2D(keepdims=keepdim)(x.tensor)
        else:
            tensor = function(x.tensor, axes, keepdims=keepdim)
        left = [each for axis, each in enumerate(x.order) if keepdim or axis not in axes]
        return Value(tensor, tuple(map(sorted(left).index, left)))

    return apply


OPERATIONS |= {"mean": _reduction(ops.mean), "sum": _reduction(ops.sum), "amax": _reduction(ops.max)}


@operation("var")
def _variance(site: Site, x: Value, dim: list[int], correction: float | None, keepdim: bool) -> Value:
    count, variance = np.prod([x.shape[each] for each in dim]), _reduction(ops.var)(site, x, dim, keepdim)
    return variance.like(variance.tensor * float(count / (count - (1 if correction is None else correction))))


@operation("linalg_vector_norm")
def _norm(site: Site, x: Value, ord: float, dim: list[int], keepdim: bool, **_: Any) -> Value:
    if ord != 2:
        raise NotImplementedError("it is not Euclidean")
    # The root has no gradient at zero, where PyTorch's is zero.
    squares = _reduction(ops.sum)(site, x.like(ops.square(x.tensor)), dim, keepdim)
    return squares.like(ops.sqrt(ops.maximum(squares.tensor, 1e-30)))


@operation("_softmax")
def _softmax(site: Site, x: Value, dim: int, **_: Any) -> Value:
    return x.like(layers.Softmax(-1 if x.axis(dim) == len(x.order) - 1 else x.axis(dim))(x.tensor))


@operation("_log_softmax")
def _log_softmax(site: Site, x: Value, dim: int, **_: Any) -> Value:
    return x.like(ops.log_softmax(x.tensor, x.axis(dim)))


@operation("matmul", "bmm", "mm")
def _product(site: Site, x: Operand, other: Any = None, mat2: Any = None) -> Value:
    other = other or mat2
    if isinstance(other, Constant) and other.parameter and other.array.ndim == 2:
        return _linear(site, x, other.transposed(1, 0), None)
    return Value.plain(ops.matmul(site.value(x).arranged(), site.value(other).arranged()))


@operation("addmm")
def _product_and_sum(site: Site, x: Any, mat1: Value, mat2: Operand, **_: Any) -> Value:
    return OPERATIONS["add"](site, _product(site, mat1, mat2), other=x)


@operation("scaled_dot_product_attention")
def _attention(
    site: Site,
    query: Operand,
    key: Value,
    value: Value,
    attn_mask: Any,
    dropout_p: float,
    is_causal: bool,
    scale: Any,
    **_: Any,
) -> Value:
    query, rank = site.value(query), len(key.order)
    if is_causal:
        raise NotImplementedError("it is causal")
    if isinstance(attn_mask, Constant) and attn_mask.array.dtype == bool:
        attn_mask = Constant(np.where(attn_mask.array, 0, LOWEST).astype(np.float32), attn_mask.shape, None)
    scaled = query.arranged() * (scale or float(query.tensor.shape[query.axis(-1)]) ** -0.5)
    scores = ops.matmul(scaled, key.arranged((*range(rank - 2), rank - 1, rank - 2)))
    if attn_mask and not _is_zero(attn_mask):
        scores = ops.add(scores, site.operand(attn_mask, tuple(range(rank))))
    shares = _dropout(site, Value.plain(layers.Softmax()(scores)), dropout_p, [])
    return Value.plain(ops.matmul(shares.tensor, value.arranged()))


@operation("view", "_unsafe_view", "squeeze", "unsqueeze")
def _reshape(site: Site, x: Operand, **_: Any) -> Value:
    return site.value(x).with_shape(site.shape)


@operation("expand", "repeat")
def _expand(site: Site, x: Value, **_: Any) -> Value:
    return site.expanded(x, site.shape)


@operation("permute")
def _permute(site: Site, x: Value, dims: list[int]) -> Value:
    places = [dim % len(dims) for dim in dims]
    return Value(x.tensor, tuple(map(places.index, x.order)))


@operation("clone", "alias", "_to_copy")
def _unchanged(site: Site, x: Value, **_: Any) -> Value:
    return x


@operation("detach")
def _detach(site: Site, x: Value) -> Value:
    return x.like(ops.stop_gradient(x.tensor))


@operation("copy")
def _copy(site: Site, src: Operand, **_: Any) -> Value:
    return site.expanded(site.value(src), site.shape)


@operation("getitem")
def _item(site: Site, x: list[Value], index: int) -> Value:
    if index >= len(x):
        raise NotImplementedError("it reads a layer's indices or statistics")
    return x[index]


@operation("cat")
def _concatenate(site: Site, tensors: list[Operand], dim: int) -> Value:
    first = next((each for each in tensors if isinstance(each, Value)), None) or site.value(tensors[0])
    parts = [site.value(each).arranged(first.order) for each in tensors if 0 not in each.shape]
    return first.like(layers.Concatenate(first.axis(dim))(parts) if len(parts) > 1 else parts[0])


@operation("stack")
def _stack(site: Site, tensors: list[Operand], dim: int) -> Value:
    return Value.plain(ops.stack([site.value(each).arranged() for each in tensors], dim))


@operation("slice")
def _slice(site: Site, x: Value, dim: int, start: int | None, end: int | None, step: int = 1) -> Value:
    size, axis = x.shape[dim], x.axis(dim)
    if size is None or (picked := range(size)[start:end:step]) == range(size):
        return x
    if not axis:  # Keras cannot slice the first axis of a symbolic tensor.
        return x.like(ops.take(x.tensor, np.array(picked, np.int32), 0))
    return x.like(
        x.tensor[(slice(None),) * axis + (slice(picked.start, picked.stop if picked.stop < size else None, step),)]
    )


@operation("slice_scatter")
def _overwrite(site: Site, x: Value, src: Value, dim: int, start: int | None, end: int | None, step: int) -> Value:
    """What an operation in place on a slice becomes."""
    if step != 1:
        raise NotImplementedError("it has a step")
    size = x.shape[dim] or 1
    start, end, _ = slice(start, end).indices(size)
    before, after = ([_slice(site, x, dim, low, high)] if low < high else [] for low, high in ((0, start), (end, size)))
    return _concatenate(site, [*before, src, *after], dim)


@operation("select")
def _select(site: Site, x: Value, dim: int, index: int) -> Value:
    left = [each for each in x.order if each != dim % len(x.order)]
    return Value(ops.take(x.tensor, index % (x.shape[dim] or 1), x.axis(dim)), tuple(map(sorted(left).index, left)))


@operation("split_with_sizes")
def _split(site: Site, x: Value, split_sizes: list[int], dim: int) -> list[Value]:
    return [_slice(site, x, dim, *ends) for ends in itertools.pairwise(itertools.accumulate(split_sizes, initial=0))]


@operation("roll")
def _roll(site: Site, x: Value, shifts: list[int], dims: list[int]) -> Value:
    """As slices, which every runtime has."""
    for shift, dim in zip(shifts, dims, strict=True):
        if cut := -shift % (x.shape[dim] or 1):
            x = _concatenate(site, [_slice(site, x, dim, cut, None), _slice(site, x, dim, 0, cut)], dim)
    return x


@operation("flip")
def _flip(site: Site, x: Value, dims: list[int]) -> Value:
    return x.like(ops.flip(x.tensor, tuple(map(x.axis, dims))))


@operation("index", "index_select")
def _gather(site: Site, x: Operand, indices: Any = None, dim: int = 0, index: Any = None) -> Value:
    (dim, index), *others = [(dim, index)] if index else [each for each in enumerate(indices) if each[1]]
    if others or not isinstance(index, Constant):
        raise NotImplementedError("it picks along several axes, or by the pixels")
    x = site.value(x)
    places = (index.array % x.shape[dim]).astype(np.int32)
    if places.ndim == 1:
        return x.like(ops.take(x.tensor, places, x.axis(dim)))
    return Value.plain(ops.take(x.arranged(), places, dim))
