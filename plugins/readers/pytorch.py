import subprocess
import tempfile
from pathlib import Path

import keras
import numpy as np

from framework import InputError, register, torch_python

from . import _in_torch
from ._extras import optional
from ._state_dicts import network_from

MAX_BYTES = 2 << 30
SETUP = "Run `make setup-torch` in Stillhouse's folder, or set STILLHOUSE_TORCH_PYTHON to a Python that has PyTorch."


@register("reader", "pt")
@register("reader", "pth")
@register("reader", "th")
@register("reader", "safetensors")
def pytorch_file(
    path: Path, *, mean: tuple[float, ...] = (), deviation: tuple[float, ...] = (), image_size: int = 0
) -> keras.Model:
    """The state dict of a PyTorch ResNet, wide ResNet, VGG or MobileNetV2, with the normalisation that it needs."""
    return network_from(read_state(path), path, mean, deviation, image_size)


def read_state(path: Path) -> dict[str, np.ndarray]:
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is above the limit of 2 GiB for PyTorch's weights. Check the path.")
    return _read_safetensors(path) if path.suffix.lower() == ".safetensors" else _read_pickle(path)


def _read_safetensors(path: Path) -> dict[str, np.ndarray]:
    safetensors = optional("safetensors", "hub", path)
    try:
        with safetensors.safe_open(path, "numpy") as file:
            return {key: file.get_tensor(key) for key in file.offset_keys()}
    except (safetensors.SafetensorError, OSError, TypeError, AttributeError) as error:
        raise InputError(f"{path} is truncated or cannot be read ({error}). Give a whole file of floats.") from None


def _read_pickle(path: Path) -> dict[str, np.ndarray]:
    with tempfile.TemporaryDirectory() as scratch:
        words = [torch_python(), "-P", _in_torch.__file__, str(path), f"{scratch}/state.npz"]
        try:
            done = subprocess.run(words, capture_output=True, text=True, errors="replace")
        except OSError as error:
            raise InputError(f"cannot start {words[0]}: {error.strerror}. {SETUP}") from None
        if done.returncode == _in_torch.REFUSED:
            raise InputError(f"{path} {done.stdout.strip()}")
        if done.returncode:
            cause = (done.stdout or done.stderr).strip().rpartition("\n")[2] or f"status {done.returncode}"
            raise InputError(f"reading {path} needs PyTorch, which failed in {words[0]} ({cause}). {SETUP}")
        with np.load(words[-1]) as stored:
            names, *arrays = stored.values()
    return dict(zip(names.tolist(), arrays, strict=True))
