"""Finding one network's arrays among all that a checkpoint holds. Both Pythons use this file.

A checkpoint is a flat dict. Each key that an array was nested under ends in a slash, as in `model/module.fc.weight`.
"""

import re
from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np

from .errors import RefusalError

State = Mapping[str, np.ndarray]

_AVERAGE = re.compile(r"(?<![a-z])(ema|swa|avg|averaged?|shadow)(?![a-z])")


class Found(NamedTuple):
    state: dict[str, np.ndarray]
    # What to tell the user about the choice, if there was one.
    note: str = ""
    # A refusal, should the network turn out to have no head.
    if_headless: str = ""


def plain(key: str) -> str:
    """Without what DataParallel and torch.compile add to a name."""
    return re.sub(r"(?<![^./])((module|_orig_mod)\.)+", "", key)


def find_state(checkpoint: State, telling: Collection[str], prefix: str | None) -> Found:
    """The arrays under the prefix that has most of the `telling` keys, or under the one that the user gave."""
    arrays = {plain(key): array for key, array in checkpoint.items() if array.dtype.kind == "f" or array.ndim}
    if prefix is not None:
        starts = [plain(prefix + end) for end in ([""] if prefix[-1:] in "./" else ["/", ".", ""])]
        if not (state := next(filter(None, (_under(arrays, start) for start in starts)), None)):
            raise RefusalError(f"has no key that starts with '{prefix}'. {first_keys(arrays)}")
        return Found(state)
    starts = [key[: cut.end()] for key in arrays for cut in re.finditer(r"^|[./]", key) if key[cut.end() :] in telling]
    counts = {start: starts.count(start) for start in dict.fromkeys(starts)}
    copies = [start for start, count in counts.items() if count == max(counts.values())]
    if not copies:
        return Found(arrays)
    chosen, *others = sorted(copies, key=lambda start: -_averages(start))
    if others and _averages(chosen) == _averages(others[0]):
        raise RefusalError(f"holds several such networks, under {', '.join(copies)}. Choose one with --prefix.")
    if others and "ema_state_dict/steps" in checkpoint:  # mmengine swaps the two when it saves them.
        chosen, others = others[0], [chosen]
    beside = ""
    wrapper = chosen[: chosen.rfind("/") + 1]
    for key in (key for key, array in arrays.items() if array.ndim and not key.startswith(tuple(filter(None, copies)))):
        if _averages(key[: key.find(".") + 1] if "/" not in key else key[: key.rfind("/")]) > _averages(chosen):
            raise RefusalError(
                f"also holds averaged weights, such as {key}, which are not a whole state dict. Load them into the "
                f"model and save that, or take the raw weights with --prefix='{chosen}'."
            )
        if wrapper not in copies and key.startswith(wrapper) and "/" not in key[len(wrapper) :]:
            raise RefusalError(
                f"has {key} beside the network under {chosen}, so that may be only a part of the model. Give the "
                f"whole as --architecture=FILE.py:FUNCTION, or take that part with --prefix='{chosen}'."
            )
        if key.endswith("weight") and arrays[key].ndim == 2 and key[: key.rfind("/") + 1] != wrapper:
            beside = (
                f"has {key} beside the network under {chosen}, which may be its head. Give the whole as "
                f"--architecture=FILE.py:FUNCTION, or take the network without a head with --prefix='{chosen}'."
            )
    state = _under({key: array for key, array in arrays.items() if not key.startswith(_within(chosen, others))}, chosen)
    note = f"holds raw and averaged weights. The averaged ones, under {chosen}, are taken."
    return Found(state, note if others else "", beside)


def with_plain_head(state: State, head: str) -> dict[str, np.ndarray]:
    """A Sequential around a single linear layer, as with dropout before it, computes what that layer does."""
    inner = {match[1] for key in state if (match := re.fullmatch(rf"({re.escape(head)}\.\d+)\.\w+", key))}
    if len(inner) > 1 or any(np.ndim(state.get(f"{name}.weight", 0)) != 2 for name in inner):
        raise RefusalError(
            f"has a head of several layers ({', '.join(sorted(inner))}), and the weights do not show what lies between "
            "them. Give the network's definition as --architecture=FILE.py:FUNCTION."
        )
    return {re.sub(rf"^{re.escape(head)}\.\d+\.", f"{head}.", key): array for key, array in state.items()}


def first_keys(state: State) -> str:
    return f"Its first keys are {', '.join(list(state)[:6]) or 'missing'}."


def _under(arrays: State, prefix: str) -> dict[str, np.ndarray]:
    cut = len(prefix)
    return {key[cut:]: array for key, array in arrays.items() if key.startswith(prefix) and "/" not in key[cut:]}


def _within(prefix: str, others: list[str]) -> tuple[str, ...]:
    return tuple(other for other in others if other.startswith(prefix))


def _averages(name: str) -> int:
    return len(_AVERAGE.findall(name.lower()))
