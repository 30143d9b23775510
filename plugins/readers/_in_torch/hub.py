"""A model in the files of timm or transformers. Only those libraries' own code is run."""

import inspect
import json
import re
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from .errors import RefusalError
from .tracing import Network, refusing


def from_folder(folder: str, mean: list[float], deviation: list[float], size: list[int]) -> Network:
    """What is given overrules what the files say."""
    config = json.loads(Path(folder, "config.json").read_text(encoding="utf-8-sig"))
    if torch.__version__ < "2.6":
        raise RefusalError(f"is not read with PyTorch {torch.__version__}, where a pickle can run code. Install 2.6.")
    with refusing("cannot be loaded"):
        network = _of_timm(folder, config, size) if "architecture" in config else _of_transformers(folder, size)
    return network._replace(mean=mean or network.mean, deviation=deviation or network.deviation)


def _of_timm(folder: str, config: dict[str, Any], size: list[int]) -> Network:
    import timm

    own = config.get("pretrained_cfg", config)
    is_resized = own.get("fixed_input_size") and size != own["input_size"][1:]
    model = timm.create_model(f"local-dir:{folder}", pretrained=True, **({"img_size": size} if is_resized else {}))
    names = _imagenet_names() if model.num_classes == 1000 and "in1k" in str(own.get("tag")) else []
    mean, deviation = (np.resize(own[key], own["input_size"][0]).tolist() for key in ("mean", "std"))
    return Network(model, config["architecture"], tuple(size), mean, deviation, names, not model.num_classes)


def _of_transformers(folder: str, size: list[int]) -> Network:
    import transformers

    local: dict[str, Any] = {"trust_remote_code": False, "local_files_only": True}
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
        folder, output_loading_info=True, attn_implementation="eager", dtype=torch.float32, **local
    )
    untrained = sorted(key for key in report["missing_keys"] if not key.endswith("num_batches_tracked"))
    if lacking := [key for key in untrained if has_head or not key.startswith("pooler.")]:
        raise RefusalError(f"has no weights for {lacking[0]}, which would be random. Give a whole model.")
    processor = transformers.AutoImageProcessor.from_pretrained(folder, **local)
    own_size, crop, mean, deviation, order = _measured(processor)
    wrapped = _OneOutput(model, has_head, bool(untrained), order, is_resized=bool(size) and tuple(size) != own_size)
    names = [model.config.id2label[number] for number in range(model.config.num_labels)] if has_head else []
    if len(names) == 1000:  # With WordNet's ids, they also match ImageNet's folders.
        known = _imagenet_names()
        is_imagenet = np.mean([a.split(",")[0] in b for a, b in zip(names, known, strict=True)]) > 0.98
        names = known if is_imagenet else names
    names = [] if names[:1] == ["LABEL_0"] else names
    return Network(wrapped, stated["model_type"], tuple(size) or own_size, mean, deviation, names, not has_head, crop)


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
        if getattr(outputs, "pooler_output", None) is not None and not self._skips_pooler:
            return outputs.pooler_output.flatten(1)
        last = outputs.last_hidden_state
        if last.ndim == 4:
            return last.mean((2, 3))
        return last[:, 0] if self._has_class_token else last.mean(1)


def _measured(processor: Any) -> tuple[tuple[int, int], float | str, list[float], list[float], list[int]]:
    """Its size, crop, mean, deviation and order of channels. Each family has other options, so it is shown images."""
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
    crop = "whole" if min(shares) > 0.99 else min(shares[0], 1.0)
    return (
        ramps.shape[1:],
        crop,
        (-black[places] / gain).round(6).tolist(),
        (1 / gain).round(6).tolist(),
        order.tolist(),
    )


def _imagenet_names() -> list[str]:
    from timm.data import ImageNetInfo

    info = ImageNetInfo()
    return [f"{each} {info.label_name_to_description(each).split(',')[0]}" for each in info.label_names()]
