"""PyTorch has an environment of its own, since its CUDA libraries would overwrite TensorFlow's."""

import os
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
