"""Building a network as its own library does, from a recipe of plain data, and writing its state dict.

A recipe has the `library`, the `name`, and the `arguments`. The lines that users are given are the ones that are run.
"""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from .errors import RefusalError
from .networks import Logits, Network, refusing

# Of the largest logit.
TOLERANCE = 1e-3
# How transformers' models without a head give the vector that stands for an image.
VECTORS = {
    "pooler": "pooler_output.flatten(1)",
    "token": "last_hidden_state[:, 0]",
    "mean": "last_hidden_state.mean(1)",
    "map": "last_hidden_state.mean((2, 3))",
}
# Arguments that are of the old head, or that would make a library read files or fetch code.
NOT_OF_THE_ARCHITECTURE = re.compile(
    r"_.*|num_classes|id2label|label2id|pretrained.*|checkpoint_path|cache_dir|auto_map|.*_implementation|backbone.*"
)


def write_state_dict(
    given: Mapping[str, np.ndarray],
    original: dict[str, Any],
    record: dict[str, Any],
    output: str,
    shown_as: str,
) -> dict[str, Any]:
    """`given` has the weights by their keys, those of the new head under `head/`, and `pixels` with their `logits`."""
    import safetensors.torch

    weights = {key: torch.from_numpy(each) for key, each in given.items() if key not in ("pixels", "logits")}
    classes = given["logits"].shape[1]
    width = weights["head/weight"].shape[1] if "head/weight" in weights else 0
    metadata = {"format": "pt", "stillhouse": json.dumps(record), "config": json.dumps(_arguments(original))}
    with refusing(f"cannot be built by {original['library']}"):
        model = _run(_building(original, classes, width, repr(metadata["config"])))["model"]
        state = {key: each.detach().clone().contiguous() for key, each in model.state_dict().items()}
    unfilled = [key for key, _ in model.named_parameters() if key not in weights]
    for key, weight in weights.items():
        if key.startswith("head/"):
            places = (each for each in reversed(unfilled) if each.endswith(f".{key.partition('/')[2]}"))
            key = next((each for each in places if state[each].squeeze().shape == weight.squeeze().shape), key)
        if key not in state or state[key].numel() != weight.numel():
            raise RefusalError(
                f"does not fit {original['library']}'s {original['name']}, which has no place for {key}."
            )
        state[key] = weight.reshape(state[key].shape)
    Path(output).write_bytes(safetensors.torch.save(state, metadata))

    network = Network(model, "", (), original["mean"], original["deviation"])
    with refusing("does not load in PyTorch"), torch.no_grad():
        names = _run(_loading(original, classes, width, output))
        found = eval(_logits(original), names | {"images": network.normalised(given["pixels"])}).numpy()
    difference, largest = np.abs(found - given["logits"]).max(), np.abs(given["logits"]).max()
    if not difference <= TOLERANCE * min(largest, 1) + 1e-4 * largest:
        raise RefusalError(
            f"gives other logits in PyTorch than in Keras, by {difference:.2g} where the largest is {largest:.2g}, so "
            "the export is refused. Export it to ONNX."
        )
    lines = [*_loading(original, classes, width, shown_as), f"logits = {_logits(original)}"]
    return {"lines": lines, "difference": float(difference)}


def from_export(
    state: Mapping[str, np.ndarray], original: dict[str, Any], size: Sequence[int], classes: int
) -> Network:
    """The network in a file that `write_state_dict` wrote."""
    width = state["classifier.weight"].shape[1] if original.get("vector") else 0
    with refusing(f"cannot be built by {original['library']}"):
        names = _run(_building(original, classes, width, repr(json.dumps(_arguments(original)))))
        names["model"].load_state_dict({key: torch.from_numpy(each) for key, each in state.items()})

    class Exported(Logits):
        def forward(self, images: torch.Tensor) -> torch.Tensor:
            return eval(_logits(original), {"model": self.wrapped, "images": images})

    normalisation = original["mean"], original["deviation"]
    return Network(
        Exported(names["model"], None), original["name"], tuple(size), *normalisation, (), False, {}, original
    )


def _building(original: Mapping[str, Any], classes: int, width: int, config: str) -> list[str]:
    """A recipe comes from a file, so only its values go into the lines, and only as literals."""
    library, name = original["library"], str(original["name"])
    if not re.fullmatch(r"[\w.-]+", name):
        raise ValueError(f"{name!r} is no name of a model")
    if library == "transformers":
        is_headless = bool(original.get("vector"))
        return [
            "import json, safetensors.torch, torch, transformers",
            f"config = transformers.AutoConfig.for_model(**json.loads({config}))",
            f"config.num_labels = {int(classes)}",
            f"model = transformers.AutoModel{'' if is_headless else 'ForImageClassification'}.from_config(config)",
            *([f"model.classifier = torch.nn.Linear({int(width)}, {int(classes)})"] if is_headless else []),
        ]
    own = _arguments(original)
    arguments = "".join(f", {key}={value!r}" for key, value in own.items() if key.isidentifier())
    module, create = {
        "timm": ("timm", "timm.create_model"),
        "torchvision": ("torchvision", "torchvision.models.get_model"),
    }[library]
    if library == "torchvision" and own.keys() - {"image_size"}:
        raise ValueError(f"it has the arguments {sorted(own)}")
    return [
        f"import safetensors.torch, {module}{', timm.utils' if original.get('is_fused') else ''}",
        f"model = {create}({name!r}, num_classes={int(classes)}{arguments})",
        *(["model = timm.utils.reparameterize_model(model.eval())"] if original.get("is_fused") else []),
    ]


def _arguments(original: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in original["arguments"].items() if not NOT_OF_THE_ARCHITECTURE.fullmatch(key)}


def _loading(original: Mapping[str, Any], classes: int, width: int, file: str) -> list[str]:
    config = f"safetensors.safe_open({file!r}, 'pt').metadata()['config']"
    loading = [f"model.load_state_dict(safetensors.torch.load_file({file!r}))", "model.eval()"]
    return [*_building(original, classes, width, config), *loading]


def _logits(original: Mapping[str, Any]) -> str:
    if original["library"] != "transformers":
        return "model(images)"
    outputs = f"model(images{', interpolate_pos_encoding=True' if original.get('is_resized') else ''})"
    return (
        f"model.classifier({outputs}.{VECTORS[original['vector']]})" if original.get("vector") else f"{outputs}.logits"
    )


def _run(lines: Sequence[str]) -> dict[str, Any]:
    names: dict[str, nn.Module] = {}
    exec("\n".join(lines), names)
    return names
