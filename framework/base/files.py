"""Files that are whole or absent, and their fingerprints."""

import contextlib
import errno
import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from .errors import InputError, StillhouseError

PARTIAL_PREFIX = ".partial-"

Arrays = dict[str, np.ndarray]


def digest(*parts: Any) -> str:
    """The SHA-256 of arrays, bytes and JSON values."""
    hasher = hashlib.sha256()
    for part in parts:
        if isinstance(part, np.ndarray):
            hasher.update(f"{part.dtype.str}{part.shape}".encode())
            hasher.update(np.ascontiguousarray(part).data)
        else:
            data = part if isinstance(part, bytes) else json.dumps(part, sort_keys=True, default=str).encode()
            hasher.update(f"{len(data)}:".encode() + data)
    return hasher.hexdigest()


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns a failure to write, such as a full disk, into a message that names `path`."""
    try:
        yield
    except OSError as error:
        raise StillhouseError(
            f"cannot write {path}: {error.strerror or error}. What was saved before is intact. "
            "Free some space or correct the permissions, then run the same command again."
        ) from error


@contextlib.contextmanager
def naming_bad_paths() -> Iterator[None]:
    """Turns a path that cannot be used at all, wherever it is met, into a message that names it."""
    try:
        yield
    except OSError as error:
        if error.filename is None or error.errno not in (errno.EACCES, errno.ENAMETOOLONG, errno.ELOOP, errno.ENOTDIR):
            raise
        raise InputError(
            f"cannot use {error.filename}: {error.strerror}. Correct the path or its permissions."
        ) from error


@contextlib.contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yields a temporary path that replaces `path`, durably, if the block succeeds. A link stays one."""
    name, path = path.name, path.resolve() if path.is_symlink() else path
    partial = path.with_name(f"{PARTIAL_PREFIX}{uuid.uuid4().hex[:8]}-{name}")
    try:
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            yield partial
            sync(partial)
            partial.replace(path)
            sync(path.parent)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


@contextlib.contextmanager
def atomic_folder(folder: Path) -> Iterator[Path]:
    """Yields an empty folder that replaces `folder` if the block succeeds. It clears what a killed writer left."""
    folder = folder.resolve()
    partial, earlier = (folder.with_name(f"{PARTIAL_PREFIX}{word}{folder.name}") for word in ("", "earlier-"))
    shutil.rmtree(partial, ignore_errors=True)
    try:
        with writing(folder):
            partial.mkdir(parents=True)
            yield partial
            for path in partial.rglob("*"):
                sync(path)
            if folder.exists():
                shutil.rmtree(earlier, ignore_errors=True)
                folder.rename(earlier)
            partial.rename(folder)
            shutil.rmtree(earlier, ignore_errors=True)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def sync(path: Path) -> None:
    """Waits until a file's contents, or a folder's list of names, are on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        if not path.is_dir():  # Some network file systems cannot sync a folder.
            raise
    finally:
        os.close(descriptor)


def write_json(path: Path, value: Any) -> None:
    with atomic(path) as partial:
        partial.write_text(json.dumps(value, indent=2, default=str) + "\n", encoding="utf-8")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {path}: {error}. Check the path, or restore the file from a copy.") from None
