"""Finding the Parquet or tar files of each split."""

import collections
import itertools
import re
from pathlib import Path

import framework
from framework import InputError

ENDINGS = (".parquet", ".tar", ".tar.gz", ".tgz")
# Such as train-00000-of-00002-5f3a.parquet or shard_7.tar.
FILE_NAME = re.compile(
    r"(?P<name>.*?)[-_.]?(?:(?<![v\d])(?P<number>\d+)(?:-of-(?P<total>\d+)[^.]*)?)?\.(parquet|tar|tar.gz|tgz)"
)
SPLIT = re.compile(r"(?<![a-z])(train|training|val|valid|validation|dev|test|testing|eval|evaluation)(?![a-z])")


def find_series(root: Path) -> dict[str, list[Path]]:
    """Each split's files, in order. A folder of image files has none, whatever else it keeps in archives."""
    levels = ([*root.glob(f"{'*/' * depth}[!.]*")] for depth in range(3))
    found = ([file for file in level if file.name.endswith(ending)] for level in levels for ending in ENDINGS)
    files = next(filter(None, found), [])
    images = (file for file in root.rglob("*") if framework.IMAGE_NAME.search(file.name))
    if not files or any(itertools.islice(images, len(files), None)):
        return {}
    groups = collections.defaultdict(list)
    for file in sorted(files, key=lambda file: (_number(file), file)):
        names = [_parts(file)["name"].lower(), *(folder.lower() for folder in file.relative_to(root).parts[-2::-1])]
        telling = [name for name in names if name not in ("", "shard", "part", "data")]
        groups[next(filter(SPLIT.search, names), None) or next(iter(telling), "")].append(file)
    numbers = {_number(file) for file in files}
    for series in groups.values():
        _check_is_whole(series, numbers, root)
    splits = _by_split(groups)
    if not splits.keys() & {"train", "training"}:
        raise InputError(f"{root} has files of {sorted(splits)} only. Name the training ones train-NUMBER.")
    return splits


def _by_split(groups: dict[str, list[Path]]) -> dict[str, list[Path]]:
    """`imagenet1k-train` is `train`, unless another series claims that too. A lone series without a split trains."""
    words = {name: found[0] if (found := SPLIT.search(name)) else name for name in groups}
    if len(groups) == 1 and not SPLIT.search(min(groups)):
        return {"train": groups[min(groups)]}
    return {word if [*words.values()].count(word) == 1 else name: groups[name] for name, word in words.items()}


def _check_is_whole(series: list[Path], all_numbers: set[int], root: Path) -> None:
    if len(folders := sorted({str(file.parent) for file in series})) > 1:
        raise InputError(f"{root} holds several datasets, in {' and '.join(folders)}. Point --data_dir at one.")
    remedy = "Download the whole of it, and remove any other."
    if wrong := {int(_parts(file)["total"] or len(series)) for file in series} - {len(series)}:
        raise InputError(f"the series of {series[0]} has {len(series)} file(s), not {min(wrong)}. {remedy}")
    # The numbers start at 0 or 1 in every split, or go on from one split to the next.
    own = [_number(file) for file in series]
    starts_right = own[0] <= (0 not in all_numbers) or (own[0] - 1 in all_numbers and own[0] > 1)
    if _parts(series[0])["number"] and (gaps := set(range(own[0] if starts_right else 0, own[-1])) - set(own)):
        raise InputError(f"the series of {series[0]} lacks the number {min(gaps)}. {remedy}")


def _number(file: Path) -> int:
    return int(_parts(file)["number"] or -1)


def _parts(file: Path) -> re.Match[str]:
    match = FILE_NAME.fullmatch(file.name)
    assert match
    return match
