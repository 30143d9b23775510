"""Finding the Parquet or tar files of each split."""

import collections
import contextlib
import itertools
import re
from pathlib import Path

import framework
from framework import InputError, internal

ENDINGS = (".parquet", ".tar", ".tar.gz", ".tgz")
# Such as train-00000-of-00002-5f3a.parquet or shard_7.tar.
FILE_NAME = re.compile(
    r"(?P<name>.*?)[-_.]?(?:(?<![v\d])(?P<number>\d+)(?:-of-(?P<total>\d+)[^.]*)?)?\.(parquet|tar|tar.gz|tgz)"
)
SPLIT = re.compile(r"(?<![a-z])(train|training|val|valid|validation|dev|test|testing|eval|evaluation)(?![a-z])")


def find_series(root: Path) -> dict[str, list[Path]]:
    """Each split's files, in order. A folder of image files has none, whatever else it keeps in archives."""
    found = [file for depth in range(3) for file in root.glob(f"{'*/' * depth}[!.]*") if file.name.endswith(ENDINGS)]
    tars, tables = ([file for file in found if (file.suffix == ".parquet") == is_table] for is_table in (False, True))
    # Tables beside tars only describe those, unless the tables alone are named as splits.
    named = [kind for kind in (tars, tables) if any(SPLIT.search(_name(file, root)) for file in kind)]
    files = named[0] if named else tars or tables
    paths = (
        (file for folder in root.glob("[Tt][Rr][Aa][Ii][Nn]*/") for file in folder.rglob("*"))
        if named
        else root.rglob("*")
    )
    images = (file for file in paths if internal.IMAGE_NAME.search(file.name))
    if not files or any(itertools.islice(images, 0 if named else len(files), None)):
        return {}
    if len(files) < len(found):
        framework.log.info(
            "Passing over %d other archive(s), such as %s.", len(found) - len(files), min({*found} - {*files})
        )
    groups = collections.defaultdict(list)
    for file in sorted(files, key=lambda file: (_number(file), file)):
        groups[_name(file, root)].append(file)
    for name, series in groups.items():
        _check_is_whole(name, series, {_number(file) for file in files if _name(file, root) != name}, root)
    splits = _by_split(groups)
    if not splits.keys() & {"train", "training"}:
        raise InputError(f"{root} has files of {sorted(splits)} only. Name the training ones train-NUMBER.")
    return splits


def _name(file: Path, root: Path) -> str:
    """Of its series: from its own name or else its folders', the first that tells a split."""
    names = [_parts(file)["name"].lower(), *(folder.lower() for folder in file.relative_to(root).parts[-2::-1])]
    telling = [name for name in names if name not in ("", "shard", "part", "data")]
    return next(filter(SPLIT.search, names), None) or next(iter(telling), "")


def _by_split(groups: dict[str, list[Path]]) -> dict[str, list[Path]]:
    """`imagenet1k-train` is `train`, unless another series claims that too. A lone series without a split trains."""
    words = {name: found[0] if (found := SPLIT.search(name)) else name for name in groups}
    if len(groups) == 1 and not SPLIT.search(min(groups)):
        return {"train": groups[min(groups)]}
    is_own = {name: word == name or [*words.values()].count(word) == 1 for name, word in words.items()}
    return {words[name] if is_own[name] else f"{name}_extra": groups[name] for name in groups}


def _check_is_whole(name: str, series: list[Path], other_numbers: set[int], root: Path) -> None:
    if len(folders := sorted({str(file.parent) for file in series})) > 1:
        raise InputError(f"{root} holds several datasets, in {' and '.join(folders)}. Point --data_dir at one.")
    remedy, totals = "Download the whole of it, and remove any other.", _stated_totals(series)
    if wrong := totals - {len(series)}:
        raise InputError(f"the series of {series[0]} has {len(series)} file(s), not {min(wrong)}. {remedy}")
    own = [_number(file) for file in series]
    if own[0] < 0 or (len(series) == 1 and re.match(r".*[A-Za-z]\d+\.", series[0].name)):  # Such as train2017.tar.
        return
    # The numbers start at 0 or 1 in every split, or go on after the training split's.
    goes_on = "train" not in name and own[0] - 1 in other_numbers and not other_numbers & set(own)
    first = own[0] if goes_on or (own[0] == 1 and 0 not in other_numbers) else 0
    if gaps := set(range(first, min(own[-1], first + len(own) + 1))) - set(own):
        raise InputError(f"the series of {series[0]} lacks the number {min(gaps)}. {remedy}")


def _stated_totals(series: list[Path]) -> set[int]:
    """In the files' names, in CLIP_benchmark's nshards.txt or in timm's _info.json."""
    totals, folder = {int(total) for file in series if (total := _parts(file)["total"])}, series[0].parent
    with contextlib.suppress(OSError, ValueError):
        totals.add(int((folder / "nshards.txt").read_text()))
    with contextlib.suppress(InputError, LookupError, TypeError, AttributeError):
        listed = (split["filenames"] for split in internal.read_json(folder / "_info.json")["splits"].values())
        totals |= {len(names) for names in listed if series[0].name in names}
    return totals


def _number(file: Path) -> int:
    return int(_parts(file)["number"] or -1)


def _parts(file: Path) -> re.Match[str]:
    match = FILE_NAME.fullmatch(file.name)
    assert match
    return match
