"""One pass over several micro-batches, as `vmap` makes it in PyTorch and JAX.

The function is traced for one micro-batch, and each operation of that graph is then given a leading axis. So whatever
looks across examples, such as batch norm or a loss on pairs, still sees one micro-batch.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple
from unittest import mock

import tensorflow as tf

from ..base.private_apis import Rule, called_graphs, copy_of, inlined_convolutions, stacking_converter

_READS = ("ReadVariableOp", "ResourceGather")
# Their results share the memory of their inputs.
_VIEWS = ("Identity", "Reshape", "Squeeze", "ExpandDims", "StopGradient", "EnsureShape")
_CONVOLUTIONS = ("Conv2D", "Conv3D", "DepthwiseConv2dNative")
# TensorFlow's rules for these are used. Some of its others mix the micro-batches, as that of `tf.roll` does for a
# negative axis, so any operation that is not listed is repeated for each micro-batch.
_TRUSTED = {
    *_VIEWS,
    *_READS,
    *("Shape", "Size", "Rank", "ZerosLike", "OnesLike", "Cast", "OneHot", "SelectV2", "AddN", "Equal", "NotEqual"),
    *("StridedSlice", "Slice", "ConcatV2", "Pack", "Unpack", "Split", "SplitV", "Pad", "PadV2", "Tile", "Transpose"),
    *("MatMul", "BatchMatMulV2", "Einsum", "BiasAdd", "AvgPool", "MaxPool", "FusedBatchNormV3", "LeakyRelu"),
    *("Sum", "Mean", "Max", "Min", "All", "Any", "ArgMax", "Softmax", "LogSoftmax", "SoftmaxCrossEntropyWithLogits"),
}


class Survey(NamedTuple):
    """What the graph of a function shows."""

    # Of all that it computes from its argument, as if nothing were fused or freed.
    size_in_bytes: float
    # Why it cannot be vectorised, or "".
    obstacle: str


def survey(function: Callable[[Any], Any], argument: Any) -> Survey:
    """Traces `function` for XLA. `argument` is a nest of `tf.TensorSpec`."""
    with _without_wrappers():
        graph = tf.function(function, jit_compile=True, autograph=False).get_concrete_function(argument).graph
    inputs = [each.op for each in graph.inputs[: len(tf.nest.flatten(argument))]]
    dependent = _dependent_on(inputs, graph.get_operations())
    obstacles = (_obstacle(each, each in dependent) for each in graph.get_operations())
    return Survey(sum(map(_size_in_bytes, dependent)), next(filter(None, obstacles), ""))


def vectorised(function: Callable[[Any], Any], stacked: Any, stacks_all: bool = False) -> Any:
    """`function` of each entry along the first axis of a nest of tensors. Its `survey` must have found no obstacle.

    The results are stacked too, but those that do not depend on the argument only under `stacks_all`.
    """
    index = tf.compat.v1.placeholder_with_default(0, [])
    start = len(index.graph.get_operations())
    with _without_wrappers():
        results = function(tf.nest.map_structure(lambda each: tf.gather(each, index), stacked))
    results = tf.nest.map_structure(tf.convert_to_tensor, results)
    operations = index.graph.get_operations()[start:]
    dependent = _dependent_on([index.op], operations)
    rules = {each: rule for each in operations if (rule := _rule_for(each, dependent))}
    convert = stacking_converter(
        index, tf.nest.flatten(stacked)[0].shape[0], [index.op, *operations], rules, _is_trusted
    )
    return tf.nest.map_structure(lambda each: convert(each) if stacks_all or each.op in dependent else each, results)


def _dependent_on(sources: Iterable[tf.Operation], operations: Sequence[tf.Operation]) -> set[tf.Operation]:
    """A graph lists an operation after its inputs."""
    found = set(sources)
    for operation in operations:
        if any(each.op in found for each in operation.inputs):
            found.add(operation)
    return found


def _obstacle(operation: tf.Operation, is_dependent: bool) -> str:
    if operation.op_def.is_stateful and operation.type not in _READS:
        return f"the operation {operation.name} has state"
    if not is_dependent:
        return ""
    if called_graphs(operation):
        return f"the operation {operation.name} is a branch, a loop or a tf.function"
    if "_gradient_op_type" in operation.node_def.attr:
        return f"the operation {operation.name} has a custom gradient"
    if operation.outputs and not operation.outputs[0].shape.is_fully_defined():
        return f"the operation {operation.name} has no fixed shape"
    return ""


def _size_in_bytes(operation: tf.Operation) -> float:
    if operation.type in _VIEWS or not operation.outputs:
        return 0
    if not operation.outputs[0].shape.is_fully_defined():
        return float("inf")
    inner = (each for graph in called_graphs(operation) for each in graph.get_operations())
    own = sum((each.shape.num_elements() or 0) * each.dtype.size for each in operation.outputs)
    return own + sum(map(_size_in_bytes, inner))


@contextlib.contextmanager
def _without_wrappers() -> Iterator[None]:
    """Within XLA, neither SiLU's custom gradient nor the function round a grouped convolution does anything."""

    def silu(features: tf.Tensor, beta: float = 1.0) -> tf.Tensor:
        return features * tf.sigmoid(beta * features)

    with mock.patch.object(tf.nn, "silu", silu), inlined_convolutions():
        yield


def _is_trusted(operation: tf.Operation) -> bool:
    return operation.type in _TRUSTED or (operation.type == "GatherV2" and not operation.get_attr("batch_dims"))


def _rule_for(operation: tf.Operation, dependent: set[tf.Operation]) -> Rule | None:
    """TensorFlow's own would transpose the activations for a batch norm, and repeat a depthwise convolution."""
    if any(each.op in dependent for each in operation.inputs[1:]):
        return None
    if operation.type in _CONVOLUTIONS:
        return _on_all_examples
    if operation.type == "FusedBatchNormV3":
        attributes = [operation.get_attr(name) for name in ("is_training", "data_format", "exponential_avg_factor")]
        return _batch_norm_of_each if attributes == [True, b"NHWC", 1.0] else None
    return None


def _on_all_examples(operation: tf.Operation, stacked: tf.Tensor) -> list[tf.Tensor]:
    (outputs,) = copy_of(operation, [tf.reshape(stacked, [-1, *stacked.shape[2:]]), *operation.inputs[1:]])
    return [tf.reshape(outputs, [stacked.shape[0], *operation.outputs[0].shape])]


def _batch_norm_of_each(operation: tf.Operation, stacked: tf.Tensor) -> list[tf.Tensor]:
    """The fused op's outputs, whose variance is unbiased and whose statistics have no gradient."""
    values, (gamma, beta) = tf.cast(stacked, tf.float32), operation.inputs[1:3]
    mean, squares = (tf.reduce_mean(each, [1, 2, 3], keepdims=True) for each in (values, values * values))
    variance = tf.maximum(squares - mean * mean, 0)
    outputs = (values - mean) * (tf.math.rsqrt(variance + operation.get_attr("epsilon")) * gamma) + beta
    count = stacked.shape[1:4].num_elements()
    statistics = mean, variance * (count / max(count - 1, 1))
    mean, variance = (tf.stop_gradient(tf.squeeze(each, [1, 2, 3])) for each in statistics)
    # The last three are kept for the fused op's own gradient, which nothing takes.
    return [tf.cast(outputs, stacked.dtype), mean, variance, mean, mean, mean]
