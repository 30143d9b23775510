"""Which nodes of a graph get the names that feature losses use."""

import collections
import itertools
import math
import re
from collections.abc import Iterator
from typing import Any

Node = dict[str, Any]
USUAL_NAMES = re.compile(r"stem|stage\d+|pool")
KERNELS = ("linear", "convolution", "matmul", "mm", "addmm")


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
    live, names = _of_the_pixels(nodes), collections.defaultdict[str, list[str]](list)
    with_weights = [place for place, node in enumerate(live) if node["name"] in weighted]
    maps = [place for place in _trunk(live) if _is_a_map(live[place]) and place >= min(with_weights, default=0)]
    blocks = {path: places for path, places in _modules(live, weighted).items() if places[-1] in maps}
    for path, places in blocks.items():
        names[live[places[-1]]["name"]] += [] if USUAL_NAMES.fullmatch(path) else [path]
    # A plain chain of layers, such as a VGG, has no blocks.
    ends = sorted({places[-1] for places in blocks.values()}) or maps
    start = min((places[0] for places in blocks.values()), default=0)
    stem = max((place for place in maps if place < start), default=min(ends, default=0))
    # A block's first convolution may be a block too, and is then the last thing of the earlier size.
    whole = {places[-1] for places in blocks.values() if sum(live[each]["op"] in KERNELS for each in places) > 1}
    sizes = itertools.groupby((end for end in ends if end > stem), lambda end: _positions(live[end]["shape"]))
    groups = [list(group) for _, group in sizes]
    stages = [max(whole.intersection(group) or group) for group in groups]
    if len(groups) == 1:
        stages = [groups[0][math.ceil(len(groups[0]) * third / 3) - 1] for third in (1, 2, 3)]
    for number, place in enumerate([stem, *stages] if ends else ()):
        names[live[place]["name"]].append(f"stage{number}" if number else "stem")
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


def _modules(live: list[Node], weighted: set[str]) -> dict[str, list[int]]:
    """The places in each numbered module that holds layers with weights."""
    members = collections.defaultdict(list)
    for place, node in enumerate(live):
        for path in node["modules"][: -1 if node["name"] in weighted else None]:
            members[path].append(place)
    numbered = {path: places for path, places in members.items() if path[-1].isdigit()}
    return {path: places for path, places in numbered.items() if any(live[each]["name"] in weighted for each in places)}


def _trunk(live: list[Node]) -> list[int]:
    """The places that nothing reaches past."""
    last_read = {name: place for place, node in enumerate(live) for name in inputs_of(node["arguments"])}
    reach = itertools.accumulate((last_read.get(node["name"], 0) for node in live), max, initial=0)
    return [place for place, furthest in zip(range(len(live)), reach, strict=False) if furthest <= place]


def _is_a_map(node: Node) -> bool:
    shape = node["shape"]
    return len(shape) > 2 and shape[0] is None and None not in shape[1:] and _positions(shape) > 1


def _positions(shape: list[Any]) -> int:
    return math.prod(shape[2:] if is_channels_first(shape) else shape[1:-1])
