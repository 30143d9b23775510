"""Having PyTorch's own Python do a job, such as tracing a model."""

import contextlib
import json
import os
import subprocess
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from framework import InputError, StillhouseError, StoredNetwork, log, torch_python

from ._graphs.building import converted
from ._graphs.operations import OPERATIONS
from ._in_torch.errors import CANNOT_WRITE, REFUSED

SETUP = (
    "Run `python -m tools.setup_torch`, or set STILLHOUSE_TORCH_PYTHON to a Python that has PyTorch, torchvision, "
    "timm and transformers."
)
# The folder goes last on the path, so that it hides nothing of that Python's own.
_START = "import runpy, sys; sys.path.append(sys.argv.pop(1)); runpy.run_module('_in_torch', run_name='__main__')"


def by_graph(source: object, request: Mapping[str, Any], checkpoint: Mapping[str, np.ndarray] = {}) -> StoredNetwork:
    """The model that `request` describes, in stock Keras layers."""
    log.info("Converting %s with PyTorch.", source)
    with in_torch("trace", source, {**request, "operations": list(OPERATIONS)}, checkpoint) as (graph, arrays):
        return converted(graph, arrays, source)


@contextlib.contextmanager
def in_torch(
    job: str, source: object, request: Mapping[str, Any], given: Mapping[str, np.ndarray] = {}
) -> Iterator[tuple[dict[str, Any], Mapping[str, np.ndarray]]]:
    """The JSON and the arrays that one of the jobs in _in_torch/__main__.py gives."""
    with _scratch_folder() as folder:
        (folder / "request.json").write_text(json.dumps({**request, "job": job}), encoding="utf-8")
        np.savez(folder / "given.npz", np.array(list(given), str), *given.values())
        _run(folder, source)
        with np.load(folder / "result.npz") as arrays:
            yield json.loads((folder / "result.json").read_bytes()), arrays


@contextlib.contextmanager
def _scratch_folder() -> Iterator[Path]:
    try:
        with tempfile.TemporaryDirectory(prefix="stillhouse-") as scratch:
            yield Path(scratch)
    except OSError as error:
        raise StillhouseError(
            f"cannot write to {tempfile.gettempdir()}: {error.strerror or error}. Free some space, or set TMPDIR."
        ) from None


def _run(folder: Path, source: object) -> None:
    words = [torch_python(), "-P", "-c", _START, str(Path(__file__).parent), str(folder)]
    # Unfused, timm's attention is plain products, which broadcast a mask without copying it for each image.
    variables = os.environ | {"HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": "", "TIMM_FUSED_ATTN": "0"}
    try:
        done = subprocess.run(words, env=variables, stdin=subprocess.DEVNULL, capture_output=True, errors="replace")
    except OSError as error:
        raise InputError(f"cannot start {words[0]}: {error.strerror}. {SETUP}") from None
    if done.returncode == REFUSED and (refusal := folder / "refusal.txt").is_file():
        raise InputError(f"{source} {refusal.read_text(encoding='utf-8')}")
    if done.returncode:
        cause = done.stderr.strip().rpartition("\n")[2] or f"status {done.returncode}"
        if done.returncode == CANNOT_WRITE:
            raise OSError(cause)
        remedy = SETUP if cause.startswith(("ModuleNotFoundError", "ImportError")) else "Check the model's code."
        raise InputError(f"reading {source} failed in {words[0]} ({cause}). {remedy}")
