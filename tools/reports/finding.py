"""The runs below some folders."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from framework import InputError, RunFolder

from ..sweeps.manifest import Setting, read_manifest


class Found(NamedTuple):
    folder: RunFolder
    state: str
    # For a run of a sweep.
    arm: str = ""
    setting: Setting = ()
    sweep: Path | None = None


def find_runs(roots: list[Path]) -> list[Found]:
    found = {run.folder.path.resolve(): run for root in roots for run in _below(root)}
    if not found:
        raise InputError(f"there is no run in {', '.join(map(str, roots))}. Give run folders, or folders of them.")
    return list(found.values())


def _below(root: Path) -> Iterator[Found]:
    if not root.is_dir():
        raise InputError(f"{root} is not a folder. Give run folders, or folders of them.")
    planned, visited = set(), set()
    for current, subfolders, _ in os.walk(root, followlinks=True):
        folder = RunFolder(Path(current))
        is_run = folder.config_file.is_file() and folder.identity_file.is_file()
        subfolders[:] = [] if is_run or folder.path.resolve() in visited else sorted(subfolders)
        visited.add(folder.path.resolve())
        for run in read_manifest(folder.path):
            planned.add(run.folder)
            yield Found(run.folder, run.state(), run.arm, run.setting, folder.path)
        if is_run and folder not in planned:
            yield Found(folder, folder.status())
