"""The wiring of a ResNet, shared by the model plugin and the readers. Layers have EKG's names."""

from collections.abc import Callable
from dataclasses import dataclass

import keras
import numpy as np

from ._layers import Style, batch_norm, convolve, head, padded

IMAGENET_BLOCKS = {18: (2, 2, 2, 2), 34: (3, 4, 6, 3), 50: (3, 4, 6, 3)}


@dataclass(frozen=True)
class ResNetGraph:
    depth: int
    large_stem: bool
    # From a convolution's name and its usual number of filters to the number that it gets.
    filters: Callable[[str, int], int] = lambda _, usual: usual
    width: float = 1.0
    stem_width: int = 0
    style: Style = "ekg"
    # Option A of the paper: a shortcut that changes the shape adds channels of zeros, and has no trained weights.
    zero_shortcuts: bool = False
    # The blocks of each stage and whether they are bottlenecks, where the depth does not tell.
    layout: tuple[tuple[int, ...], bool] | None = None

    @property
    def base(self) -> int:
        """The usual channels of the first stage."""
        return max(round((64 if self.depth in IMAGENET_BLOCKS else 16) * self.width), 1)

    def build(self, pixels: keras.KerasTensor, normalised: keras.KerasTensor, classes: int) -> keras.Model:
        usual = IMAGENET_BLOCKS.get(self.depth) or ((self.depth - 2) // 6,) * 3, self.depth == 50
        blocks, bottleneck = layout = self.layout or usual
        channels = self.filters("conv", self.stem_width or self.base) if self.layout else self.stem_width or self.base
        x = keras.layers.ReLU(name="stem")(self._unit(normalised, "", "", channels, *self._stem_size_and_stride))
        if self.large_stem:
            # After a ReLU, padding with zeros gives the same maxima as padding with minus infinity.
            x, padding = padded(x, 3, 2, "stem_pool", self.style)
            x = keras.layers.MaxPooling2D(3, 2, padding, name="stem_pool")(x)
        for stage, count in enumerate(blocks):
            inner = self.base * 2**stage
            outer = inner * (4 if bottleneck else 1)
            if self.layout:
                outer = self.filters(f"BasicBlock{stage}.0_conv2", outer)
            for block in range(count):
                name, stride = f"BasicBlock{stage}.{block}_", 2 if stage and not block else 1
                shortcut = self._shortcut(x, name, outer, stride) if stride > 1 or channels != outer else x
                residual = self._residual(x, name, inner, outer, stride, bottleneck)
                x = keras.layers.Add(name=f"{name}add")([residual, shortcut])
                x = keras.layers.ReLU(name=f"stage{stage + 1}" if block == count - 1 else f"{name}out")(x)
                channels = outer
        logits = head(x, classes, "uniform", "uniform") if self.style == "pytorch" else head(x, classes)
        return keras.Model(pixels, logits, name=f"resnet{self.depth}" + ("" if layout == usual else "_variant"))

    @property
    def _stem_size_and_stride(self) -> tuple[int, int]:
        return (7, 2) if self.large_stem else (3, 1)

    def _shortcut(self, x: keras.KerasTensor, name: str, outer: int, stride: int) -> keras.KerasTensor:
        if not self.zero_shortcuts:
            return self._unit(x, name, "3", outer, 1, stride)
        # A frozen convolution that copies each channel to the middle ones: a stock layer, which a pruner can cut.
        inputs, outputs = x.shape[-1], self.filters(f"{name}conv3", outer)
        copy = keras.layers.Conv2D(outputs, 1, stride, use_bias=False, trainable=False, name=f"{name}conv3")
        shortcut = copy(x)
        copy.kernel.assign(np.eye(inputs, outputs, (outputs - inputs) // 2)[None, None])
        return shortcut

    def _residual(
        self, x: keras.KerasTensor, name: str, inner: int, outer: int, stride: int, bottleneck: bool
    ) -> keras.KerasTensor:
        if bottleneck:
            x = keras.layers.ReLU(name=f"{name}relu0")(self._unit(x, name, "0", inner, 1, 1))
        x = keras.layers.ReLU(name=f"{name}relu1")(self._unit(x, name, "1", inner, 3, stride))
        # With this gamma at zero, a block starts as the identity.
        return self._unit(x, name, "2", outer, 1 if bottleneck else 3, 1, "zeros" if self.style == "ekg" else "ones")

    def _unit(
        self, x: keras.KerasTensor, block: str, number: str, filters: int, size: int, stride: int, gamma: str = "ones"
    ) -> keras.KerasTensor:
        name = f"{block}conv{number}"
        x = convolve(x, self.filters(name, filters), size, stride, name, self.style)
        return batch_norm(f"{block}bn{number}", gamma)(x)
