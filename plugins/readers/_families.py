"""The PyTorch networks that can be rebuilt from the keys and shapes of a state dict."""

import re
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import keras

from ..models._mobilenet_graph import mobilenet_graph
from ..models._resnet_graph import ResNetGraph
from ..models._vgg_graph import vgg_graph
from ..models._wide_resnet_graph import wide_resnet_graph
from ._in_torch.state_dicts import State


class Family(NamedTuple):
    # From the pixels, the normalised pixels and the number of classes to the network.
    build: Callable[[keras.KerasTensor, keras.KerasTensor, int], keras.Model]
    # From the name of one of our layers to that of the PyTorch module.
    module: Callable[[str], str]
    # The size of the images that such networks are usually trained on.
    image_size: int = 32
    # Its name there, if torchvision has it.
    in_torchvision: str = ""


def family_of(state: State) -> Family:
    """Raises a KeyError or a ValueError if `state` is of none, or only begins like one."""
    for key, family in TELLING_KEYS.items():
        if key in state:
            return family(state)
    raise ValueError("it is no ResNet, nor a wide ResNet, VGG or MobileNetV2 of the CIFAR benchmark")


def _count(state: State, pattern: str) -> int:
    return sum(bool(re.fullmatch(pattern, key)) for key in state)


def _resnet(state: State) -> Family:
    bottleneck, stem = "layer1.0.conv3.weight" in state, state["conv1.weight"].shape[-1]
    blocks = tuple(filter(None, (_count(state, rf"layer{stage}\.\d+\.conv1\.weight") for stage in (1, 2, 3, 4))))
    shortcut = next((name for name in ("downsample", "shortcut") if f"layer2.0.{name}.0.weight" in state), None)

    def module(layer: str) -> str:
        if not (match := re.fullmatch(r"BasicBlock(\d)\.(\d+)_(conv|bn)(\d)", layer)):
            return {"conv": "conv1", "bn": "bn1", "fc": "linear" if _count(state, r"linear\..*") else "fc"}[layer]
        stage, block, kind, number = match.groups()
        part = f"{shortcut}.{int(kind == 'bn')}" if number == "3" else f"{kind}{int(number) + bottleneck}"
        return f"layer{int(stage) + 1}.{block}.{part}"

    def filters(layer: str, _: int) -> int:
        return len(state[f"{module(layer.replace('conv3', 'conv2'))}.weight"])

    graph = ResNetGraph(
        depth=sum(blocks) * (3 if bottleneck else 2) + 2,
        large_stem=stem == 7,
        filters=filters,
        style="pytorch",
        zero_shortcuts=shortcut is None,
        layout=(blocks, bottleneck),
    )
    # Other authors put a shortcut's zeros elsewhere or pool it, and the weights do not show which.
    if shortcut is None and "linear.weight" not in state:
        raise ValueError("its shortcuts have no weights, and it is not one of akamaster's, whose shortcuts are known")
    if stem != 7 and len(blocks) == 4 and shortcut == "downsample":
        raise ValueError("it is torchvision's ResNet with a small stem, which may or may not keep the max pool")
    if stem != 7:
        return Family(graph.build, module)
    is_wide = bottleneck and len(state["layer1.0.conv1.weight"]) == 128
    return Family(graph.build, module, 224, f"wide_resnet{graph.depth}_2" if is_wide else f"resnet{graph.depth}")


def _wide_resnet(state: State) -> Family:
    depth = 6 * _count(state, r"block1\.layer\.\d+\.conv1\.weight") + 4
    width = max(len(state["block1.layer.0.conv1.weight"]) // 16, 1)

    def module(layer: str) -> str:
        if not (match := re.fullmatch(r"block(\d)\.(\d+)_(.*)", layer)):
            return {"stem": "conv1", "last_bn": "bn1", "fc": "fc"}[layer]
        stage, block, part = match.groups()
        renamed = {"1_bn": "bn1", "2_bn": "bn2", "projection": "convShortcut"}
        return f"block{int(stage) + 1}.layer.{block}.{renamed.get(part, part)}"

    return Family(partial(wide_resnet_graph, depth=depth, width=width, dropout=0.0, style="pytorch"), module)


def _vgg(state: State) -> Family:
    norms = "block0.1.running_mean" in state
    depth = _count(state, r"block\d\.\d+\.weight") // (2 if norms else 1) + 3

    def module(layer: str) -> str:
        if not (match := re.fullmatch(r"(block\d)\.(\d)_(conv|bn)", layer)):
            return "classifier"
        return f"{match[1]}.{int(match[2]) * (3 if norms else 2) + (match[3] == 'bn')}"

    return Family(partial(vgg_graph, depth=depth, norms=norms), module)


def _mobilenet(state: State) -> Family:
    width = len(state["blocks.6.0.conv.6.weight"]) / 320

    def module(layer: str) -> str:
        if layer == "fc":
            return "classifier.0"
        unit, is_norm = layer.rpartition("_")[0], layer.endswith("_bn")
        if match := re.fullmatch(r"block(\d\.\d)_(.*)", unit):
            return f"blocks.{match[1]}.conv.{3 * ['expand', 'depthwise', 'project'].index(match[2]) + is_norm}"
        return f"{'conv1' if unit == 'first' else 'conv2'}.{int(is_norm)}"

    return Family(partial(mobilenet_graph, width=width), module)


TELLING_KEYS = {
    "layer1.0.conv1.weight": _resnet,
    "block1.layer.0.conv1.weight": _wide_resnet,
    "block0.0.weight": _vgg,
    "blocks.0.0.conv.3.weight": _mobilenet,
}
