"""Listing the image files in a folder."""

import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from ..base.console import log, progress
from ..base.errors import InputError
from ..base.files import local_path
from ..base.text import composed, natural_order

# A file with one of these endings is meant as an image, so it is an error, never passed over, if it cannot be read.
IMAGE_NAME = re.compile(r"\.(jpe?g|jfif|png|bmp|webp|gif|tiff?|hei[cf]|avif|p[bgp]m)$", re.IGNORECASE)
# TIFF is left out, since cameras' raw files begin like it.
IMAGE_CONTENT = re.compile(
    rb"\xff\xd8\xff|\x89PNG|BM....\0\0\0\0|RIFF....WEBP|GIF8[79]a|....ftyp(avif|heic)", re.DOTALL
)
MAX_FILE_BYTES = 1 << 30
CLUTTER = re.compile(r"\..*|__MACOSX|@eaDir")


class Listing(NamedTuple):
    """The images in and below a folder, in natural order."""

    folder: Path
    loose: list[str]
    by_subfolder: dict[str, list[str]]
    empty_subfolders: list[str]

    def images(self) -> list[str]:
        return [*self.loose, *(file for files in self.by_subfolder.values() for file in files)]


def list_images(folder: str | Path) -> Listing:
    """Follows links, tells images by their endings or else their contents, and counts what it passes over."""
    folder = local_path(folder)
    listing, passed_over = Listing(folder, [], {}, []), 0
    with progress(f"listing {folder}", None, "files") as advance:
        for entry in _entries(folder):
            files = list(_files_below(entry, (), advance))
            images = [file for file in files if _is_image(file)]
            passed_over += len(files) - len(images)
            if not entry.is_dir():
                listing.loose.extend(images)
            elif images:
                listing.by_subfolder.setdefault(composed(entry.name), []).extend(images)
            elif not CLUTTER.fullmatch(entry.name):
                listing.empty_subfolders.append(entry.path)
    if passed_over:
        log.info("%s: passing over %d file(s) that are hidden or are not images.", folder, passed_over)
    return listing


def visible_entries(folder: str | Path) -> list[os.DirEntry[str]]:
    """In natural order, without hidden files and archivers' clutter."""
    return [entry for entry in _entries(folder) if not CLUTTER.fullmatch(entry.name)]


def _entries(folder: str | Path) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            return sorted(entries, key=lambda entry: natural_order(entry.name))
    except OSError as error:
        raise InputError(f"cannot list {folder}: {error.strerror}. Check the path and its permissions.") from None


def read_image_file(file: str | Path, limit: int | None = None) -> bytes:
    """The whole file, or its first bytes up to `limit`."""
    try:
        if limit is None and Path(file).stat().st_size > MAX_FILE_BYTES:
            raise InputError(f"{file} is above the limit of 1 GiB for an image. Remove it.")
        with Path(file).open("rb") as stream:
            return stream.read(limit)
    except OSError as error:
        raise InputError(f"cannot read {file}: {error.strerror}. Restore or remove it.") from None


def _files_below(entry: os.DirEntry[str], parents: tuple[str, ...], advance: Callable[[int], None]) -> Iterator[str]:
    """Follows links, but not in circles. A broken link counts as a file, so that a missing image is noticed."""
    if not entry.is_dir() or CLUTTER.fullmatch(entry.name):
        advance(1)
        yield entry.path
    elif (real := os.path.realpath(entry.path)) not in parents:
        for child in _entries(entry.path):
            yield from _files_below(child, (*parents, real), advance)


def _is_image(file: str) -> bool:
    if CLUTTER.fullmatch((path := Path(file)).name) or not (path.is_file() or path.is_symlink()):
        return False
    return bool(IMAGE_NAME.search(file) or (path.is_file() and IMAGE_CONTENT.match(read_image_file(file, 16))))
