"""A script for PyTorch's own Python: given FILE and OUTPUT, it writes a state dict as a .npz, or prints why not."""

import sys
from collections.abc import Mapping
from typing import Any

REFUSED = 2


class RefusalError(Exception):
    """Its text follows the file's name."""


def state_dict(path: str) -> dict[str, Any]:
    import torch

    if torch.__version__ < "2.6":
        raise RefusalError(f"could run code in PyTorch {torch.__version__}. Install 2.6 or later.")
    try:
        stored = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # The unpickler passes on whatever a damaged file makes it raise.
        raise RefusalError(
            "is truncated, or holds more than weights, such as a whole model, which would run code "
            f"({type(error).__name__}). Where it was made, write torch.save(model.state_dict(), FILE)."
        ) from None
    for key in ("state_dict", "model"):
        if isinstance(stored, Mapping) and isinstance(stored.get(key), Mapping):
            stored = stored[key]
    if not isinstance(stored, Mapping) or not all(torch.is_tensor(value) for value in stored.values()):
        found = f"the keys {', '.join(map(str, list(stored)[:6]))}" if isinstance(stored, Mapping) else type(stored)
        raise RefusalError(
            f"holds {found}, but no state dict, bare or under 'model' or 'state_dict'. "
            "Write torch.save(model.state_dict(), FILE)."
        )
    try:
        return {
            str(key): (value.detach().float() if value.is_floating_point() else value).numpy()
            for key, value in stored.items()
        }
    except (TypeError, RuntimeError):
        raise RefusalError("holds quantised or sparse weights. Give the network in plain floats.") from None


if __name__ == "__main__":
    try:
        import numpy as np

        arrays = state_dict(sys.argv[1])
        np.savez(sys.argv[2], np.array(list(arrays)), *arrays.values())
    except (RefusalError, ImportError) as error:
        print(error)
        sys.exit(REFUSED if isinstance(error, RefusalError) else 1)
