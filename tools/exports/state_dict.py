"""A converted network as a state dict of its original class, in PyTorch."""

from pathlib import Path
from typing import Any

import numpy as np

from framework import InputError, StoredNetwork, log
from framework.internal import atomic

from ..runtimes import in_torch, read_record, state_dict_of
from .examples import pictures
from .networks import facts_of, keras_logits


def is_our_state_dict(path: Path) -> bool:
    try:
        return bool(read_record(path))
    except Exception:  # safetensors has errors of its own.
        return False


def write_state_dict(stored: StoredNetwork, output: Path) -> None:
    """PyTorch builds the class, loads the file strictly and compares its logits, before the file takes its place."""
    stored.refuse_headless()
    if not stored.original:
        raise InputError(
            f"{stored.source} holds a {stored.model.name} that was not converted from a classifier or a backbone of "
            "timm, torchvision or transformers, so no PyTorch class would load it. Export it to ONNX."
        )
    original = {key: value for key, value in stored.original.items() if key != "places"}
    record: dict[str, Any] = facts_of(stored) | {"original": original}
    state = state_dict_of(stored.model, stored.original["places"], stored.source)
    pixels = pictures((*record["image_size"], record["channels"]), 4)
    # A network that was fine-tuned on grey images sees them in all its channels.
    given = {"pixels": np.broadcast_to(pixels, (*pixels.shape[:3], len(original["mean"])))}
    given["logits"] = keras_logits(stored.model, pixels)
    with atomic(output) as partial:
        request = {"original": original, "record": record, "output": str(partial.absolute()), "shown_as": str(output)}
        with in_torch("write", stored.source, request, state | given) as (result, _):
            log.info("In PyTorch the logits are within %.1e of Keras'. Load the file like this:", result["difference"])
    height, width = record["image_size"]
    mean, deviation = ([round(each, 6) for each in original[key]] for key in ("mean", "deviation"))
    comment = f"# images: [n, {len(mean)}, {height}, {width}], from 0 to 1 and then Normalize({mean}, {deviation})"
    log.info("\n%s\n", "\n".join([*result["lines"][:-1], comment, result["lines"][-1]]))
