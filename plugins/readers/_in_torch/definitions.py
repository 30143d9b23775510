"""A user's checkpoint, loaded into the definition that they named."""

import collections
import runpy
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from .errors import RefusalError
from .hub import is_clip_tower
from .networks import Network, refusing
from .state_dicts import State, find_state, first_keys, plain, with_plain_head
from .timm_configs import reading_of_timm

RESIZED = "has its position table resized by its library, for this image size."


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
        model, size, original = _built(architecture, len(mean), image_size)
    own_keys = {plain(key) for key in model.state_dict()}
    heads = [] if getattr(model, "num_classes", None) == 0 else _heads(model)
    body = {key for key in own_keys if not key.startswith(tuple(f"{plain(head)}." for head in heads))}
    state: State
    state, note, if_headless = find_state(checkpoint, body or own_keys, prefix)
    if original and not _fits(model, state, body):
        model, state, remark = _as_its_library_loads(model, state, original, may_resize=bool(image_size))
        note = f"{note} {remark}".strip()
    has_no_classes = not heads and getattr(model, "num_classes", None) == 0
    for head in heads:
        state, is_gone = _with_stored_head(model, head, state)
        has_no_classes |= is_gone
    if has_no_classes and if_headless:
        raise RefusalError(if_headless)
    _load(model, state, architecture)
    name = architecture.rpartition(":")[2]
    is_tower = architecture.startswith("timm:") and not has_no_classes and is_clip_tower(name, model)
    is_headless = (has_no_classes or is_tower or None) if headless is None else headless
    reading = reading_of_timm(model.pretrained_cfg) if architecture.startswith("timm:") else {}
    facts = (), is_headless, reading, original, note
    return Network(model, name.partition(".")[0], (size, size), mean, deviation, *facts)


def _fits(model: nn.Module, state: State, body: set[str]) -> bool:
    own = {plain(key): each for key, each in model.state_dict().items() if each.is_floating_point()}
    heads = tuple({key.partition(".")[0] for key in own.keys() - body})
    has_all = all(key in state and state[key].shape == own[key].shape for key in body & own.keys())
    return has_all and all(key in body or key.startswith(heads) or state[key].dtype.kind != "f" for key in state)


def _as_its_library_loads(
    model: nn.Module, state: State, original: dict[str, Any], may_resize: bool
) -> tuple[nn.Module, State, str]:
    """For a checkpoint in the form that its authors published. Returns the model, its state and what to tell."""
    if original["library"] == "torchvision":  # Its early DenseNets have dots within their layers' names.
        by_letters = {key.replace(".", ""): key for key in model.state_dict()}
        renamed = {by_letters.get(key.replace(".", ""), key): array for key, array in state.items()}
        if not (may_resize and "encoder.pos_embedding" in renamed):
            return model, renamed, ""
        from torchvision.models.vision_transformer import interpolate_embeddings

        tensors = {key: torch.from_numpy(each) for key, each in renamed.items()}
        resized = interpolate_embeddings(model.image_size, model.patch_size, tensors)
        return model, {key: each.numpy() for key, each in resized.items()}, RESIZED
    import timm.utils

    fused = timm.utils.reparameterize_model(model.eval())
    if (own := fused.state_dict().keys() - model.state_dict().keys()) and own <= state.keys():
        original["is_fused"] = True
        return fused, state, ""
    # With none of timm's keys, the network could not be told from the rest of the file: it is the largest dict.
    outer = collections.Counter(key[: key.rfind("/") + 1] for key in state).most_common(1)[0][0] if state else ""
    tensors = {key.removeprefix(outer): torch.from_numpy(each) for key, each in state.items() if key.startswith(outer)}
    convert = getattr(sys.modules[type(model).__module__], "checkpoint_filter_fn", None)
    try:
        converted = {key: each.numpy() for key, each in convert(dict(tensors), model).items()} if convert else state
    except Exception:  # It may be any other network's checkpoint, which is refused when it does not fit.
        return model, state, ""
    is_resized = any(key in tensors and converted[key].size != tensors[key].numel() for key in converted)
    if is_resized and not may_resize:
        return model, state, ""
    return model, converted, RESIZED if is_resized else ""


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


def _built(architecture: str, channels: int, size: int) -> tuple[nn.Module, int, dict[str, Any] | None]:
    """The model, the size of its images, and the recipe by which a library builds it."""
    library, _, name = architecture.rpartition(":")
    if library == "timm":
        import timm

        config = timm.models.get_pretrained_cfg(name, allow_unregistered=True)
        if config is None and not timm.is_model(name):
            raise ValueError("timm has no model of that name")
        fixed = {"img_size": size} if size and config and config.fixed_input_size else {}
        arguments = fixed | ({} if channels == 3 else {"in_chans": channels})
        model = timm.create_model(name, num_classes=1, **arguments)
        size = size or model.pretrained_cfg["input_size"][-1]
        return model, size, {"library": library, "name": name, "arguments": arguments}
    if library == "torchvision":
        import torchvision

        arguments = {"image_size": size} if size and name.startswith("vit_") else {}
        model = torchvision.models.get_model(name, **arguments)
        if hasattr(model, "transform_input"):
            raise ValueError("its weights do not show its transform_input, so give a FILE.py:FUNCTION that sets it")
        size = size or torchvision.models.get_model_weights(name).DEFAULT.transforms().crop_size[0]
        return model, size, {"library": library, "name": name, "arguments": arguments}
    sys.path.insert(0, str(Path(library).parent))
    sys.argv = [library]  # A training script may parse its flags as it is imported.
    if not isinstance(model := runpy.run_path(library)[name](), nn.Module):
        raise TypeError(f"it returns a {type(model).__name__}, and no torch.nn.Module")
    return model, size, None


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
                f"values in --mean, or give the definition as FILE.py:FUNCTION. {first_keys(state)}"
            )
        if tensor.is_floating_point() and array.dtype.kind != "f":
            raise RefusalError("holds quantised weights. Give the network in plain floats.")
        tensor.copy_(torch.from_numpy(array))
    if others := remaining.keys() - known:
        raise RefusalError(
            f"does not fit {architecture}: it also has {min(others)}. Check --architecture. If forward() does not use "
            "that array, drop its key from the checkpoint."
        )
