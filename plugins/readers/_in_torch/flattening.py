"""An exported program as plain data: the operations on the pixels and the weights, with all else folded into arrays."""

import operator
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.fx import Node


class Flat(NamedTuple):
    # The first is the input, and the last the output. A size that grows with the batch is None.
    nodes: list[dict[str, Any]]
    arrays: dict[str, np.ndarray]
    # The program's own nodes that the output follows from, and that output for the image.
    used: set[Node]
    output: torch.Tensor


def name_of(operation: Any) -> str:
    return "getitem" if operation is operator.getitem else getattr(operation, "__name__", str(operation)).split(".")[0]


def flattened(program: Any, image: torch.Tensor, operations: Collection[str]) -> Flat:
    """A view of a stored tensor is a constant that knows its place. A computation on a weight stays in the graph.

    It is folded, and so frozen, only if it is none of the `operations` that can be converted.
    """
    signature, stored = program.graph_signature, program.state_dict | program.constants
    inputs = {spec.arg.name: stored[spec.target] if spec.target else image for spec in signature.input_specs}
    inputs = {name: each.detach().contiguous() for name, each in inputs.items()}
    interpreter = torch.fx.Interpreter(program.graph_module, garbage_collect_values=False)
    with torch.no_grad():
        interpreter.run(*inputs.values())
    values, keys = interpreter.env, signature.inputs_to_parameters | signature.inputs_to_buffers
    key_at = {inputs[name].untyped_storage().data_ptr(): name for name in keys}
    tensors = [node for node in program.graph.nodes if _shape(values[node]) is not None]

    live, trained = set[Node](), set[Node]()
    for node in tensors:
        kind, value = name_of(node.target), values[node]
        read = [] if kind.endswith("_like") else node.all_input_nodes
        views = value if isinstance(value, list | tuple) else [value]
        if node.name in signature.user_inputs or live.intersection(read):
            live.add(node)
        elif node.name in signature.inputs_to_parameters or trained.intersection(read):
            if all(_is_view(each, key_at) for each in views) and kind != "detach":
                trained.add(node)
            elif kind in operations:
                live.add(node)

    output = next(node for node in tensors if node.name == signature.user_outputs[0])
    needed, used = {output}, {output}
    for node in reversed(program.graph.nodes):
        needed |= set(node.all_input_nodes) if node in needed and node in live else set()
        used |= set(node.all_input_nodes) if node in used else set()
    nodes, arrays = list[dict[str, Any]](), {}
    for node in (node for node in tensors if node in needed):
        entry, value = {"name": node.name, "shape": _shape(node.meta["val"])}, values[node]
        if node.name in signature.user_inputs:
            nodes.insert(0, entry | {"op": "input", "arguments": {}})
        elif node in live:
            arguments = _arguments(node) | node.meta.get("given", {})
            if name_of(node.target).lstrip("_").startswith("upsample") and None not in entry["shape"]:
                entry["op"], arguments = "resample", {"self": arguments.get("input") or arguments["self"]}
                arguments |= _resampling(node, values[node.args[0]])
            modules = [path for path, _ in node.meta.get("nn_module_stack", {}).values() if path]
            nodes.append({"op": name_of(node.target), "arguments": arguments, "modules": modules} | entry)
        else:
            arrays[node.name] = (value.float() if value.is_floating_point() else value).contiguous().numpy()
            name = key_at[value.untyped_storage().data_ptr()] if _is_view(value, key_at) else None
            place = name and [keys[name], inputs[name].shape, value.storage_offset() - inputs[name].storage_offset()]
            entry |= {"op": "constant", "parameter": keys[name] if node in trained else None}
            nodes.append(entry | {"place": place and [*place, value.stride()]})
    return Flat(nodes, arrays, used, values[output])


def _is_view(value: Any, key_at: dict[int, str]) -> bool:
    """Whether its elements are distinct elements of one stored tensor."""
    if not torch.is_tensor(value) or not value.numel() or value.untyped_storage().data_ptr() not in key_at:
        return False
    return all(stride or size == 1 for size, stride in zip(value.shape, value.stride(), strict=True))


def _resampling(node: Node, table: torch.Tensor) -> dict[str, Any]:
    """The two matrices by which PyTorch resizes a table of positions, whatever its method."""
    height, width = table.shape[2:]
    rows = torch.eye(height)[None, :, :, None].expand(-1, -1, -1, width)
    columns = torch.eye(width)[None, :, None, :].expand(-1, -1, height, -1)
    rows, columns = (node.target(each, *node.args[1:], **node.kwargs)[0] for each in (rows, columns))
    return {"rows": rows[:, :, 0].tolist(), "columns": columns[:, 0].tolist()}


def _shape(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_shape(each) for each in value]
    return [size if isinstance(size, int) else None for size in value.shape] if torch.is_tensor(value) else None


def _arguments(node: Node) -> dict[str, Any]:
    """By the names of the operation's schema, with its defaults."""
    if not hasattr(node.target, "_schema"):
        return dict(zip(("self", "index"), map(_as_json, node.args), strict=False))
    schema = node.target._schema.arguments
    given = dict(zip((each.name for each in schema), node.args, strict=False)) | node.kwargs
    return {each.name: _as_json(given.get(each.name, each.default_value)) for each in schema}


def _as_json(value: Any) -> Any:
    if isinstance(value, Node):
        return None if isinstance(value.meta.get("val"), torch.SymInt) else {"node": value.name}
    if isinstance(value, list | tuple):
        return [_as_json(each) for each in value]
    return value if isinstance(value, bool | int | float | str | None) else str(value)
