"""What a function or class reads in memory, which its file does not show: a global that a script has set, say."""

import contextlib
import dis
import functools
import gc
import hashlib
import logging
import os
import sys
import uuid
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FunctionType, MappingProxyType, ModuleType
from typing import Any

import numpy as np

from ...base.files import digest
from ...config.sources import Source, home_of, is_users, source_of, sources_behind, sources_of
from .configs import config_of

MAX_OBJECTS = 200_000


class Values:
    """A `digest` of the globals and captured variables that a definition names, and so on from those.

    Functions count by their bytecode. What a notebook's code reads and cannot be looked into is never the same twice.
    `sources` has the user's files that were met.
    """

    def __init__(self, definition: Any) -> None:
        self.sources: list[Source] = []
        unknown = "" if source_of(home_of(definition)) else uuid.uuid4().hex
        hasher, pending = hashlib.sha256(), [definition]
        seen: dict[int, Any] = {}  # Holding each object keeps its id its own.
        while pending and len(seen) < MAX_OBJECTS:
            value = pending.pop()
            if isinstance(value, os.PathLike) or (isinstance(value, str) and value.startswith("/")):
                value = Path(value).name  # A file counts by its contents, when it is read.
            if isinstance(value, int | float | complex | str | bytes | None):
                hasher.update(f"{value!r}\n".encode())
            elif id(value) not in seen or isinstance(value, tuple | frozenset):
                seen[id(value)] = value
                try:
                    parts = self._parts(value)
                except Exception:  # Any object may refuse, in its own way.
                    parts = [unknown]
                hasher.update(f"{type(value).__name__} of {len(parts)}\n".encode())
                pending += reversed(parts)
        self.digest = digest(hasher.hexdigest(), pending and unknown)

    def _parts(self, value: Any) -> list[Any]:
        if type(value) in (tuple, list, dict):
            return list(value.items() if isinstance(value, dict) else value)
        if isinstance(value, set | frozenset):
            return sorted(value, key=repr)
        if isinstance(value, ModuleType):
            self.sources += sources_of(vars(value)) if _is_users(value) else []
            return [] if _is_users(value) else [value.__name__]
        if not isinstance(value, FunctionType | type):
            return _contents(value)
        if is_librarys(value):
            return [value.__qualname__, vars(value).get("__wrapped__")]
        self.sources += (files := sources_of(home_of(value)))
        if isinstance(value, type):
            return [*value.__bases__, *(each for each in vars(value).items() if _is_telling(*each))]
        self.sources += [] if files else sources_behind(list(_imports(value.__code__)))
        return [bytecode(value.__code__), value.__defaults__, value.__kwdefaults__, *_read_by(value)]


def bytecode(code: CodeType) -> str:
    """A digest without its file, its lines and its docstring."""
    steps = [step for step in dis.get_instructions(code) if step.opname not in ("NOP", "EXTENDED_ARG")]

    def argument(step: dis.Instruction) -> Any:
        if step.opcode in dis.hasjrel:
            return sum(each.offset < step.argval for each in steps)
        if isinstance(step.argval, frozenset):
            return sorted(map(repr, step.argval))
        return bytecode(step.argval) if isinstance(step.argval, CodeType) else repr(step.argval)

    return digest(code.co_argcount, code.co_varnames, [(step.opname, argument(step)) for step in steps])


def inner_code(code: CodeType) -> Iterator[CodeType]:
    """`code`, and that of the functions within it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from inner_code(constant)


def is_librarys(definition: Any) -> bool:
    home = home_of(definition)
    is_notebook = home.get("__name__") == "__main__" or not home.get("__spec__")
    return not is_notebook and not is_users(home.get("__file__") or "<frozen>")


def _is_users(module: Any) -> bool:
    return isinstance(module, ModuleType) and is_users(vars(module).get("__file__") or "<frozen>")


def _imports(code: CodeType) -> Iterator[str]:
    for step in (step for each in inner_code(code) for step in dis.get_instructions(each)):
        if step.opname == "IMPORT_NAME":
            yield (module := step.argval)
        elif step.opname == "IMPORT_FROM":
            yield f"{module}.{step.argval}"


def _read_by(function: FunctionType) -> list[Any]:
    """Its globals, its captured variables, the user's modules that it imports, and what it names in those modules."""
    steps = [step for code in inner_code(function.__code__) for step in dis.get_instructions(code)]
    read = [function.__globals__.get(step.argval) for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # Not yet assigned.
            read.append(cell.cell_contents)
    read += filter(_is_users, map(sys.modules.get, _imports(function.__code__)))
    names = [step.argval for step in steps if step.opname in ("LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM")]
    return read + [vars(module).get(name) for module in filter(_is_users, read) for name in names]


def _is_telling(key: str, member: Any) -> bool:
    """Python and its libraries leave their bookkeeping on classes."""
    return isinstance(member, FunctionType) or not key.startswith(("__", "_abc_"))


def _contents(value: Any) -> list[Any]:
    if isinstance(value, np.ndarray | np.generic):
        return [value.tolist() if value.dtype.hasobject else digest(np.asarray(value))]
    if isinstance(value, logging.Logger) or value is os.environ:  # A variable counts when it is read.
        return []
    is_users_cache = isinstance(value, functools._lru_cache_wrapper) and not is_librarys(value)
    if is_users_cache or isinstance(value, MappingProxyType):  # Each hides a dict.
        return [each for each in gc.get_referents(value) if each is not getattr(value, "__dict__", None)]
    if isinstance(value, property):
        return [value.fget]
    if hasattr(type(value), "numpy"):  # Tensors and variables.
        return [np.asarray(value.numpy())]
    if hasattr(type(value), "get_config"):  # Keras pickles its objects as zips, which hold the time.
        return [type(value), config_of(value), value.get_weights() if hasattr(value, "get_weights") else None]
    for attribute in ("python_function", "__wrapped__"):
        if isinstance(inner := getattr(value, attribute, None), FunctionType):
            return [inner]
    reduced = value.__reduce_ex__(4)
    return [reduced] if isinstance(reduced, str) else [list(p) if isinstance(p, Iterator) else p for p in reduced]
