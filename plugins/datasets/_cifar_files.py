"""Finding CIFAR on a disk, and reading it in each of its forms."""

import gzip
import os
import tarfile
import zlib
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import numpy as np
import tensorflow as tf

from framework import ArraySplit, Dataset, InputError, Split, log
from framework.internal import centre_crop, load_pickle, process_images

from ._download import download, downloaded, earlier_download, keras_datasets
from .imagenet import imagenet

MIRRORS = ("https://storage.googleapis.com/tensorflow/tf-keras-datasets/", "https://www.cs.toronto.edu/~kriz/")
MAX_FILE_BYTES = 2 << 30
PIXELS = 3 * 32 * 32
NAME_FILES = ("batches.meta.txt", "fine_label_names.txt", "batches.meta", "meta")

# File name to where it came from, for messages, and its contents.
Files = dict[str, tuple[str, bytes]]


@dataclass(frozen=True)
class Cifar:
    classes: int
    # The python files' names. The binary ones add .bin.
    train_files: tuple[str, ...]
    test_file: str
    folders: tuple[str, ...]
    mean: tuple[float, ...]
    deviation: tuple[float, ...]
    # Of the python archive.
    sha256: str

    @property
    def title(self) -> str:
        return f"CIFAR-{self.classes}"

    @property
    def data_files(self) -> list[str]:
        return [name + suffix for name in (*self.train_files, self.test_file) for suffix in ("", ".bin")]


def load_cifar(cifar: Cifar, data_dir: Path | None) -> Dataset:
    roots = [data_dir] if data_dir else _usual_places(cifar)
    place = next((place for root in roots if (place := _find(cifar, root))), None)
    if data_dir and not place:
        cause = f"holds no {cifar.title}" if data_dir.exists() else "does not exist"
        raise InputError(
            f"dataset.data_dir is {data_dir}, which {cause}. "
            f"Point it at {' or '.join(cifar.folders)}, their parent or a .tar.gz; leave it out to download."
        )
    place = place or _download(cifar)
    if place.is_file() or _has_data_files(cifar, place):
        train, test, names = _parse(cifar, (_read_archive if place.is_file() else _read_folder)(cifar, place), place)
    else:
        records = imagenet(data_dir=place, image_size=32, classes=cifar.classes, test_split="test")
        train, test, names = _decoded(records.train), _decoded(records.test), records.class_names
    log.info("%s from %s: %d training and %d test images.", cifar.title, place, len(train), len(test))
    return Dataset(train, test, names, (32, 32, 3), cifar.mean, cifar.deviation)


def _usual_places(cifar: Cifar) -> list[Path]:
    tfds = Path(os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets") / f"cifar{cifar.classes}"
    places = [
        *earlier_download(cifar.title),
        keras_datasets(),
        Path("data"),
        Path("~/data"),
        Path("~/.cache/torch/datasets"),
        tfds,
    ]
    return [place.expanduser() for place in places]


def _find(cifar: Cifar, root: Path) -> Path | None:
    """A folder of files, an archive, or a folder of TFDS shards."""
    if root.is_file():
        return root
    for parent in (root, root / f"{cifar.folders[1]}-target"):
        for folder in (parent, *(parent / name for name in cifar.folders)):
            if _has_data_files(cifar, folder):
                return folder
    for form in ("binary", "python"):
        for suffix in (".tar.gz", ".tgz", ".tar"):
            if (archive := root / f"cifar-{cifar.classes}-{form}{suffix}").is_file():
                return archive
    for levels in ("", "[0-9]*/", f"cifar{cifar.classes}/[0-9]*/"):
        if shards := sorted(root.glob(f"{levels}cifar{cifar.classes}-train.*-of-*")):
            return shards[-1].parent
    return None


def _decoded(split: Split) -> ArraySplit:
    """CIFAR is small enough to decode once and hold in memory."""
    decode = tf.function(lambda images: tf.cast(centre_crop(images, (32, 32, 3)), tf.uint8), autograph=False)
    return ArraySplit(process_images(split, np.arange(len(split)), decode).numpy(), split.labels)


def _has_data_files(cifar: Cifar, folder: Path) -> bool:
    return any((folder / name).is_file() for name in cifar.data_files)


def _download(cifar: Cifar) -> Path:
    def fetch(folder: Path) -> None:
        archive = folder / f"cifar-{cifar.classes}-python.tar.gz"
        download([mirror + archive.name for mirror in MIRRORS], archive, cifar.sha256)
        for name, (_, data) in _read_archive(cifar, archive).items():
            (folder / name).write_bytes(data)
        archive.unlink()

    return downloaded(cifar.title, fetch)


def _read_folder(cifar: Cifar, folder: Path) -> Files:
    files = {}
    for path in (folder / name for name in (*cifar.data_files, *NAME_FILES)):
        try:
            if path.is_file():
                _check_size(str(path), path.stat().st_size)
                files[path.name] = str(path), path.read_bytes()
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}. Check its permissions.") from None
    return files


