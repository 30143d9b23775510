"""A model in the files of timm or transformers. Only those libraries' own code is run."""

import inspect
import json
import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from .errors import RefusalError
from .networks import Network, refusing
from .originals import NOT_OF_THE_ARCHITECTURE, VECTORS

LOCAL: dict[str, Any] = {"trust_remote_code": False, "local_files_only": True}


def from_folder(folder: str, mean: list[float], deviation: list[float], size: list[int]) -> Network:
    """What is given overrules what the files say."""
    config = json.loads(Path(folder, "config.json").read_text(encoding="utf-8-sig"))
    with refusing("cannot be loaded"):
        network = _of_timm(folder, config, size) if "architecture" in config else _of_transformers(folder, size)
    return network._replace(mean=mean or network.mean, deviation=deviation or network.deviation)


def is_clip_tower(name: str, model: nn.Module) -> bool:
    """timm keeps the projection of an image tower as its head. A model that was fine-tuned has other outputs."""
    import timm

    published = timm.models.get_pretrained_cfg(name, allow_unregistered=True)
    count = published.num_classes if published else None
    is_projection = "clip" in name and count and not timm.data.infer_imagenet_subset({"num_classes": count})
    return bool(is_projection) and getattr(model.get_classifier(), "weight", torch.empty(0)).shape[0] == count


def _of_timm(folder: str, config: dict[str, Any], size: list[int]) -> Network:
    import timm

    _refuse_unsafe_pickles()
    own, name = config.get("pretrained_cfg", config), config["architecture"]
    resizing = {"img_size": size} if own.get("fixed_input_size") and size != own["input_size"][1:] else {}
    model = timm.create_model(f"local-dir:{folder}", pretrained=True, **resizing)
    tagged = f"{name}.{own['tag']}" if own.get("tag") and timm.is_model(f"{name}.{own['tag']}") else name
    subset = timm.data.infer_imagenet_subset(model) if re.search(r"in\d+k", str(own.get("tag"))) else None
    is_headless = not model.num_classes or (not config.get("label_names") and is_clip_tower(tagged, model))
    mean, deviation = (np.resize(own[key], own["input_size"][0]).tolist() for key in ("mean", "std"))
    arguments = (config.get("model_args") or {}) | resizing | ({} if len(mean) == 3 else {"in_chans": len(mean)})
    original = {"library": "timm", "name": tagged, "arguments": arguments}
    names = _imagenet_names(subset) if subset else []
    return Network(model, name, tuple(size), mean, deviation, names, is_headless, original=original)


def load_transformers(folder: str) -> tuple[Any, bool, bool]:
    """The model, whether it has a head, and whether its pooler is untrained."""
    import transformers

    _refuse_unsafe_pickles()
    stated = json.loads(Path(folder, "config.json").read_text(encoding="utf-8-sig"))
    kind = next(iter(stated.get("architectures") or ()), "")
    if stated.get("model_type") not in transformers.CONFIG_MAPPING or (kind and not hasattr(transformers, kind)):
        raise RefusalError(
            f"is a {kind or stated.get('model_type')}, which transformers {transformers.__version__} does not know, "
            "and code from a repository is never run. Upgrade transformers, or give its weights with --architecture."
        )
    has_head = "ForImageClassification" in kind
    loader = getattr(transformers, kind) if has_head else transformers.AutoModel
    # A config may name attention kernels on the Hub, which would be code.
    model, report = loader.from_pretrained(
        folder, output_loading_info=True, attn_implementation="eager", dtype=torch.float32, **LOCAL
    )
    untrained = sorted(key for key in report["missing_keys"] if not key.endswith("num_batches_tracked"))
    if lacking := [key for key in untrained if has_head or not key.startswith("pooler.")]:
        raise RefusalError(f"has no weights for {lacking[0]}, which would be random. Give a whole model.")
    return model, has_head, bool(untrained)


def _of_transformers(folder: str, size: list[int]) -> Network:
    import transformers

    model, has_head, skips_pooler = load_transformers(folder)
    if any(Path(folder).glob("*processor_config.json")):
        seen = _measured(transformers.AutoImageProcessor.from_pretrained(folder, **LOCAL))
    else:  # Its size and its normalisation are given.
        side = getattr(getattr(model.config, "vision_config", model.config), "image_size", size)
        seen = Processing(tuple(np.resize(side, 2).tolist()), {}, [], [], [0, 1, 2])
    wrapped = _OneOutput(model, has_head, skips_pooler, seen.order, is_resized=bool(size) and tuple(size) != seen.size)
    names = [model.config.id2label[number] for number in range(model.config.num_labels)] if has_head else []
    if len(names) == 1000:  # With WordNet's ids, they also match ImageNet's folders.
        known = _imagenet_names("imagenet-1k")
        is_imagenet = np.mean([a.split(",")[0] in b for a, b in zip(names, known, strict=True)]) > 0.98
        names = known if is_imagenet else names
    names, size = [] if names[:1] == ["LABEL_0"] else names, size or list(seen.size)
    facts = names, not has_head, seen.reading, wrapped.original(size)
    return Network(wrapped, model.config.model_type, tuple(size), seen.mean, seen.deviation, *facts)


