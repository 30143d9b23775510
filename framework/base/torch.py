"""PyTorch has an environment of its own, since its CUDA libraries would overwrite TensorFlow's."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

from .cache import cache_root


def torch_environment() -> Path:
    """The folder of PyTorch's environment: `.venv-torch` in a checkout, and in the cache for an installed package."""
    project = Path(__file__).parents[2]
    return project / ".venv-torch" if (project / "pyproject.toml").is_file() else cache_root() / "venv-torch"


def torch_python() -> str:
    """STILLHOUSE_TORCH_PYTHON, or else the Python of PyTorch's environment, or else this one."""
    own = torch_environment() / "bin" / "python"
    return os.environ.get("STILLHOUSE_TORCH_PYTHON") or str(own if own.is_file() else sys.executable)


def package_folder(name: str) -> Path | None:
    """Of a package in this Python or else in PyTorch's, which is not imported."""
    if (spec := importlib.util.find_spec(name)) and spec.origin:
        return Path(spec.origin).parent
    script = "import importlib.util, sys; print(importlib.util.find_spec(sys.argv[1]).origin)"
    try:
        return Path(
            subprocess.check_output(
                [torch_python(), "-P", "-c", script, name], text=True, stderr=subprocess.DEVNULL
            ).strip()
        ).parent
    except (OSError, subprocess.CalledProcessError):
        return None
