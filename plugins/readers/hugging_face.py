import re
from pathlib import Path
from typing import Any, Literal

from framework import InputError, StoredNetwork, digest, file_digest, load_stored, register
from framework.internal import cached, imagenet_names, read_json, write_keras_file

from ._checkpoints import read_checkpoint
from ._in_torch.timm_configs import reading_of_timm
from ._repositories import PROCESSORS, WEIGHTS, Repository
from ._state_dicts import by_names, check_normalisation, check_size
from ._torch_process import by_graph

# Variants such as resnetblur50 have the same arrays as these and compute something else, so the name must decide.
PLAIN_RESNETS = re.compile(r"resnet\d+|wide_resnet\d+_2")
# The arguments of timm's ResNet that show in the arrays.
HARMLESS_ARGUMENTS = {"in_chans", "num_classes", "zero_init_last"}
CONVERTER_VERSION = 2

Size = int | Literal["test", "train"]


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
    return _read(Repository(path), mean, deviation, image_size, nearest_to)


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
    return _read(Repository(path), mean, deviation, image_size, nearest_to)


def _read(
    repository: Repository,
    mean: tuple[float, ...],
    deviation: tuple[float, ...],
    image_size: Size,
    nearest_to: int,
) -> StoredNetwork:
    source, config = repository.source, read_json(config_file := repository.config_file)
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
    if is_timm or (mean and deviation and size):
        processors = [] if is_timm else list(filter(None, map(repository.find, PROCESSORS)))
    else:
        remedy = "To say what that file would, convert it with --mean, --deviation and --image_size."
        processors = [repository.one_of(PROCESSORS, remedy)]
    used = [config_file, *processors, *repository.weights()]
    if is_timm and _is_plain_resnet(config) and used[-1].name in WEIGHTS and len(set(size)) == 1:
        stored = by_names(read_checkpoint(used[-1]), source, mean or own["mean"], deviation or own["std"], size[0])
        arguments = {"in_chans": own["input_size"][0]} if own["input_size"][0] != 3 else {}
        recipe = {"library": "timm", "name": config["architecture"], "arguments": arguments}
        is_imagenet = stored.has_head and stored.model.output.shape[-1] == 1000 and "in1k" in str(own.get("tag"))
        known = tuple(imagenet_names()) if is_imagenet else ()
        stored = stored.with_changes(class_names=known, original=stored.original and {**stored.original, **recipe})
    else:
        request = {"folder": str(config_file.parent.absolute()), "mean": mean, "deviation": deviation, "size": size}
        stored = _from_the_cache(source, request, used)
    names = config.get("label_names") or own.get("label_names") or stored.class_names
    if isinstance(names, dict):
        names = [names.get(str(number), str(number)) for number in range(stored.model.output.shape[-1])]
    return StoredNetwork.from_facts(stored.model, stored.facts() | reading | {"class_names": names}, str(source))


def _reading(own: dict[str, Any], image_size: Size) -> dict[str, Any]:
    is_tested = image_size in ("test", 0) and bool(own.get("test_input_size"))
    size = own["test_input_size" if is_tested else "input_size"][1:]
    is_stated = isinstance(image_size, int) and image_size
    return reading_of_timm(own, is_tested) | {"image_size": [image_size] * 2 if is_stated else size}


def _is_plain_resnet(config: dict[str, Any]) -> bool:
    is_unchanged = (
        set(config.get("model_args") or ()) <= HARMLESS_ARGUMENTS and config.get("global_pool", "avg") == "avg"
    )
    return bool(PLAIN_RESNETS.fullmatch(str(config["architecture"])) and is_unchanged)


def _from_the_cache(source: object, request: dict[str, Any], files: list[Path]) -> StoredNetwork:
    """Raise CONVERTER_VERSION when a conversion gives another network, and have migrate.py excuse stored runs."""

    def convert(folder: Path) -> None:
        stored = by_graph(source, request)
        write_keras_file(stored.model, stored.facts(), folder / "model.keras")

    folder = cached(
        "converted", digest(CONVERTER_VERSION, request | {"folder": list(map(file_digest, files))})[:16], convert
    )
    return load_stored(folder / "model.keras")
