"""A user's checkpoint, loaded into the definition that they named."""

import runpy
import sys
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import nn

from .errors import RefusalError
from .state_dicts import State, find_state, first_keys, plain, with_plain_head
from .tracing import Network, refusing


def from_checkpoint(
    checkpoint: State,
    architecture: str,
    prefix: str | None,
    mean: Sequence[float],
    deviation: Sequence[float],
    image_size: int,
) -> Network:
    with refusing(f"cannot be loaded, since {architecture} cannot be built"):
        model, size = _built(architecture, len(mean), image_size)
    heads = _heads(model)
    body = {plain(key) for key in model.state_dict() if not key.startswith(tuple(f"{head}." for head in heads))}
    state, note = find_state(checkpoint, body or set(map(plain, model.state_dict())), prefix)
    is_headless = False
    for head in heads:
        state = with_plain_head(state, plain(head))
        if f"{plain(head)}.weight" not in state:
            model.set_submodule(head, nn.Identity())
            is_headless = True
            continue
        layer = model.get_submodule(head)
        layer.weight = nn.Parameter(torch.empty(len(state[f"{plain(head)}.weight"]), *layer.weight.shape[1:]))
        layer.bias = nn.Parameter(torch.empty(len(layer.weight))) if f"{plain(head)}.bias" in state else None
    _load(model, state, architecture)
    name = architecture.rpartition(":")[2].partition(".")[0]
    return Network(model, name, (size, size), mean, deviation, is_headless=is_headless or None, note=note)


def _built(architecture: str, channels: int, size: int) -> tuple[nn.Module, int]:
    library, _, name = architecture.rpartition(":")
    if library == "timm":
        import timm

        if (config := timm.models.get_pretrained_cfg(name, allow_unregistered=True)) is None and not timm.is_model(
            name
        ):
            raise ValueError("timm has no model of that name")
        fixed = {"img_size": size} if size and config and config.fixed_input_size else {}
        model = timm.create_model(name, num_classes=1, in_chans=channels, **fixed)
        return model, size or model.pretrained_cfg["input_size"][-1]
    if library == "torchvision":
        import torchvision

        model = torchvision.models.get_model(name, **({"image_size": size} if size and name.startswith("vit_") else {}))
        if hasattr(model, "transform_input"):
            raise ValueError("its weights do not show its transform_input, so give a FILE.py:FUNCTION that sets it")
        return model, size or 224
    sys.path.insert(0, str(Path(library).parent))
    if not isinstance(model := runpy.run_path(library)[name](), nn.Module):
        raise TypeError(f"it returns a {type(model).__name__}, and no torch.nn.Module")
    return model, size


def _heads(model: nn.Module) -> list[str]:
    """The layers that give the logits. Of a model that does not say, the last with weights, if it is linear."""
    named = getattr(model, "pretrained_cfg", {}).get("classifier") or ()
    weighted = {name: layer for name, layer in model.named_modules() if name and list(layer.parameters(recurse=False))}
    names = [name for name in ([named] if isinstance(named, str) else named) if name in weighted] or list(weighted)[-1:]
    return [name for name in names if isinstance(weighted[name], nn.Linear | nn.Conv2d)]


def _load(model: nn.Module, state: State, architecture: str) -> None:
    """Every array must find its place: one that is left over stands for a computation that we would leave out."""
    own, remaining = model.state_dict(), dict(state)
    known = set(map(plain, dict(model.named_buffers())))  # Some are saved by one version and not by the next.
    for key, tensor in own.items():
        if (array := remaining.pop(plain(key), None)) is None and not tensor.is_floating_point():
            continue
        if array is None or array.shape != tuple(tensor.shape):
            found = "is missing" if array is None else f"has the shape {array.shape}, not {tuple(tensor.shape)}"
            raise RefusalError(
                f"does not fit {architecture}: {key} {found}. Check --architecture, --image_size and the number of "
                f"values in --mean. {first_keys(state)}"
            )
        if tensor.is_floating_point() and array.dtype.kind != "f":
            raise RefusalError("holds quantised weights. Give the network in plain floats.")
        tensor.copy_(torch.from_numpy(array))
    for key in remaining.keys() - known:
        raise RefusalError(f"does not fit {architecture}: it also has {key}. Check --architecture.")