def _refuse_unsafe_pickles() -> None:
    if torch.__version__ < "2.6":
        raise RefusalError(f"is not read with PyTorch {torch.__version__}, where a pickle can run code. Install 2.6.")


class _OneOutput(nn.Module):
    """The logits of one of transformers' models, or without a head the vector that stands for the whole image."""

    def __init__(self, model: Any, has_head: bool, skips_pooler: bool, order: list[int], is_resized: bool) -> None:
        super().__init__()
        self.wrapped, self._has_head, self._skips_pooler, self._order = model, has_head, skips_pooler, order
        self._has_class_token = any(re.search("(cls|class)_(token|embed)", name) for name in model.state_dict())
        # Of a model of images and texts, the tower for images.
        self._method = "get_image_features" if hasattr(model, "get_image_features") else "forward"
        can_resize = "interpolate_pos_encoding" in inspect.signature(getattr(model, self._method)).parameters
        self._options = {"interpolate_pos_encoding": True} if can_resize and is_resized else {}

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        images = images if self._order == sorted(self._order) else images[:, self._order]
        outputs = getattr(self.wrapped, self._method)(pixel_values=images, **self._options)
        if self._has_head or torch.is_tensor(outputs):
            return getattr(outputs, "logits", outputs)
        return eval(f"outputs.{VECTORS[self._vector_in(outputs)]}", {"outputs": outputs})

    def _vector_in(self, outputs: Any) -> str:
        if getattr(outputs, "pooler_output", None) is not None and not self._skips_pooler:
            return "pooler"
        return "map" if outputs.last_hidden_state.ndim == 4 else "token" if self._has_class_token else "mean"

    def original(self, size: list[int]) -> dict[str, Any] | None:
        """The recipe that builds it again. A tower for images is only a part of its model, and has none."""
        if self._method != "forward" or self._order != sorted(self._order):
            return None
        config = json.loads(self.wrapped.config.to_json_string(use_diff=False))
        arguments = {key: value for key, value in config.items() if not NOT_OF_THE_ARCHITECTURE.fullmatch(key)}
        recipe = {"library": "transformers", "name": config["model_type"], "arguments": arguments}
        if not self._has_head:
            with torch.no_grad():
                outputs = self.wrapped(pixel_values=torch.zeros(1, 3, *size), **self._options)
            recipe["vector"] = self._vector_in(outputs)
        return recipe | {"is_resized": bool(self._options)}


class Processing(NamedTuple):
    size: tuple[int, ...]
    reading: dict[str, Any]
    mean: list[float]
    deviation: list[float]
    # Of the channels.
    order: list[int]


def _measured(processor: Any) -> Processing:
    """Each family of processors has other options, so it is shown images."""
    from PIL import Image

    height, width = 960, 1280

    def processed(pixels: Any) -> np.ndarray:
        image = Image.fromarray(np.broadcast_to(pixels, (height, width, 3)).astype(np.uint8))
        return processor(image, return_tensors="pt")["pixel_values"][0].double().numpy()

    black, *colours = (processed(255 * each).mean((1, 2)) for each in np.eye(4)[:, 1:])
    gains = np.array(colours) - black
    order, places = np.abs(gains).argmax(0), np.abs(gains).argmax(1)
    gain = gains[np.arange(3), places]
    rows, columns = np.meshgrid(np.arange(height) / height, np.arange(width) / width, indexing="ij")
    ramps = (processed(np.round(255 * np.stack([rows, columns, 0 * rows], -1))) - black[:, None, None])[places]
    lines = ramps[0].mean(1) / gain[0], ramps[1].mean(0) / gain[1]
    shares = [round(np.polyfit(np.arange(len(line)) / len(line), line, 1)[0], 3) for line in lines]
    mean, deviation = (-black[places] / gain).round(6).tolist(), (1 / gain).round(6).tolist()
    reading = _crop_of(processor, ramps.shape[1], shares)
    reading["interpolation"] = "bicubic" if getattr(processor, "resample", None) in (3, "bicubic") else "bilinear"
    return Processing(ramps.shape[1:], reading, mean, deviation, order.tolist())


def _crop_of(processor: Any, height: int, shares: list[float]) -> dict[str, Any]:
    """`shares` are of the height and the width that it shows. The exact size before the crop is among its options."""
    if min(shares) > 0.99:
        return {"crop": "whole"}
    sides = [side for side in dict(processor.size).values() if side]
    factors = (1, 1 / (getattr(processor, "crop_pct", None) or 1), 256 / 224)
    resized = min(
        (int(side * each) for side in sides for each in factors), key=lambda side: abs(height / side - shares[0])
    )
    crop = height / resized if abs(height / resized - shares[0]) < 0.01 else shares[0]
    return {"crop": min(crop, 1.0), "crop_mode": "squash" if abs(shares[0] - shares[1]) < 0.02 else "transformers"}


def _imagenet_names(subset: str) -> list[str]:
    from timm.data import ImageNetInfo

    info = ImageNetInfo(subset)
    return [f"{each} {info.label_name_to_description(each).split(',')[0]}" for each in info.label_names()]