def _read_archive(cifar: Cifar, path: Path) -> Files:
    """Reads the members that it knows into memory. No path in the archive is ever written to."""
    files, unpacked = {}, 0
    try:
        with path.open("rb") as raw:
            stream = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw
            with tarfile.open(fileobj=stream, mode="r|") as archive:
                for member in archive:
                    name, unpacked = PurePosixPath(member.name).name, unpacked + member.size
                    _check_size(str(path), unpacked)
                    if member.isfile() and name in (*cifar.data_files, *NAME_FILES):
                        files[name] = f"{name} in {path}", archive.extractfile(member).read()  # type: ignore[union-attr]
            stream.read(1 << 20)  # gzip checks its CRC only at the very end.
    except (tarfile.TarError, EOFError, OSError, zlib.error) as error:
        raise InputError(f"{path} is truncated or not a .tar.gz ({error}). Download it again.") from None
    return files


def _check_size(source: str, size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise InputError(f"{source} holds more than the limit of 2 GiB for CIFAR. Check dataset.data_dir.")


def _parse(cifar: Cifar, files: Files, place: Path) -> tuple[ArraySplit, ArraySplit, tuple[str, ...]]:
    suffix = ".bin" if any(name.endswith(".bin") for name in files) else ""
    splits = []
    for names in (cifar.train_files, (cifar.test_file,)):
        if missing := [name + suffix for name in names if name + suffix not in files]:
            raise InputError(f"{place} has no {missing[0]}, which {cifar.title} needs. Copy or download it again.")
        rows, labels = zip(
            *(_parse_file(cifar, *files[name + suffix], binary=bool(suffix)) for name in names), strict=True
        )
        images = np.concatenate(rows).reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
        splits.append(ArraySplit(np.ascontiguousarray(images), np.concatenate(labels), str(place)))
    return splits[0], splits[1], _class_names(cifar, files)


def _parse_file(cifar: Cifar, source: str, data: bytes, binary: bool) -> tuple[np.ndarray, np.ndarray]:
    if binary:
        size = PIXELS + (1 if cifar.classes == 10 else 2)
        if not data or len(data) % size:
            raise InputError(
                f"{source} is truncated, or not {cifar.title}: its {len(data)} bytes are not whole records of {size}. "
                "Copy or download it again."
            )
        records = np.frombuffer(data, np.uint8).reshape(-1, size)
        rows, labels = records[:, -PIXELS:], records[:, -PIXELS - 1]
    else:
        batch, key = load_pickle(data, source), "labels" if cifar.classes == 10 else "fine_labels"
        rows, labels = np.asarray(batch.get("data")), np.asarray(batch.get(key))
        if rows.dtype != np.uint8 or labels.dtype.kind not in "iu" or rows.shape != (*labels.shape[:1], PIXELS):
            raise InputError(f"{source} does not hold {cifar.title}'s 'data' and '{key}'. Copy or download it again.")
    if len(wrong := np.flatnonzero((labels < 0) | (labels >= cifar.classes))):
        raise InputError(
            f"{source}, record {wrong[0]}, has the label {labels[wrong[0]]}, out of the range 0 to "
            f"{cifar.classes - 1}. Copy or download it again."
        )
    return rows, labels


def _class_names(cifar: Cifar, files: Files) -> tuple[str, ...]:
    for name in filter(files.__contains__, NAME_FILES):
        source, data = files[name]
        if name.endswith(".txt"):
            names = data.decode("utf-8-sig", "replace").split()
        else:
            names = load_pickle(data, source).get("label_names" if cifar.classes == 10 else "fine_label_names", [])
        if len(names) == cifar.classes:
            return tuple(name.decode() if isinstance(name, bytes) else str(name) for name in names)
    return tuple(map(str, range(cifar.classes)))
