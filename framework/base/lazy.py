"""A module whose names are listed in its stub, and imported on first use."""

import ast
import importlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .quiet import load_tensorflow

# A tool that only reads run folders never loads TensorFlow.
WITHOUT_TENSORFLOW = ("base.", "cli.", "storage.run_folder")


def lazy_names(module: str, file: str) -> tuple[list[str], Callable[[str], Any]]:
    """The `__all__` and the `__getattr__` of the module in this file."""
    statements = ast.parse(Path(file).with_suffix(".pyi").read_text(encoding="utf-8")).body
    homes = {
        alias.name: str(each.module) for each in statements if isinstance(each, ast.ImportFrom) for alias in each.names
    }

    def find(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module '{module}' has no attribute '{name}'")
        if not homes[name].startswith(WITHOUT_TENSORFLOW):
            load_tensorflow()
        return getattr(importlib.import_module(f"framework.{homes[name]}"), name)

    return sorted(homes), find
