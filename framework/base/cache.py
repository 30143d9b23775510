"""Work that is done once and shared by runs, such as downloads, conversions and a teacher's outputs."""

import atexit
import contextlib
import contextvars
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from .console import log
from .errors import InputError
from .files import atomic_folder, file_digest, local_path, writing
from .locks import locked

CHECKSUMS = ".checksums.json"

_dry_run = contextvars.ContextVar("dry_run", default=False)


def cache_root() -> Path:
    return local_path(os.environ.get("STILLHOUSE_CACHE") or "~/.cache/stillhouse").absolute()


class CacheEntry:
    """A folder in the cache, with a checksum of each of its files. A `key` with slashes lies within another entry."""

    def __init__(self, kind: str, key: str) -> None:
        self.kind, self.key, self.folder = kind, key, cache_root() / kind / key
        self.lock_file = self.folder.with_name(f".{self.folder.name}.lock")

    def within(self, key: str) -> "CacheEntry":
        return CacheEntry(self.kind, f"{self.key}/{key}")

    def parts(self) -> list["CacheEntry"]:
        """The entries that lie within this one."""
        return [self.within(folder.name) for folder in sorted(self.folder.glob("[!.]*/"))]

    def is_whole(self) -> bool:
        """Whether every file is as it was written. If so, the entry counts as used."""
        try:
            checksums = json.loads((self.folder / CHECKSUMS).read_bytes())
            if any(file_digest(self.folder / name) != checksum for name, checksum in checksums.items()):
                return False
        except (OSError, ValueError, AttributeError):
            return False
        if not is_dry_run():
            with contextlib.suppress(OSError):  # The cache may be someone else's.
                os.utime(cache_root() / self.kind / self.key.partition("/")[0])
        return True

    def is_damaged(self) -> bool:
        """Whether it was whole once, and is not now."""
        return (self.folder / CHECKSUMS).exists() and not self.is_whole()

    @contextlib.contextmanager
    def locked(self, wait: bool = True) -> Iterator[None]:
        """Keeps other processes from making, adding to or removing the entry."""
        if is_dry_run():
            yield
            return
        if not os.access(next(path for path in self.folder.parents if path.exists()), os.W_OK):
            raise InputError(f"the cache {cache_root()} cannot be written. Set STILLHOUSE_CACHE to a folder that can.")
        with locked(self.lock_file, wait):
            yield

    def get(self, build: Callable[[Path], None]) -> Path:
        """The folder. Unless it is whole, `build` fills a new one, which takes its place when it is complete."""
        if self.is_whole():
            return self.folder
        if is_dry_run():
            scratch = Path(tempfile.mkdtemp(prefix="stillhouse-"))
            atexit.register(shutil.rmtree, scratch, ignore_errors=True)
            with writing(scratch):
                build(scratch)
            return scratch
        with self.locked():
            if not self.is_whole():
                if (self.folder / CHECKSUMS).exists():
                    log.warning("%s is damaged, so it is made again.", self.folder)
                with atomic_folder(self.folder) as partial:
                    build(partial)
                    files = [file for file in partial.rglob("*") if file.is_file()]
                    checksums = {str(file.relative_to(partial)): file_digest(file) for file in files}
                    (partial / CHECKSUMS).write_text(json.dumps(checksums), encoding="utf-8")
        return self.folder

    def remove(self) -> None:
        if not is_dry_run() and self.folder.exists():
            with writing(self.folder):
                shutil.rmtree(self.folder)


def cached(kind: str, key: str, build: Callable[[Path], None]) -> Path:
    """The folder that `build` fills. It is made once for all processes, and again if a file is missing or altered."""
    return CacheEntry(kind, key).get(build)


@contextlib.contextmanager
def dry_run() -> Iterator[None]:
    """Within this block the cache is read but not written."""
    token = _dry_run.set(True)
    try:
        yield
    finally:
        _dry_run.reset(token)


def is_dry_run() -> bool:
    return _dry_run.get()
