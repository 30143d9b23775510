"""WebDataset's tars, in which the files of one example follow each other and share a name up to its first dot."""

import itertools
import json
import re
import tarfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import framework
from framework import InputError, internal

from .labels import Archive, Record

MAX_MEMBER_BYTES = 1 << 30
LABEL_ENDINGS = ("cls", "cls.txt", "class", "label", "index")


class WebDataset(Archive):
    """`image` is an ending, and `label` an ending or a key of the examples' JSON. Each is empty to be found."""

    def __init__(self, training: Path, image: str, label: str, root: Path) -> None:
        self._image, self._label = image, label
        for file in (folder / "classnames.txt" for folder in training.parents if folder.is_relative_to(root)):
            if file.is_file() and not self.class_names:
                self.class_names = internal.read_class_names(file)

    def read(self, file: Path, images: bool) -> Iterator[Record]:
        for key, members in itertools.groupby(_members(file, images), lambda member: member[0]):
            place, listed = f"{file}, example {key},", [member[1:] for member in members]
            if len(parts := dict(listed)) < len(listed):
                raise InputError(f"{place} comes twice. Give each example a name of its own.")
            if not (pictures := [ending for ending in parts if internal.IMAGE_NAME.search(f".{ending}")]):
                if parts.keys() & {*LABEL_ENDINGS, self._label or "cls"}:
                    raise InputError(f"{place} has a label and no image. Pack an example's files next to each other.")
                framework.log.info("%s is no image, and is passed over.", place.rstrip(","))
                continue
            if len(chosen := [each for each in pictures if self._image in ("", each)]) != 1:
                raise InputError(f"{place} has the images {pictures}. Set --image_column to one of these endings.")
            yield place, parts[chosen[0]], self._label_in(parts, place)

    def _label_in(self, parts: dict[str, bytes], place: str) -> Any:
        try:
            for ending in filter(parts.__contains__, [self._label] if self._label else LABEL_ENDINGS):
                text = parts[ending].decode("utf-8-sig").strip()
                is_numbers = re.fullmatch(r"-?(0|[1-9]\d*)([\s,]+\d+)*", text)
                return [int(each) for each in re.findall(r"-?\d+", text)] if is_numbers else text.splitlines()
            stated = json.loads(parts.get("json", b"{}"))
        except ValueError as error:
            raise InputError(f"{place} has a label that cannot be read ({error}). Pack it again.") from None
        keys = [self._label] if self._label else ["label", "cls", "class", "labels"]
        if not isinstance(stated, dict):
            return stated
        return next((stated[key] for key in keys if key in stated), internal.ABSENT)


def _members(file: Path, images: bool) -> Iterator[tuple[str, str, bytes]]:
    """Each file's name, its ending and its contents."""
    try:
        with tarfile.open(file) as archive:
            for member in archive:
                folder, _, name = member.name.rpartition("/")
                if member.size > MAX_MEMBER_BYTES:
                    raise InputError(f"{member.name} in {file} is above the limit of 1 GiB. Remove it.")
                if not member.isdir() and not name.startswith("."):
                    is_wanted = images or not internal.IMAGE_NAME.search(name)
                    key, _, ending = name.partition(".")
                    yield (
                        f"{folder}/{key}".lstrip("/"),
                        ending.lower(),
                        _contents(archive, member) if is_wanted else b"",
                    )
            archive.fileobj.seek(archive.offset)  # tarfile takes a cut between two members for the end.
            if archive.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise EOFError("it has no end marker")
    except (tarfile.TarError, EOFError, OSError, zlib.error) as error:
        cause = str(error).partition("\n")[0]
        raise InputError(f"{file} is truncated, a Git LFS pointer or not a tar ({cause}). Download it again.") from None


def _contents(archive: tarfile.TarFile, member: tarfile.TarInfo) -> bytes:
    """A link has those of the member that it leads to."""
    try:
        stream = archive.extractfile(member)
    except (KeyError, RecursionError):
        stream = None
    if stream is None:
        raise InputError(
            f"{member.name} in {archive.name!s} is neither a file nor a link to one in the tar. Pack it again, with "
            "tar --dereference."
        )
    return stream.read()
