"""PyTorch has an environment of its own, since its CUDA libraries would overwrite TensorFlow's."""

import os
import sys
from pathlib import Path


def torch_python() -> str:
    """STILLHOUSE_TORCH_PYTHON, or else the Python of `.venv-torch` in the project's folder, or else this one."""
    own = Path(__file__).parents[2] / ".venv-torch" / "bin" / "python"
    return os.environ.get("STILLHOUSE_TORCH_PYTHON") or str(own if own.is_file() else sys.executable)
