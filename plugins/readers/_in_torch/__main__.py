"""Given a folder with a request.json, it adds graph.json and graph.npz, or refusal.txt."""

import errno
import json
import sys
from pathlib import Path

import numpy as np

from .definitions import from_checkpoint
from .errors import CANNOT_WRITE, REFUSED, RefusalError
from .hub import from_folder
from .tracing import trace


def main(folder: Path) -> None:
    request = json.loads((folder / "request.json").read_text(encoding="utf-8"))
    if "architecture" in request:
        with np.load(folder / "checkpoint.npz") as stored:
            names, *values = stored.values()
        network = from_checkpoint(dict(zip(names.tolist(), values, strict=True)), **request)
    else:
        network = from_folder(**request)
    graph, arrays = trace(network)
    np.savez(folder / "graph.npz", **arrays)
    (folder / "graph.json").write_text(json.dumps(graph), encoding="utf-8")


if __name__ == "__main__":
    given = Path(sys.argv[1])
    try:
        main(given)
    except RefusalError as error:
        (given / "refusal.txt").write_text(str(error), encoding="utf-8")
        sys.exit(REFUSED)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        print(error.strerror, file=sys.stderr)
        sys.exit(CANNOT_WRITE)
