import re
from pathlib import Path

from framework import InputError, StoredNetwork, register

from ._checkpoints import read_checkpoint, read_record
from ._state_dicts import by_names, check_preprocessing
from ._torch_process import by_graph


@register("reader", "pt")
@register("reader", "pth")
@register("reader", "th")
@register("reader", "tar")
@register("reader", "ckpt")
@register("reader", "bin")
@register("reader", "pyth")
@register("reader", "t7")
@register("reader", "safetensors")
def pytorch_file(
    path: Path,
    *,
    mean: tuple[float, ...] = (),
    deviation: tuple[float, ...] = (),
    image_size: int = 0,
    architecture: str = "",
    prefix: str | None = None,
    headless: bool | None = None,
) -> StoredNetwork:
    """A PyTorch checkpoint, with the normalisation that it needs.

    `architecture` is timm:NAME, torchvision:NAME or FILE.py:FUNCTION. Without it, the weights' names must be those of
    a known family. `prefix` picks one of several networks in the file. `headless` says whether the architecture
    gives features and no logits, where its graph misleads. A file of tools.export needs none of these.
    """
    if architecture and not re.fullmatch(r"(timm|torchvision):[\w.-]+|.+\.py:\w+", architecture):
        raise InputError(f"the architecture '{architecture}' must be timm:NAME, torchvision:NAME or FILE.py:FUNCTION.")
    checkpoint = read_checkpoint(path)
    if (record := read_record(path)) and not (architecture or mean or deviation or image_size or prefix or headless):
        request = {"original": record["original"], "size": record["image_size"], "classes": record["outputs"]}
        stored = by_graph(path, request, checkpoint)
        return StoredNetwork.from_facts(stored.model, record | {"original": stored.original}, path)
    if headless is not None and not architecture:
        raise InputError("headless describes an architecture, and none is given. Leave it out.")
    if not architecture:
        return by_names(checkpoint, path, mean, deviation, image_size, prefix)
    check_preprocessing(path, mean, deviation, image_size)
    if ".py:" in architecture and not image_size:
        raise InputError(f"{architecture} does not say what size of image it takes. Give --image_size.")
    request = {"architecture": architecture, "prefix": prefix, "mean": mean, "deviation": deviation}
    return by_graph(path, request | {"image_size": image_size, "headless": headless}, checkpoint)
