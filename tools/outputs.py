"""The tools' way to the disk. Nothing is replaced that the tool did not write, and a failed write changes nothing."""

import contextlib
import json
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path

import framework
from framework import InputError, digest, internal
from framework.internal import atomic, read_json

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


def refuse_an_export(source: str) -> None:
    path = Path(source).expanduser()
    if path.suffix.lower() in (*FOR_RUNTIMES, ".pb") or (path / "saved_model.pb").is_file():
        raise InputError(f"{source} is an export already. Give the run or the network that it was made from.")


def load_plugins_of(overrides: dict[str, str]) -> None:
    """For a tool that has no config. The plugins may define layers."""
    if others := overrides.keys() - {"plugins"}:
        raise InputError(f"--config.{min(others)} cannot act here, where only --config.plugins does. Leave it out.")
    if overrides:
        framework.resolve_config({"dataset": "digits", "model": "linear"}, overrides)


def begins_with(start: bytes) -> Callable[[Path], bool]:
    def test(path: Path) -> bool:
        with path.open("rb") as file:
            return file.read(len(start)) == start

    return test


def claim_model(output: Path, overwrite: bool) -> None:
    """For a .keras file and the class names beside it."""
    claim(output, overwrite, lambda path: _comment(path).startswith(MARK))
    claim(_names_file(output), overwrite, lambda path: _comment(output) == _mark(read_json(path)))


def write_model(stored: "framework.StoredNetwork", output: Path) -> None:
    """A .keras file, and the class names beside it. Both are written in full before either takes its place."""
    names = stored.class_names
    with contextlib.ExitStack() as both:
        if names:
            both.enter_context(atomic(_names_file(output))).write_text(json.dumps(names, indent=2) + "\n", "utf-8")
        internal.write_keras_file(stored.model, stored.facts(), partial := both.enter_context(atomic(output)))
        with zipfile.ZipFile(partial, "a") as archive:
            archive.comment = _mark(names)
    if not names:
        _names_file(output).unlink(missing_ok=True)


def _names_file(output: Path) -> Path:
    return output.resolve().with_suffix(".classes.json")


def _mark(names: Sequence[str]) -> bytes:
    return MARK + digest(names).encode()


def _comment(path: Path) -> bytes:
    with zipfile.ZipFile(path) as archive:
        return archive.comment
