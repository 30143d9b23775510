"""The options that the datasets share, with their limits."""

from typing import Annotated, Literal

from framework import Incidental, Range
from framework.internal import MAX_CLASSES

ClassCount = Annotated[int, Range(at_least=1, at_most=MAX_CLASSES)]
ImageSize = Annotated[int | tuple[int, int], Range(at_least=1, at_most=4096)]
Crop = Annotated[float, Range(above=0, at_most=1)] | Literal["whole"]
CropMode = Literal["window", "torchvision", "transformers", "squash"]
Interpolation = Literal["bilinear", "bicubic"]
# The dataset's fingerprints cover these.
ClassNames = Annotated[tuple[str, ...], Incidental()]
BitDepth = Annotated[int, Range(at_least=8, at_most=16), Incidental()]
Choice = Annotated[bool, Incidental()]
