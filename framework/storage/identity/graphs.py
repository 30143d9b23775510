"""The `Code` of a traced graph: each operation's type, attributes and inputs, and none of their names."""

import collections
import hashlib
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from ...base.private_apis import called_graphs
from ...base.scopes import MACHINE_DEPENDENT, PART
from .code import Code

# A longer constant is a table, and a shorter one is a factor, a shape or a list of axes.
MAX_SMALL_CONSTANT = 8
_NAMING_ATTRIBUTES = ("config_proto", "container", "message", "metadata", "shared_name", "token")
_WITHOUT_EFFECT = ("Assert", "PrintV2", "ReadVariableOp", "ResourceGather", "NoOp")
_OPAQUE = ("EagerPyFunc", "PyFunc", "LookupTable")
_SEEDS = ("seed", "seed2")


class GraphCode:
    """An operation belongs to the innermost `part` in whose scope it was made. The whole graph is the part ""."""

    def __init__(self, graph: tf.Graph) -> None:
        self._operations: dict[str, list[str]] = collections.defaultdict(list)
        self._arrays: dict[str, list[np.ndarray]] = collections.defaultdict(list)
        # The parts that call Python or use a lookup table, whose contents the graph does not show.
        self.opaque_parts: set[str] = set()
        # By part, a random operation that has state, which no checkpoint holds.
        self.stateful_draws: dict[str, str] = {}
        self._operations[""] = [self._digest(graph, "")]

    def by_part(self) -> dict[str, Code]:
        return {part: Code.of(sorted(own), self._arrays[part]) for part, own in self._operations.items()}

    def _digest(self, graph: Any, outer_part: str) -> str:
        inputs = {each.op: f"input {place} {each.dtype.name} {each.shape}" for place, each in enumerate(graph.inputs)}
        captured = {inner.op: value for value, inner in graph.captures if not tf.is_symbolic_tensor(value)}
        effects = [each for each in graph.get_operations() if _has_effect(each)]
        # Each operation's digest with all that it follows from, and with only what follows within its own part.
        whole: dict[tf.Operation, str] = {}
        within: dict[tf.Operation, tuple[str, str]] = {}
        for operation in _needed_for([*(each.op for each in graph.outputs), *effects]):
            part = [outer_part, *re.findall(rf"{PART}([a-z]+)", operation.name)][-1]
            if drawn := _stateful_draw(operation, captured.get(operation), graph):
                self.stateful_draws[part] = drawn
            if operation in captured:
                own = self._constant(_captured_value(captured[operation], graph), part)
            else:
                own = inputs.get(operation) or self._description(operation, part)
            sources = [(each.op, each.value_index) for each in operation.inputs]
            whole[operation] = _hash(own, [(whole[source], place) for source, place in sources])
            inner = [(within[source][1], place) if within[source][0] == part else None for source, place in sources]
            within[operation] = part, _hash(own, inner)
            if part and operation not in inputs:
                self._operations[part].append(within[operation][1])
        return _hash([(whole[each.op], each.value_index) for each in graph.outputs], sorted(map(whole.get, effects)))  # type: ignore[type-var]

    def _description(self, operation: tf.Operation, part: str) -> str:
        attributes = operation.node_def.attr
        if operation.type == "Const":
            is_message = operation.outputs[0].dtype == tf.string and "assert" in operation.name.lower()
            is_ignored = is_message or MACHINE_DEPENDENT in operation.name
            return "" if is_ignored else self._constant(tf.make_ndarray(attributes["value"].tensor), part)
        if operation.type.startswith(_OPAQUE):
            self.opaque_parts.add(part)
        if seeds := [attributes[name].i for name in _SEEDS if name in attributes]:
            self._arrays[part].append(np.array(seeds))
        plain = {
            name: value.SerializeToString(deterministic=True)
            for name, value in attributes.items()
            if not (name.startswith("_") or name in _NAMING_ATTRIBUTES + _SEEDS or value.func.name or value.list.func)
        }
        called = [self._digest(each, part) for each in called_graphs(operation)]
        return _hash(operation.type, sorted(plain.items()), called)

    def _constant(self, value: np.ndarray, part: str) -> str:
        value = np.asarray(value)
        is_random_key = value.dtype in (np.int64, np.uint64) and bool(np.any(value >= 2**32))
        if value.size <= MAX_SMALL_CONSTANT and not is_random_key:
            return f"{value.dtype} {value.tolist()}"
        self._arrays[part].append(value)
        return f"table {len(self._arrays[part])} {value.dtype} {value.shape}"


def graph_digest(graph: tf.Graph) -> str:
    """For a cache's key or a fingerprint, where arrays of floats count to four digits."""
    parts = GraphCode(graph).by_part().values()
    return _hash([(*code[:2], [f"{number:.4g}" for pair in code.floats for number in pair]) for code in parts])


def _stateful_draw(operation: tf.Operation, captured: tf.Tensor | None, graph: Any) -> str:
    if captured is not None:
        is_seed = any(each.handle is captured and "seed_generator" in each.name for each in graph.variables)
        return "keras.random or a random layer" if is_seed else ""
    has_seed = "seed2" in operation.node_def.attr or re.match("Rng|Stateful(?!PartitionedCall)", operation.type)
    return operation.type if has_seed and operation.op_def.is_stateful else ""


def _has_effect(operation: tf.Operation) -> bool:
    return operation.op_def.is_stateful and operation.type not in _WITHOUT_EFFECT


def _needed_for(ends: list[tf.Operation]) -> Iterator[tf.Operation]:
    """Each after its inputs. The graph's own order has not always that, since a gradient adds inputs to a loop."""
    seen, pending = set(), [(each, False) for each in reversed(ends)]
    while pending:
        operation, has_inputs_done = pending.pop()
        if has_inputs_done:
            yield operation
        elif operation not in seen:
            seen.add(operation)
            pending += [(operation, True), *((each.op, False) for each in operation.inputs)]


def _captured_value(tensor: tf.Tensor, graph: Any) -> np.ndarray:
    """A resource that is no variable, such as a lookup table, shows nothing."""
    if tensor.dtype not in (tf.resource, tf.variant):
        return tensor.numpy()
    return next((each.numpy() for each in graph.variables if each.handle is tensor), np.zeros(0))


def _hash(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()
