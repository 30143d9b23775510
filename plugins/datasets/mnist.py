import gzip
import math
import struct
import zipfile
import zlib
from pathlib import Path

import numpy as np

from framework import ArraySplit, Dataset, InputError, Location, log, register

from ._download import download, downloaded, earlier_download, keras_datasets

URL = "https://storage.googleapis.com/tensorflow/tf-keras-datasets/mnist.npz"
SHA256 = "731c5ac602752760c8e48fbffcf8c3b850d9dc2a2aedcf2cc48468fc17b673d1"
MAX_VALUES = 1 << 30


@register("dataset")
def mnist(*, data_dir: Location | None = None) -> Dataset:
    """MNIST (LeCun, Cortes and Burges): its four IDX files, gzipped or not, or Keras' mnist.npz.

    `data_dir` is their folder, or torchvision's root. Without it, Keras' copy is taken, or else downloaded.
    """
    folder = data_dir or _usual_folder()
    folder = folder.parent if folder.is_file() and folder.suffix != ".npz" else folder
    if raw := next((each for each in (folder, folder / "raw", folder / "MNIST/raw") if _file(each, "train", 3)), None):
        train, test = (
            ArraySplit(_idx(raw, name, 3), _idx(raw, name, 1), f"{raw}/{name}") for name in ("train", "t10k")
        )
    else:
        train, test = _keras_splits(folder if folder.suffix == ".npz" else folder / "mnist.npz")
    log.info("MNIST from %s: %d training and %d test images.", folder, len(train), len(test))
    return Dataset.from_arrays(train, test)


def _usual_folder() -> Path:
    def fetch(folder: Path) -> None:
        download([URL], folder / "mnist.npz", SHA256)

    folders = (each for each in (keras_datasets(), *earlier_download("MNIST")) if (each / "mnist.npz").is_file())
    return next(folders, None) or downloaded("MNIST", fetch)


def _keras_splits(path: Path) -> list[ArraySplit]:
    if not path.is_file():
        raise InputError(
            f"{path.parent} has neither train-images-idx3-ubyte nor {path.name}. Point dataset.data_dir at their "
            "folder, or leave it out to download."
        )
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file) as arrays:
            return [ArraySplit(arrays[f"x_{name}"], arrays[f"y_{name}"], str(path)) for name in ("train", "test")]
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"cannot read {path} ({error}). Fetch it again.") from None


def _file(folder: Path, split: str, axes: int) -> Path | None:
    """Archive tools turn the second hyphen into a dot, and Kaggle's copy also has folders of the files' names."""
    found = folder.glob(f"{split}-{'images' if axes == 3 else 'labels'}[-.]idx{axes}-ubyte*")
    return min((each for each in found if each.is_file() and each.name.endswith(("ubyte", ".gz"))), default=None)


def _idx(folder: Path, split: str, axes: int) -> np.ndarray:
    if not (path := _file(folder, split, axes)):
        raise InputError(f"{folder} lacks the file {split}-*-idx{axes}-ubyte. MNIST has four files.")
    try:
        with path.open("rb") as stored:  # Browsers unpack these files, and leave their names as they were.
            file = gzip.GzipFile(fileobj=stored) if stored.peek().startswith(b"\x1f\x8b") else stored
            magic, *shape = struct.unpack(f">{axes + 1}I", file.read(4 * axes + 4))
            if magic != 0x800 + axes or math.prod(shape) > MAX_VALUES:
                raise ValueError(f"it is no IDX file of {axes} axes and at most {MAX_VALUES:,} bytes")
            if len(data := file.read(math.prod(shape) + 1)) != math.prod(shape):
                raise ValueError(f"it is cut short or too long for its shape, {shape}")
            return np.frombuffer(data, np.uint8).reshape(shape)
    except (OSError, ValueError, EOFError, struct.error, zlib.error) as error:
        raise InputError(f"cannot read {path} ({error}). Fetch it again.") from None
