"""Finding dropout and stochastic depth in a graph that was traced in training mode."""

import math
from typing import Any

import torch
from torch.fx import Graph, Node

from .flattening import name_of

_COPIES = ("clone", "alias", "_to_copy", "copy")


def without_noise(graph: Graph) -> None:
    """Turns each random mask into a dropout that is off, whose `meta` has its rate and the axes that share a draw."""
    for node in list(graph.nodes):
        kind = name_of(node.target)
        if kind in ("dropout", "feature_dropout"):
            source, rate, is_on = node.args
            rank = node.meta["val"].ndim
            _as_dropout(node, source, rate if is_on else 0.0, list(range(2, rank)) if kind != "dropout" else [])
        elif kind == "getitem" and node.args[1] == 0 and name_of(node.args[0].target) == "native_dropout":
            source, rate, is_on = node.args[0].args
            _as_dropout(node, source, rate if is_on else 0.0, [])
        elif kind == "scaled_dot_product_attention" and len(node.args) > 4:
            node.meta["given"] = {"dropout_p": node.args[4]}
            node.update_arg(4, 0.0)
        elif kind == "mul" and all(isinstance(each, Node) for each in node.args):
            _if_masking(node, *node.args) or _if_masking(node, *node.args[::-1])


def is_random(node: Node) -> bool:
    is_off = name_of(node.target) in ("dropout", "scaled_dot_product_attention")
    return not is_off and torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def _if_masking(node: Node, values: Any, mask: Any) -> bool:
    """Either factor may be the one that is divided by the share that is kept."""
    mask, divisor = _undivided(mask)
    if not (kept := _share_kept(mask)):
        return False
    if divisor == 1:
        values, divisor = _undivided(values)
    shape, rank = mask.meta["val"].shape, node.meta["val"].ndim
    if not math.isclose(divisor, kept, rel_tol=1e-6) or len(shape) != rank:
        return False
    _as_dropout(
        node, values, 1 - kept, [axis for axis, size in enumerate(shape) if isinstance(size, int) and size == 1]
    )
    return True


def _as_dropout(node: Node, source: Any, rate: Any, shared_axes: list[int]) -> None:
    node.target, node.args, node.kwargs = torch.ops.aten.dropout.default, (source, rate, False), {}
    node.meta["given"] = {"shared_axes": shared_axes}


def _uncopied(node: Any) -> Any:
    while name_of(node.target) in _COPIES:
        node = node.args[1 if name_of(node.target) == "copy" else 0]
    return node


def _undivided(node: Any) -> tuple[Any, float]:
    inner = _uncopied(node)
    if name_of(inner.target) == "div" and isinstance(inner.args[1], float):
        return inner.args[0], inner.args[1]
    return node, 1.0


def _share_kept(mask: Any) -> float | None:
    """Of a mask that is bernoulli(p), or floor(p + rand())."""
    mask = _uncopied(mask)
    if name_of(mask.target) == "bernoulli" and len(mask.args) == 2 and isinstance(mask.args[1], float):
        return mask.args[1]
    total = _uncopied(mask.args[0]) if name_of(mask.target) == "floor" else mask
    if total is not mask and name_of(total.target) == "add" and isinstance(total.args[1], float):
        return total.args[1] if name_of(_uncopied(total.args[0]).target) == "rand" else None
    return None
