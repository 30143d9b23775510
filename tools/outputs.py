"""The tools' way to the disk. Nothing is replaced that the tool did not write, and a failed write changes nothing."""

import contextlib
import json
import zipfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import framework
from framework import InputError, StillhouseError, atomic, digest, read_json

FOR_RUNTIMES = (".onnx", ".tflite")
MARK = b"Stillhouse, with the class names "


def claim(output: Path, overwrite: bool, is_ours: Callable[[Path], bool]) -> None:
    """Refuses an output that exists, unless it is this tool's own and may be replaced."""
    if not output.exists():
        return
    with contextlib.suppress(OSError, InputError, zipfile.BadZipFile):
        if overwrite and is_ours(output):
            return
    raise InputError(f"{output} exists. Choose another --output; --overwrite replaces only what this tool has written.")


def begins_with(start: bytes) -> Callable[[Path], bool]:
    def test(path: Path) -> bool:
        with path.open("rb") as file:
            return file.read(len(start)) == start

    return test


def claim_model(output: Path, overwrite: bool) -> None:
    """For a .keras file and the class names beside it."""
    claim(output, overwrite, lambda path: _comment(path).startswith(MARK))
    claim(_names_file(output), overwrite, lambda path: _comment(output) == _mark(read_json(path)))


def write_model(model: Any, names: Sequence[str], output: Path) -> None:
    """Both files are written in full before either takes its place."""
    with contextlib.ExitStack() as both:
        if names:
            both.enter_context(atomic(_names_file(output))).write_text(json.dumps(names, indent=2) + "\n", "utf-8")
        with one_line_on_failure(output):
            model.save(partial := both.enter_context(atomic(output)))
        framework.add_notes(partial, model.origin.notes | {"reading": dict(model.reading)})
        with zipfile.ZipFile(partial, "a") as archive:
            archive.comment = _mark(names)
    if not names:
        _names_file(output).unlink(missing_ok=True)


@contextlib.contextmanager
def one_line_on_failure(output: Path) -> Iterator[None]:
    """HDF5 and TensorFlow have errors of their own for a full disk."""
    import tensorflow as tf

    try:
        yield
    except (RuntimeError, tf.errors.OpError) as error:
        cause = str(error).strip().splitlines()[0]
        raise StillhouseError(f"cannot write {output}: {cause}. What was saved before is intact.") from None


def _names_file(output: Path) -> Path:
    return output.resolve().with_suffix(".classes.json")


def _mark(names: Sequence[str]) -> bytes:
    return MARK + digest(names).encode()


def _comment(path: Path) -> bytes:
    with zipfile.ZipFile(path) as archive:
        return archive.comment
