"""Finding the TFRecord shards of each split."""

import collections
import re
from pathlib import Path

from framework import InputError

from ._roles import SPLIT_NAMES, TRAINING_NAMES, refuse_archives

SEARCH_DEPTH = 3

_NAME = re.compile(
    rf"(?P<before>(?:.*?[-_.])??(?P<split>(?i:{'|'.join(SPLIT_NAMES)}))(?:\.[a-z_]+)?)"
    r"(?:(?P<dash>[-_.])(?P<number>\d+)(?P<of>-of-(?P<total>\d+))?)?(?P<after>\.tfrec(?:ords?)?)?"
)


class Shards:
    """The splits in or below a folder, each from the shallowest level that has it."""

    def __init__(self, root: Path) -> None:
        if not root.is_dir():
            raise InputError(f"dataset.data_dir is {root}, which is not a folder. Point it at the shards' folder.")
        self._root, folders = root, [root]
        self.found: dict[str, list[tuple[Path, re.Match[str]]]] = {}
        for _ in range(SEARCH_DEPTH):
            entries = sorted(entry for folder in folders for entry in folder.glob("[!.]*"))
            level = collections.defaultdict(list)
            for entry in entries:
                if match := _shard_name(entry):
                    level[match["split"].lower()].append((entry, match))
            self.found = dict(level) | self.found
            if self.found.keys() & TRAINING_NAMES and self.found.keys() - TRAINING_NAMES:
                break
            folders = [entry for entry in entries if entry.is_dir()]

    def training(self) -> list[Path]:
        if name := next((name for name in TRAINING_NAMES if name in self.found), None):
            return self.named(name)
        refuse_archives(self._root)
        raise InputError(
            f"{self._root} has no train shards, such as train-00000-of-00128. Point dataset.data_dir at the shards' "
            "folder, or use dataset.name=image_folder for image files."
        )

    def named(self, name: str) -> list[Path]:
        if name.lower() not in self.found:
            raise InputError(f"{self._root} has no {name} shards. Choose among its splits, {sorted(self.found)}.")
        return _one_series(self.found[name.lower()])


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
    total = int(match["total"] or max(len(numbered), max(numbered)))
    first = int(0 not in numbered and (total in numbered or not match["total"]))
    for gap in (number for number in range(first, first + total) if number not in numbered):
        number = f"{match['dash']}{gap:0{len(match['number'])}d}{match['of'] or ''}{match['after'] or ''}"
        raise InputError(f"the shard {path.with_name(match['before'] + number)} is missing. Copy it there.")
    return [numbered[number] for number in sorted(numbered)]
