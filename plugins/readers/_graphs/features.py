"""Which nodes of a graph get the names that feature losses use."""

import collections
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

Node = dict[str, Any]
STAGES_OF_ONE_SIZE = 3


def inputs_of(value: Any) -> Iterator[str]:
    if isinstance(value, dict) and "node" in value:
        yield value["node"]
    elif isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from inputs_of(each)


def feature_names(nodes: list[Node], weighted: set[str]) -> dict[str, list[str]]:
    """By node: the path of each block that ends there, and `stem`, `stage1` and so on.

    A block is a numbered module, made of others, whose output is all that the rest of the network reads. A stage ends
    with the last block of each size, and if all have one size, after each third of them.
    """
    live = _of_the_pixels(nodes)
    trunk, members = _trunk(live), collections.defaultdict(list)
    for place, node in enumerate(live):
        for module in node.get("modules", ())[: -1 if node["name"] in weighted else None]:
            members[module].append(place)
    blocks = {
        module: places[-1]
        for module, places in members.items()
        if module[-1].isdigit() and places[-1] in trunk and _is_a_map(live[places[-1]])
        if any(live[place]["name"] in weighted for place in places)
    }
    names = collections.defaultdict(list)
    for module, place in blocks.items():
        names[live[place]["name"]].append(module)
    ends = sorted(set(blocks.values()))
    stages = [list(group)[-1] for _, group in itertools.groupby(ends, lambda place: _positions(live[place]["shape"]))]
    if len(stages) == 1:
        stages = [ends[-(-stage * len(ends) // STAGES_OF_ONE_SIZE) - 1] for stage in range(1, STAGES_OF_ONE_SIZE + 1)]
    for number, place in enumerate(stages, 1):
        names[live[place]["name"]].append(f"stage{number}")
    if blocks:
        first = min(members[module][0] for module in blocks)
        names[live[max(place for place in trunk if place < first)]["name"]].append("stem")
    return names


def is_channels_first(shape: list[int | None]) -> bool:
    """Swin and its like keep their maps channels-last in PyTorch too."""
    return len(shape) == 4 and (shape[1] != shape[2] or shape[2] == shape[3])


def _of_the_pixels(nodes: list[Node]) -> list[Node]:
    reached = {nodes[0]["name"]: nodes[0]}
    for node in nodes:
        if reached.keys() & set(inputs_of(node.get("arguments"))):
            reached[node["name"]] = node
    return list(reached.values())


def _trunk(live: list[Node]) -> set[int]:
    """The places that nothing reaches past."""
    last_read = {name: place for place, node in enumerate(live) for name in inputs_of(node["arguments"])}
    reach = itertools.accumulate((last_read.get(node["name"], 0) for node in live), max, initial=0)
    return {place for place, furthest in zip(range(len(live)), reach, strict=False) if furthest <= place}


def _is_a_map(node: Node) -> bool:
    return len(node["shape"]) > 2 and node["shape"][0] is None and _positions(node["shape"]) > 1


def _positions(shape: list[Any]) -> int:
    return int(np.prod(shape[2:] if is_channels_first(shape) else shape[1:-1]))
