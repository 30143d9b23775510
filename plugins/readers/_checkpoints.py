"""The arrays in a file that PyTorch or safetensors saved. Nothing that a pickle names is ever run or imported."""

import contextlib
import io
import json
import pickle
import zipfile
from collections import OrderedDict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
import tensorflow as tf

from framework import InputError

from ._extras import optional

MAX_BYTES, MAX_ENTRIES = 8 << 30, 1_000_000
_OLD_FORMAT = 0x1950A86A20F9469CFC6C
_TYPES = {"Float": "f4", "Double": "f8", "Half": "f2", "BFloat16": tf.bfloat16.as_numpy_dtype, "Bool": "?"}
_TYPES |= {"Long": "i8", "Int": "i4", "Short": "i2", "Char": "i1", "Byte": "u1"}
# No network that we convert has these, so only their sizes matter.
_OTHER_TYPES = {"ComplexFloat": "V8", "ComplexDouble": "V16", "QInt32": "V4"}


def is_checkpoint(data: bytes) -> bool:
    return data.startswith(b"PK") or _OLD_FORMAT.to_bytes(10, "little") in data[:32]


def read_checkpoint(path: Path) -> dict[str, np.ndarray]:
    """Flat, with a slash after each key that an array is nested under. Floats become float32."""
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is above the limit of 8 GiB for PyTorch's weights. Save its state dict alone.")
    arrays = _read_safetensors(path) if path.suffix.lower() == ".safetensors" else _read_pickle(path)
    return {key: each if each.dtype.kind in "iub" else each.astype(np.float32) for key, each in arrays.items()}


def read_record(path: Path) -> dict[str, Any] | None:
    """What tools.export has stored with the weights in a file that `read_checkpoint` has read."""
    if path.suffix.lower() != ".safetensors":
        return None
    with optional("safetensors", "hub", path).safe_open(path, "numpy") as file:
        return json.loads((file.metadata() or {}).get("stillhouse", "null"))


def _read_safetensors(path: Path) -> dict[str, np.ndarray]:
    safetensors = optional("safetensors", "hub", path)
    try:
        with safetensors.safe_open(path, "numpy") as file:
            arrays = {}
            for key in (keys := file.offset_keys()):
                with contextlib.suppress(TypeError, AttributeError):  # NumPy lacks its type.
                    arrays[key] = file.get_tensor(key)
            if 2 * len(arrays) < len(keys):
                raise TypeError("its tensors are of a type such as float8")
            return {key: each for key, each in arrays.items() if each.dtype.kind != "c"}
    except (safetensors.SafetensorError, OSError, TypeError, AttributeError) as error:
        raise InputError(f"{path} is truncated or cannot be read ({error}). Give a whole file of floats.") from None


def _read_pickle(path: Path) -> dict[str, np.ndarray]:
    try:
        with path.open("rb") as file:
            is_zip = file.peek(2).startswith(b"PK")
            stored, storage_of = _open_zip(zipfile.ZipFile(file)) if is_zip else _open_old_format(file)
            found = dict(_tensors_in(stored))
            tensors = {key: tensor for key, tensor in found.items() if tensor.is_plain}
            if 2 * len(tensors) < len(found):  # A few such are extras, beside the network.
                raise ValueError("it holds quantised or complex weights, or views of PyTorch 0.3")
            if sum(tensor.size for tensor in tensors.values()) > MAX_BYTES:
                raise ValueError("its tensors are far larger than the file")
            return {key: tensor.numpy(storage_of(tensor.key)) for key, tensor in tensors.items()}
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise InputError(
            f"{path} is truncated, or is no checkpoint of plain tensors from torch.save ({str(error)[:200]}). Where it "
            "was made, write torch.save(model.state_dict(), FILE)."
        ) from None


def _open_zip(archive: zipfile.ZipFile) -> tuple[Any, Callable[[str], bytes]]:
    folder, members = archive.namelist()[0].partition("/")[0], archive.infolist()
    if f"{folder}/constants.pkl" in archive.namelist():
        raise ValueError("it is TorchScript")
    if sum(member.file_size for member in members) > MAX_BYTES:
        raise ValueError("it unpacks to over 8 GiB")
    if f"{folder}/byteorder" in archive.namelist() and archive.read(f"{folder}/byteorder") != b"little":
        raise ValueError("it is big-endian")
    stored = _Unpickler(io.BytesIO(archive.read(f"{folder}/data.pkl"))).load()
    return stored, lambda key: archive.read(f"{folder}/data/{key}")


