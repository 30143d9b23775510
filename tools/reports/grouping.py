"""Which runs are seeds of one arm: those whose identities differ in the seed alone."""

import collections
from collections.abc import Collection
from pathlib import Path
from typing import Any

from framework import InputError, RunFolder, digest

OF_THE_SEED = ("the initial state", "the order of the examples")
Records = dict[RunFolder, dict[str, Any]]


def read_identity(folder: RunFolder) -> dict[str, Any]:
    folder.config()  # Refuses a format that this release does not know.
    record = folder.identity()
    if not isinstance(record["settings"].get("seed"), int):
        raise InputError(f"{folder.identity_file} has no seed, so it is damaged. Restore it from a copy.")
    return record


def inputs_of(records: Records) -> dict[RunFolder, dict[str, str]]:
    """Each run's fingerprints, without what follows the seed."""
    seeds, found = collections.defaultdict[object, set[int]](set), {}

    def seeds_with(record: dict[str, Any], name: str) -> set[int]:
        return seeds[digest(record["settings"] | {"seed": None}), name, record["fingerprints"][name]]

    for record in records.values():
        for name in record["fingerprints"]:
            seeds_with(record, name).add(record["settings"]["seed"])
    for folder, record in records.items():
        # A network that several seeds share is a fixed input, even for the seed that it was trained with.
        own = {
            name: each for name, each in _lineage(folder, record, records).items() if len(seeds_with(record, name)) == 1
        }
        found[folder] = _without_the_seeds_labels(record) | own
    return found


def _without_the_seeds_labels(record: dict[str, Any]) -> dict[str, str]:
    settings = record["settings"]
    labels_follow = (settings.get("labels_per_class") or settings.get("label_noise")) and settings["label_seed"] is None
    return record["fingerprints"] | ({"teacher_order": ""} if labels_follow else {})


def _lineage(folder: RunFolder, record: dict[str, Any], known: Records) -> dict[str, str]:
    """For an `init_from` or a teacher that comes from runs with this run's own seed, a digest of those runs' arms."""
    config, found = folder.config(), {}
    sources = {"init_from": [config.get("init_from")], "teacher": (config.get("teacher") or {}).get("sources") or [""]}
    for name, paths in sources.items():
        arms = [
            _arm_at(Path(path), record["settings"]["seed"], known) if path and "://" not in path else None
            for path in paths
        ]
        if record["fingerprints"].get(name) and all(arms):
            found[name] = digest(arms)
    return found


def _arm_at(path: Path, seed: int, known: Records) -> str | None:
    """`path` is a run's folder, or a file in it."""
    for place in (path, *path.parents[:2]):
        # The runs may have been moved together, in which case the end of the path still names the folder.
        moved = [each for each in known if each.path.resolve().parts[-2:] == place.parts[-2:]]
        folder = moved[0] if len(moved) == 1 and not place.exists() else RunFolder(place)
        if folder.config_file.is_file() and folder.identity_file.is_file():
            if (record := read_identity(folder))["settings"]["seed"] != seed:
                return None
            others = {each: own for each, own in known.items() if each != folder}
            inputs = _without_the_seeds_labels(record) | _lineage(folder, record, others)
            return digest(_alike(record, inputs), str(path.relative_to(place)))
    return None


def _alike(record: dict[str, Any], inputs: dict[str, str]) -> str:
    operations = {part: own for part, (own, _, _) in record["code"].items()}
    accepted = [each["changed"] for each in record["accepted_code_changes"] if not each["step"]]
    return digest(record["settings"] | {"seed": None}, inputs, operations, accepted)


def keys_of_arms(records: Records, inputs: dict[RunFolder, dict[str, str]]) -> dict[RunFolder, str]:
    """An arm's runs have the same settings, inputs and operations, and the same tables unless those follow the seed."""
    alike: dict[str, Records] = collections.defaultdict(dict)
    for folder, record in records.items():
        alike[_alike(record, inputs[folder])][folder] = record
    keys = {}
    for key, runs in alike.items():
        fixed = [part for part in sorted(next(iter(runs.values()))["code"]) if not _follows_seed(part, runs.values())]
        for folder, record in runs.items():
            keys[folder] = digest(key, [_tables(record, part) for part in fixed])
    return keys


def _follows_seed(part: str, records: Collection[dict[str, Any]]) -> bool:
    """Whether this part's tables, such as its random keys or initial weights, differ only because the seeds do."""
    is_given = part == "the initial state" and all(
        each["settings"].get("model.name") == "in_memory" for each in records
    )
    if part.endswith(OF_THE_SEED) and not is_given:
        return True
    pairs = {(record["settings"]["seed"], _tables(record, part)) for record in records}
    seeds, tables = map(set, zip(*pairs, strict=True))
    has_floats = any(floats for _, _, floats in (record["code"][part] for record in records))
    may_be_edited = has_floats and len({digest(record["files"]) for record in records}) > 1
    return len(pairs) == len(seeds) == len(tables) and not may_be_edited


def _tables(record: dict[str, Any], part: str) -> str:
    """To a few digits, since processors round tables of floats differently."""
    _, integers, floats = record["code"][part]
    return digest(integers, [f"{projection / (norm or 1):z.3f} {norm:.3g}" for norm, projection in floats])
