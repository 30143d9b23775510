"""The optional libraries that readers and exports need."""

import importlib
from types import ModuleType

from framework import InputError


def optional(module: str, extra: str, source: object) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(
            f"{source} needs {module.partition('.')[0]} ({error}). In Stillhouse's folder, run: "
            f"pip install '.[{extra}]'"
        ) from None