def _open_old_format(file: IO[bytes]) -> tuple[Any, Callable[[str], bytes]]:
    """Five pickles, of which the last lists the storages that follow, each after its length."""
    unpicklers = [_Unpickler(file) for _ in range(5)]
    if unpicklers[0].load() != _OLD_FORMAT:
        raise ValueError("it does not begin like one")
    *_, stored, keys = (each.load() for each in unpicklers[1:])
    storages = {}
    for key in keys:
        size = int.from_bytes(file.read(8), "little") * unpicklers[3].types[key].itemsize
        storages[key] = file.read(min(size, MAX_BYTES))
    return stored, storages.__getitem__


class _Tensor:
    def __init__(self, storage: tuple[str, np.dtype], offset: int, shape: Any, strides: Any, *_: Any) -> None:
        (self.key, self._type), self._offset, self._shape, self._strides = storage, offset, shape, strides
        self.size, self.is_plain = np.prod(shape, dtype=float), self._type.type is not np.void

    def __setstate__(self, _: Any) -> None:
        raise ValueError("it alters a tensor")

    def numpy(self, storage: bytes) -> np.ndarray:
        """NumPy checks that the view stays within the storage."""
        size = self._type.itemsize
        return np.ndarray(self._shape, self._type, storage, self._offset * size, [size * n for n in self._strides])


class _Inert(dict[Any, Any]):
    """Stands in for any object, such as a script's options or a whole module, and only keeps what it is given."""

    def __init__(self, *_arguments: Any, **_options: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self.update(state if isinstance(state, dict) else {})

    def __hash__(self) -> int:  # type: ignore[override]
        return id(self)

    def append(self, *_: Any) -> None:
        pass

    extend = add = __call__ = append


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, encoding="latin1")
        self.types: dict[str, np.dtype] = {}

    def find_class(self, module: str, name: str) -> Any:
        """Functions and classes are made afresh, since a pickle can also set attributes on whatever it is handed."""
        if module == "torch" and name.endswith("Storage"):
            return name.removesuffix("Storage")
        if (module, name) == ("collections", "OrderedDict"):
            return lambda *items: OrderedDict(*items)
        if module == "torch._utils" and name in ("_rebuild_tensor", "_rebuild_tensor_v2", "_rebuild_qtensor"):
            return lambda *arguments: _Tensor(*arguments)
        if module == "torch._utils" and name.startswith("_rebuild_parameter"):
            return lambda tensor, *_: tensor
        if (module, name) == ("torch._tensor", "_rebuild_from_type_v2"):
            return lambda rebuild, _type, arguments, _state: rebuild(*arguments)
        return type("Inert", (_Inert,), {})

    def persistent_load(self, saved: Any) -> Any:
        if saved[0] != "storage":  # The old format stores a module's class in this way.
            return saved[1]
        kind = np.dtype((_TYPES | _OTHER_TYPES).get(str(saved[1]), "V1"))
        self.types.setdefault(saved[2], kind)
        return saved[2], np.dtype("V1") if any(saved[5:]) else kind


def _tensors_in(stored: Any) -> Iterator[tuple[str, _Tensor]]:
    pending: list[tuple[str, Any, frozenset[int]]] = [("", stored, frozenset())]
    for _ in range(MAX_ENTRIES):
        if not pending:
            return
        name, value, outer = pending.pop()
        if isinstance(value, _Tensor):
            yield name[:-1], value
        elif isinstance(value, dict | list | tuple) and id(value) not in outer:
            within = outer | {id(value)}
            pending += [(name + key, each, within) for key, each in reversed(_entries(value))]
    raise ValueError(f"it has over {MAX_ENTRIES:,} entries")


def _entries(value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, _Inert) and "_modules" in value:  # As its state_dict() would name them.
        own = {**value["_parameters"], **value["_buffers"], **value["_modules"]}
        return [(f"{key}.", each) for key, each in own.items()]
    items = value.items() if isinstance(value, dict) else enumerate(value)
    # An optimizer's state is as large as the network, and has its shapes.
    is_optimizer = isinstance(value, dict) and "param_groups" in value
    return [] if is_optimizer else [(f"{key}/", each) for key, each in items if isinstance(key, str | int)]
