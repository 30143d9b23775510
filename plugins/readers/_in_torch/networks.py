"""A PyTorch module that is to be converted, with what is known about it."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from .errors import RefusalError


class Network(NamedTuple):
    # It takes normalised images [n, channels, height, width].
    module: nn.Module
    name: str
    size: tuple[int, ...]
    mean: Sequence[float]
    deviation: Sequence[float]
    class_names: Sequence[str] = ()
    # None leaves it to the graph.
    is_headless: bool | None = None
    # How its library brings an image to that size, as fields of Stillhouse's `Reading`.
    reading: Mapping[str, Any] = {}
    # How its library builds it, if one does: see originals.py.
    original: Mapping[str, Any] | None = None
    note: str = ""

    def normalised(self, pixels: np.ndarray) -> torch.Tensor:
        return torch.tensor((pixels / 255 - self.mean) / self.deviation).float().permute(0, 3, 1, 2).contiguous()


@contextlib.contextmanager
def refusing(what: str) -> Iterator[None]:
    try:
        yield
    except RefusalError:
        raise
    except Exception as error:  # Any model's code may object, in its own way.
        if isinstance(error, ImportError) and error.name in ("timm", "torchvision", "transformers"):
            raise
        cause = " ".join(str(error).strip().partition("\n")[0].split())[:400].rstrip(".")
        raise RefusalError(f"{what} ({type(error).__name__}: {cause}).") from None


class Logits(nn.Module):
    """Of a model that returns a tuple or a dict, the output with this key. In training it may return more."""

    def __init__(self, model: nn.Module, key: int | str | None) -> None:
        super().__init__()
        self.wrapped, self._key = model, key

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        outputs = self.wrapped(images)
        return outputs if torch.is_tensor(outputs) else outputs[0 if self._key is None else self._key]


def with_one_output(network: Network, images: torch.Tensor) -> Network:
    """The output is the one called `logits`, or else the first that is no probability and fits the last layer."""
    with refusing(f"cannot take images of shape {tuple(images.shape[1:])}"), torch.no_grad():
        outputs = network.module.float().eval()(images)
    is_several = isinstance(outputs, Mapping | list | tuple)
    items = (
        (outputs.items() if isinstance(outputs, Mapping) else enumerate(outputs)) if is_several else [(None, outputs)]
    )
    vectors = {key: each for key, each in items if torch.is_tensor(each) and each.ndim == 2}
    if not vectors:
        found = f"a tensor of shape {tuple(outputs.shape)}" if torch.is_tensor(outputs) else type(outputs).__name__
        raise RefusalError(
            f"gives {found}, where one vector an image is needed. Give an --architecture whose forward() is that of a "
            "subclass, and returns the logits."
        )
    widths = [each.out_features for each in network.module.modules() if isinstance(each, nn.Linear)][-1:]

    def doubts(key: Any) -> tuple[bool, ...]:
        are_probabilities = bool(vectors[key].min() >= 0 and torch.allclose(vectors[key].sum(1), torch.ones(1)))
        return key != "logits", vectors[key].shape[1] not in widths, are_probabilities

    key = min(vectors, key=doubts)
    note = f"returns several outputs, of which [{key!r}] is taken. " if is_several else ""
    is_wrapped = hasattr(network.module, "wrapped") and not is_several
    return network._replace(
        module=network.module if is_wrapped else Logits(network.module, key), note=note + network.note
    )
