"""A user's checkpoint, loaded into the definition that they named."""

import runpy
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np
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
    headless: bool | None,
) -> Network:
    with refusing(f"cannot be loaded, since {architecture} cannot be built"):
        model, size = _built(architecture, len(mean), image_size)
    has_no_classes = getattr(model, "num_classes", None) == 0
    heads = [] if has_no_classes else _heads(model)
    body = {plain(key) for key in model.state_dict() if not key.startswith(tuple(f"{head}." for head in heads))}
    state, note, if_headless = find_state(checkpoint, body or set(map(plain, model.state_dict())), prefix)
    for head in heads:
        state, is_gone = _with_stored_head(model, head, state)
        has_no_classes |= is_gone
    if has_no_classes and if_headless:
        raise RefusalError(if_headless)
    _load(model, state, architecture)
    name = architecture.rpartition(":")[2].partition(".")[0]
    is_headless = (has_no_classes or None) if headless is None else headless
    return Network(model, name, (size, size), mean, deviation, is_headless=is_headless, note=note)


def _with_stored_head(model: nn.Module, head: str, state: State) -> tuple[dict[str, np.ndarray], bool]:
    """Changes the head as the checkpoint's author did. Returns the state to load, and whether the head is gone."""
    layer, (parent, _, place) = model.get_submodule(head), head.rpartition(".")
    shapes = {plain(f"{head}.{key}"): tuple(each.shape) for key, each in layer.state_dict().items()}
    if all(key in state and state[key].shape == shape for key, shape in shapes.items()):
        return dict(state), False
    # torchvision's `classifier` is a Sequential, which users replace as a whole.
    if parent and place.isdigit() and f"{plain(head)}.weight" not in state and isinstance(layer, nn.Linear):
        siblings = {plain(key) for key in model.state_dict() if key.startswith(f"{parent}.")} - shapes.keys()
        head = head if siblings and siblings <= state.keys() else parent
    state = with_plain_head(state, plain(head))
    if (weight := state.get(f"{plain(head)}.weight")) is None:
        model.set_submodule(head, nn.Identity())
        return state, True
    layer.weight = nn.Parameter(torch.empty(weight.shape))
    layer.bias = nn.Parameter(torch.empty(len(weight))) if f"{plain(head)}.bias" in state else None
    model.set_submodule(head, layer)
    return state, False


def _built(architecture: str, channels: int, size: int) -> tuple[nn.Module, int]:
    library, _, name = architecture.rpartition(":")
    if library == "timm":
        import timm

        config = timm.models.get_pretrained_cfg(name, allow_unregistered=True)
        if config is None and not timm.is_model(name):
            raise ValueError("timm has no model of that name")
        fixed = {"img_size": size} if size and config and config.fixed_input_size else {}
        model = timm.create_model(name, num_classes=1, in_chans=channels, **fixed)
        return model, size or model.pretrained_cfg["input_size"][-1]
    if library == "torchvision":
        import torchvision

        model = torchvision.models.get_model(name, **({"image_size": size} if size and name.startswith("vit_") else {}))
        if hasattr(model, "transform_input"):
            raise ValueError("its weights do not show its transform_input, so give a FILE.py:FUNCTION that sets it")
        return model, size or torchvision.models.get_model_weights(name).DEFAULT.transforms().crop_size[0]
    sys.path.insert(0, str(Path(library).parent))
    sys.argv = [library]  # A training script may parse its flags as it is imported.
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
