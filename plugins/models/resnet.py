from typing import Annotated, Literal

import keras

from framework import Count, Dataset, InputError, Positive, Range, register

from ._layers import MAX_DEPTH, normalised_input, style_of
from ._resnet_graph import IMAGENET_BLOCKS, ResNetGraph


@register("model")
def resnet(
    dataset: Dataset,
    initial: keras.Model | None,
    *,
    depth: Annotated[Count, Range(at_most=MAX_DEPTH)] = 20,
    width: Positive = 1.0,
    stem_width: Annotated[int, Range(at_least=0)] = 0,
    stem: Literal["auto", "3x3", "7x7"] = "auto",
    style: Literal["auto", "ekg", "pytorch"] = "auto",
) -> keras.Model:
    """A ResNet of depth 6n+2 in three stages, or of depth 18, 34 or 50 in four.

    He et al., arXiv:1512.03385. `width` multiplies all channels, and `stem_width` sets the first layer's apart:
    ResNet8x4 is depth 8, width 4, stem_width 32. `auto` gives depths 18, 34 and 50 the strided 7x7 stem on images
    of 64 pixels or more. The features are stem, stage1, stage2, ... and pool.

    `style` is the padding and the initialisation. `ekg` has TensorFlow's SAME padding and starts each block's last
    gamma at zero. `pytorch` pads all sides alike and starts as torchvision's and mdistiller's do. `auto` pads as
    `init_from` does, and without one is `ekg`. An `init_from` also settles an `auto` stem, and the kind of shortcut.
    """
    if depth not in IMAGENET_BLOCKS and (depth < 8 or depth % 6 != 2):
        raise InputError(f"model.depth is {depth}, but a resnet's must be 6n+2 (8, 14, 20, ...), 18, 34 or 50.")
    is_alike = initial and initial.name == f"resnet{depth}"
    stored = {layer.name for layer in initial.layers} if initial and is_alike else set()
    suits_large = "stem_pool" in stored if stored else depth in IMAGENET_BLOCKS and min(dataset.image_shape[:2]) >= 64
    graph = ResNetGraph(
        depth,
        large_stem=suits_large if stem == "auto" else stem == "7x7",
        width=width,
        stem_width=stem_width,
        style=style_of(initial) if style == "auto" else style,
        zero_shortcuts=bool(stored) and "BasicBlock1.0_bn3" not in stored,
    )
    return graph.build(*normalised_input(dataset), dataset.classes)
