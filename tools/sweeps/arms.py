"""From --vary and the experiment file's get_arms() to the arms of a sweep."""

import itertools
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

from framework import InputError, internal
from framework.internal import UnknownOptionError, config_from_flags, suggest

MAX_RUNS = 10_000

# An arm's name to its overrides.
Arms = dict[str, dict[str, str]]


def list_arms(spec: str, varied: list[str], only: list[str], overrides: dict[str, str]) -> Arms:
    axes = [_named_arms(spec, only), *map(_axis, varied)]
    if math.prod(map(len, axes)) > MAX_RUNS:
        raise InputError(f"the grid is above the limit of {MAX_RUNS:,} runs. Vary less.")
    grid = []
    for choice in itertools.product(*(axis.items() for axis in axes)):
        settings = [setting for _, own in choice for setting in own.items()] + list(overrides.items())
        keys = [key for key, _ in settings]
        if twice := next((key for key in keys if keys.count(key) > 1), None):
            raise InputError(f"{twice} is set twice, among the arms, --vary and --config.{twice}. Set it once.")
        grid.append(
            (choice, dict(settings), misplaced(spec, dict(settings), [key for _, own in choice[1:] for key in own]))
        )
    # A key that no arm has is a mistake, and stays in to be refused with the arm.
    mistakes = set.intersection(*({key for key, place in moved.items() if not place} for _, _, moved in grid))
    arms = {}
    for choice, values, moved in grid:
        places = {key: key if key in mistakes else moved.get(key, key) for key in values}
        names = [name for number, (name, own) in enumerate(choice) if not number or all(map(places.get, own))]
        arms[" ".join(filter(None, names)) or "default"] = {places[key]: values[key] for key in values if places[key]}
    return arms


def misplaced(spec: str, settings: dict[str, str], varied: list[str]) -> dict[str, str]:
    """For each varied key that is no option of this arm's plugin: the key in the plugin that it wraps, or else ""."""
    try:
        if varied:
            config_from_flags(spec, settings)
    except UnknownOptionError as error:
        if unknown := [key for key in varied if f"{key}.".startswith(f"{error.key}.")]:
            rest = {key: value for key, value in settings.items() if key not in unknown}
            others = misplaced(spec, rest, [key for key in varied if key in rest])
            config = config_from_flags(spec, {key: value for key, value in rest.items() if key not in others})
            return others | {key: _within_a_wrapper(config, key) for key in unknown}
    except InputError:
        pass  # It is reported with its arm's name, when the arms are validated.
    return {}


def _within_a_wrapper(config: Mapping[str, Any], key: str) -> str:
    section, _, option = key.rpartition(".")
    found = [each for each, _ in as_flags(config, "") if each.startswith(f"{section}.") and each.endswith(f".{option}")]
    if len(found) > 1:
        raise InputError(f"{key} could mean {' or '.join(found)}. Name the arms in get_arms().")
    return found[0] if found else ""


def split_values(text: str) -> list[str]:
    """A comma parts values unless a closing bracket follows before any opening one."""
    return [value.strip() for value in re.split(r",(?![^(\[]*[)\]])", text)]


def _axis(flag: str) -> Arms:
    key, _, text = flag.removeprefix("config.").partition("=")
    values = split_values(text)
    if not key or not text or len(set(values)) < len(values):
        raise InputError(f"--vary={flag} needs a key and distinct values. Write it like --vary=loss.mask=true,false.")
    if key == "seed":
        raise InputError("seeds are repeats of an arm, not arms. Use --seeds=N, and --config.seed for the first.")
    return {f"{key}={value}": {key: value} for value in values}


def _named_arms(spec: str, only: list[str]) -> Arms:
    file = internal.ExperimentFile.find(spec)
    named = (file.arms() if file.path.suffix == ".py" else None) or {}
    if not isinstance(named, Mapping) or not all(hasattr(arm, "items") for arm in named.values()):
        raise InputError(f'get_arms() of {file.path} must return a dict like {{"sam": {{"optimizer.name": "sam"}}}}.')
    arms = {str(name): dict(as_flags(arm, "")) for name, arm in named.items()}
    for name in only:
        if name not in arms:
            raise InputError(f"{file.path} has no arm '{name}'. {suggest(name, arms)}")
    return {name: arms[name] for name in only or arms} or {"": {}}


def as_flags(settings: Any, prefix: str) -> Iterator[tuple[str, str]]:
    for key, value in settings.items():
        if hasattr(value, "items"):
            yield from as_flags(value, f"{prefix}{key}.")
        elif isinstance(value, list | tuple):
            yield prefix + key, f"({','.join(map(str, value))})"
        else:
            yield prefix + key, "none" if value is None else str(value)
