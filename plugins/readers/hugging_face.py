import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

from framework import (
    InputError,
    StoredNetwork,
    cached,
    digest,
    file_digest,
    is_dry_run,
    load_stored,
    read_json,
    register,
    write_keras_file,
)

from ._checkpoints import read_checkpoint
from ._extras import optional
from ._state_dicts import by_names, check_normalisation, check_size
from ._torch_process import by_graph

# Variants such as resnetblur50 have the same arrays as these and compute something else, so the name must decide.
PLAIN_RESNETS = re.compile(r"resnet\d+|wide_resnet\d+_2")
# The arguments of timm's ResNet that either show in the arrays or act only in training.
HARMLESS_ARGUMENTS = {"in_chans", "num_classes", "drop_rate", "drop_path_rate", "drop_block_rate", "zero_init_last"}
# A repository has one of each. No other file is fetched.
WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin")
PROCESSORS = ("preprocessor_config.json", "processor_config.json")

Size = int | Literal["test", "train"]
# From a file's name to its path, or None if the model has no such file.
Files = Callable[[str], Path | None]


@register("reader", "hf://")
def hugging_face(
    path: str,
    *,
    mean: tuple[float, ...] = (),
    deviation: tuple[float, ...] = (),
    image_size: Size = "test",
    nearest_to: int = 0,
) -> StoredNetwork:
    """An image model of timm or transformers on the Hugging Face Hub, as hf://OWNER/NAME or hf://OWNER/NAME@REVISION.

    `image_size` is a side in pixels, or the size at which the model was tested or trained. Where those two differ,
    `nearest_to` picks the side between them that is nearest to its own.
    """
    if not re.fullmatch(r"hf://[\w.-]+/[\w.-]+(@.+)?", path):
        raise InputError(f"{path} is no name of a model. Write it like hf://timm/resnet18.a1_in1k.")
    return _read(path, lambda file: _download(path, file), mean, deviation, image_size, nearest_to)


@register("reader", "json")
def pretrained_folder(
    path: Path,
    *,
    mean: tuple[float, ...] = (),
    deviation: tuple[float, ...] = (),
    image_size: Size = "test",
    nearest_to: int = 0,
) -> StoredNetwork:
    """The config.json of such a model in a folder, as save_pretrained writes it."""

    def beside(name: str) -> Path | None:
        return path.with_name(name) if path.with_name(name).is_file() else None

    if path.name != "config.json":
        raise InputError(f"{path} is not the config.json of a model of timm or transformers. Give that file.")
    return _read(path, beside, mean, deviation, image_size, nearest_to)


def _read(
    source: object,
    files: Files,
    mean: tuple[float, ...],
    deviation: tuple[float, ...],
    image_size: Size,
    nearest_to: int,
) -> StoredNetwork:
    config = read_json(config_file := _one_of(["config.json"], files, source))
    own = config.get("pretrained_cfg", config) if isinstance(config, dict) else {}
    is_timm = {"mean", "std", "input_size"} <= own.keys() and "architecture" in config
    if not is_timm and "model_type" not in own:
        raise InputError(f"{source} was saved by neither timm nor transformers. Give its weights with --architecture.")
    if nearest_to and is_timm and own.get("test_input_size"):
        image_size = sorted([own["input_size"][-1], nearest_to, own["test_input_size"][-1]])[1]
    reading = _reading(own, image_size) if is_timm else {}
    size = reading.get("image_size", [image_size] * 2 if isinstance(image_size, int) and image_size else [])
    check_normalisation(source, mean, deviation)
    check_size(source, max(size, default=0))
    used = [config_file, *([] if is_timm else [_one_of(PROCESSORS, files, source)]), _one_of(WEIGHTS, files, source)]
    if used[-1].suffix == ".json":
        used += [_one_of([name], files, source) for name in sorted(set(read_json(used[-1])["weight_map"].values()))]
    if is_timm and _is_plain_resnet(config) and used[-1].name in WEIGHTS and len(set(size)) == 1:
        stored = by_names(read_checkpoint(used[-1]), source, mean or own["mean"], deviation or own["std"], size[0])
    else:
        request = {"folder": str(config_file.parent.absolute()), "mean": mean, "deviation": deviation, "size": size}
        stored = _from_the_cache(source, request, used)
    names = config.get("label_names") or own.get("label_names") or stored.class_names
    if isinstance(names, dict):
        names = [names.get(str(number), str(number)) for number in range(stored.model.output.shape[-1])]
    return StoredNetwork.from_facts(stored.model, stored.facts() | reading | {"class_names": names}, str(source))


def _reading(own: dict[str, Any], image_size: Size) -> dict[str, Any]:
    """As timm's own validation reads images."""
    is_tested = image_size in ("test", 0) and own.get("test_input_size")
    crop = min((is_tested and own.get("test_crop_pct")) or own.get("crop_pct") or 0.875, 1.0)
    size = own["test_input_size" if is_tested else "input_size"][1:]
    return {
        "image_size": [image_size] * 2 if isinstance(image_size, int) and image_size else size,
        "crop": "whole" if own.get("crop_mode") == "squash" else crop,
    }


def _is_plain_resnet(config: dict[str, Any]) -> bool:
    is_unchanged = (
        set(config.get("model_args") or ()) <= HARMLESS_ARGUMENTS and config.get("global_pool", "avg") == "avg"
    )
    return bool(PLAIN_RESNETS.fullmatch(str(config["architecture"])) and is_unchanged)


def _from_the_cache(source: object, request: dict[str, Any], files: list[Path]) -> StoredNetwork:
    """Our own code is no part of the key, so that a run which has begun keeps its very network after an upgrade."""

    def convert(folder: Path) -> None:
        stored = by_graph(source, request)
        write_keras_file(stored.model, stored.facts(), folder / "model.keras")

    folder = cached("converted", digest(request | {"folder": list(map(file_digest, files))})[:16], convert)
    return load_stored(folder / "model.keras")


def _one_of(names: Any, files: Files, source: object) -> Path:
    if found := next(filter(None, map(files, names)), None):
        return found
    if is_dry_run() and str(source).startswith("hf://"):
        raise InputError(
            f"{source} has not been downloaded, and a check downloads nothing. First run: python -m tools.convert "
            f"{source} --output=model.keras"
        )
    raise InputError(f"{source} has no {' or '.join(names)}. Check the name, and that it is a model of images.")


def _download(path: str, file: str) -> Path | None:
    hub, errors = (optional(name, "hub", path) for name in ("huggingface_hub", "huggingface_hub.errors"))
    repository, _, revision = path.removeprefix("hf://").partition("@")
    try:
        return Path(hub.hf_hub_download(repository, file, revision=revision or None, local_files_only=is_dry_run()))
    except Exception as error:  # The library passes on the errors of its HTTP client.
        if is_dry_run() or isinstance(error, errors.RemoteEntryNotFoundError):
            return None
        if hub.try_to_load_from_cache(repository, file, revision=revision or None):  # It is known to be absent.
            return None
        cause = " ".join(str(error).split())[:300]
        raise InputError(
            f"cannot get {file} of {path} ({cause}). Check the name. A private model needs HF_TOKEN, and a machine "
            "without a network needs the output of python -m tools.convert from one that has it."
        ) from None
