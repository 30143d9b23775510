"""Finding the TFRecord shards of each split."""

import collections
import re
from pathlib import Path

from framework import InputError

SPLITS = {"train": ("train", "training"), "test": ("validation", "val", "valid", "eval", "test")}
SEARCH_DEPTH = 3

_NAME = re.compile(
    rf"(?P<before>(?:.*?[-_.])??(?P<split>{'|'.join(SPLITS['train'] + SPLITS['test'])})(?:\.[a-z_]+)?)"
    r"(?:(?P<dash>[-_.])(?P<number>\d+)(?P<of>-of-(?P<total>\d+))?)?(?P<after>\.tfrec(?:ords?)?)?"
)


def find_shards(root: Path) -> dict[str, list[Path]]:
    """The shards of "train" and "test", from the shallowest level of `root` that has each."""
    if not root.is_dir():
        raise InputError(f"dataset.data_dir is {root}, which is not a folder. Point it at the shards' folder.")
    found: dict[str, list[Path]] = {}
    folders = [root]
    for _ in range(SEARCH_DEPTH):
        entries = [entry for folder in folders for entry in _visible_entries(folder)]
        matches = [(entry, match) for entry in entries if (match := _shard_name(entry))]
        for split, names in SPLITS.items():
            # TFDS's ImageNet has an unlabelled `test` beside `validation`, so the order of the names matters.
            name = next((name for name in names if any(match["split"] == name for _, match in matches)), None)
            if name and split not in found:
                found[split] = _one_series([(entry, match) for entry, match in matches if match["split"] == name])
        if len(found) == len(SPLITS):
            return found
        folders = [entry for entry in entries if entry.is_dir()]
    missing = "validation" if "train" in found else "train"
    raise InputError(
        f"{root} has no {missing} shards, such as {missing}-00000-of-00128. Point dataset.data_dir at the shards' "
        "folder, or use dataset.name=image_folder for image files."
    )


def _visible_entries(folder: Path) -> list[Path]:
    try:
        return sorted(entry for entry in folder.iterdir() if not entry.name.startswith("."))
    except PermissionError:  # Such as lost+found.
        return []


def _shard_name(path: Path) -> re.Match[str] | None:
    match = _NAME.fullmatch(path.name)
    is_shard = match and (match["total"] or re.search(r"\.(tfrec|array_record)", path.name)) and not path.is_dir()
    return match if is_shard else None


def _one_series(shards: list[tuple[Path, re.Match[str]]]) -> list[Path]:
    series = collections.defaultdict(list)
    for path, match in shards:
        series[path.parent, match["before"], match["total"]].append((int(match["number"] or 0), path))
    if len(series) > 1:
        examples = " and ".join(str(members[0][1]) for members in series.values())
        raise InputError(f"there are several series of shards: {examples}. Point dataset.data_dir at one alone.")
    path, match = shards[0]
    if "array_record" in path.name:
        raise InputError(f"{path} is an ArrayRecord file, which is not supported. Prepare the data as tfrecord.")
    numbered = dict(next(iter(series.values())))
    if match["total"]:
        total = int(match["total"])
        first = 1 if total in numbered and 0 not in numbered else 0
        if (gap := next((n for n in range(first, first + total) if n not in numbered), None)) is not None:
            name = f"{match['before']}{match['dash']}{gap:0{len(match['number'])}d}{match['of']}{match['after'] or ''}"
            raise InputError(f"the shard {path.with_name(name)} is missing. Copy it there.")
    return [numbered[number] for number in sorted(numbered)]
