"""Does the job in a folder's request.json, and adds its results there, or refusal.txt."""

import errno
import json
import sys
from pathlib import Path
from typing import Any

import numpy as np

from .definitions import from_checkpoint
from .errors import CANNOT_WRITE, REFUSED, RefusalError
from .hub import from_folder
from .originals import from_export, write_state_dict
from .prompts import embedded
from .tracing import trace


def run(job: str, request: dict[str, Any], given: dict[str, np.ndarray]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The result's JSON and its arrays."""
    if job == "embed":
        return {}, {"vectors": embedded(**request)}
    if job == "write":
        return write_state_dict(given, **request), {}
    operations = request.pop("operations")
    if "folder" in request:
        return trace(from_folder(**request), operations)
    return trace((from_export if "original" in request else from_checkpoint)(given, **request), operations)


def main(folder: Path) -> None:
    request = json.loads((folder / "request.json").read_text(encoding="utf-8"))
    with np.load(folder / "given.npz") as stored:
        names, *values = stored.values()
    result, arrays = run(request.pop("job"), request, dict(zip(names.tolist(), values, strict=True)))
    np.savez(folder / "result.npz", **arrays)
    (folder / "result.json").write_text(json.dumps(result), encoding="utf-8")


if __name__ == "__main__":
    scratch = Path(sys.argv[1])
    try:
        main(scratch)
    except RefusalError as error:
        (scratch / "refusal.txt").write_text(str(error), encoding="utf-8")
        sys.exit(REFUSED)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        print(error.strerror, file=sys.stderr)
        sys.exit(CANNOT_WRITE)
