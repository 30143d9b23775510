"""The arms of a report: found, named, reduced to their best settings, and chosen."""

import collections
import os
import re
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from framework import InputError, RunFolder, digest, log
from framework.internal import suggest

from ..sweeps.scores import ranking_evaluation, validates, validation_score
from .finding import Found, find_runs
from .grouping import inputs_of, keys_of_arms, read_identity

MARKS = {
    "code changed": "A run marked 'code changed' was resumed with --accept_code_change.",
    "trained wrongly": "A run marked 'trained wrongly' misread a stored network under an earlier release.",
}
# These mostly follow from settings, which name an arm better.
_DERIVED = ("rows", "class_names", "layer_names", "initializers", "frozen_layers", "teacher_order")


@dataclass
class Arm:
    # Settings and fingerprints; empty for an arm of a sweep of which no run has started.
    identity: dict[str, Any]
    name: str = ""
    # What sets it apart from the other arms, each as KEY=VALUE.
    differences: list[str] = field(default_factory=list)
    finished: dict[int, RunFolder] = field(default_factory=dict)
    # A digest of all that its runs have in common, their code included.
    key: str = ""
    # The digests of its plugins' files.
    files: dict[str, str] = field(default_factory=dict)
    # The state of each run that has no result.
    others: list[str] = field(default_factory=list)
    # What a reader must know of its runs, once for each run that it holds for.
    marks: list[str] = field(default_factory=list)
    # The first of its runs.
    origin: Found | None = None
    folders: list[Path] = field(default_factory=list)
    # If it is the best of several settings: its own, each as KEY=VALUE, and how many were tried.
    setting: list[str] = field(default_factory=list)
    trials: int | None = None


def collect_searches(roots: list[Path]) -> list[RunFolder]:
    return [run.folder for run in find_runs(roots) if run.folder.is_search]


def collect_arms(roots: list[Path], best_over: Sequence[str] = ()) -> list[Arm]:
    """Of arms that differ only in what a sweep has tuned, or in the keys `best_over`, only the best is kept."""
    found = [run for run in find_runs(roots) if not run.folder.is_search]
    records = {run.folder: read_identity(run.folder) for run in found if run.folder.config_file.is_file()}
    inputs = inputs_of(records)
    keys, by_key = keys_of_arms(records, inputs), dict[str, Arm]()
    for run in (run for run in found if run.folder in records):
        folder, record = run.folder, records[run.folder]
        identity = record["settings"] | {what: f"#{value[:8]}" for what, value in inputs[folder].items() if value}
        # Each search keeps its own trials, even those that another has made too.
        seed, key = identity.pop("seed"), digest(keys[folder], str(run.sweep), run.arm) if run.setting else keys[folder]
        arm = by_key.setdefault(key, Arm(identity, key=key, files=record["files"]))
        if not arm.name:
            arm.name, arm.origin = run.arm, run
        arm.marks += marks_of(record)
        arm.folders.append(folder.path)
        if run.state != "finished":
            arm.others.append(run.state)
        elif arm.finished.setdefault(seed, folder) != folder:
            log.warning("%s repeats %s with the same seed, so it is left out.", folder.path, arm.finished[seed].path)
    arms = list(by_key.values())
    for run in (run for run in found if run.folder not in records):
        same = [arm for arm in arms if arm.origin and (arm.name, arm.origin.setting) == (run.arm, run.setting)]
        if not same:
            arms.append(Arm({}, run.arm, origin=run))
        (same or arms[-1:])[0].others.append(run.state)
    arms = _best_over(best_over, _best_of_tuned(arms))
    _name(arms, roots)
    return arms


def choose_baseline(arms: list[Arm], wanted: str | None) -> Arm:
    """By default the first arm that has a result."""
    if wanted is None:
        return next((arm for arm in arms if arm.finished), arms[0])
    return _matching(arms, wanted, "--baseline")


def chosen_rows(arms: list[Arm], rows: Sequence[str]) -> list[tuple[Arm, str]]:
    """Each of `rows` is an arm, and optionally " as " and a new name."""
    chosen = []
    for row in rows:
        wanted, _, name = (row, "", "") if any(arm.name == row for arm in arms) else row.partition(" as ")
        arm = _matching(arms, wanted.strip(), "--row")
        chosen.append((arm, name.strip() or arm.name))
    if len({id(arm) for arm, _ in chosen}) < len(chosen):
        raise InputError("--row names an arm twice. Give each once.")
    return chosen


def _matching(arms: list[Arm], wanted: str, flag: str) -> Arm:
    parts = set(wanted.lower().split())
    matches = [arm for arm in arms if arm.name == wanted] or [
        arm for arm in arms if parts <= {text.lower() for text in arm.differences}
    ]
    if len(matches) != 1:
        raise InputError(f"{flag}={wanted} fits {len(matches)} arms. {suggest(wanted, (arm.name for arm in arms))}")
    return matches[0]


def marks_of(record: dict[str, Any]) -> list[str]:
    return ["code changed"] * bool(record["accepted_code_changes"]) + ["trained wrongly"] * bool(record["flaws"])


def _best_of_tuned(arms: list[Arm]) -> list[Arm]:
    groups = collections.defaultdict[object, list[Arm]](list)
    for arm in arms:
        assert arm.origin
        arm.setting = list(map("=".join, arm.origin.setting))
        groups[(arm.origin.sweep, arm.name) if arm.setting else id(arm)].append(arm)
    return [_best(group) if group[0].setting else group[0] for group in groups.values()]


def _best_over(keys: Sequence[str], arms: list[Arm]) -> list[Arm]:
    known = {key for arm in arms for key in arm.identity}
    if unknown := [key for key in keys if key not in known]:
        raise InputError(f"--best_over: no run has the setting {unknown[0]}. {suggest(unknown[0], known)}")
    groups = collections.defaultdict[object, list[Arm]](list)
    for arm in arms:
        own = [f"{key}={_as_text(arm.identity[key])}" for key in keys if key in arm.identity]
        arm.setting = list(dict.fromkeys([*own, *arm.setting]))
        arm.name = " ".join(part for part in arm.name.split(" ") if part.partition("=")[0] not in keys)
        groups[digest({key: each for key, each in arm.identity.items() if key not in keys}) if own else id(arm)].append(
            arm
        )
    return [_best(group) if isinstance(key, str) else group[0] for key, group in groups.items()]


def _best(settings: list[Arm]) -> Arm:
    """By the validation scores of the seeds that all the finished settings have."""
    if len({tuple(arm.setting) for arm in settings}) < len(settings):
        raise InputError(
            "two arms have the same setting and different code or data, so none is the best. Report them apart."
        )
    finished, best = [arm for arm in settings if arm.finished], settings[0]
    if finished:
        seeds = set.intersection(*(set(arm.finished) for arm in finished))
        evaluations = {arm.key: [ranking_evaluation(arm.finished[seed]) for seed in seeds] for arm in finished}
        if not seeds or not all(validates(each) for own in evaluations.values() for each in own):
            raise InputError(
                "the best setting is chosen on the validation split, never on the test split, so all settings need one "
                "and a seed in common. Train them with --config.holdout=0.1."
            )
        best = max(finished, key=lambda arm: statistics.mean(map(validation_score, evaluations[arm.key])))
    best.trials = sum(arm.trials or 1 for arm in settings if arm.identity)
    return best


def _name_of_folders(folders: list[Path], roots: list[Path]) -> str:
    """What their paths below the roots have in common, without a seed's number or a default folder's hash."""
    top = Path(os.path.commonpath([root.absolute() for root in roots]))
    top = top.parent if any(folder.absolute() == top for folder in folders) else top
    paths = [re.sub(r"-[0-9a-f]{8}$", "", str(folder.absolute().relative_to(top))) for folder in folders]
    shared = os.path.commonprefix(paths)  # noqa: RUF071
    return re.sub(r"[/_.=-]*(seed[_=-]?\d*)?$", "", re.sub(r"\d+$", "", shared) if len(set(paths)) > 1 else shared)


def _name(arms: list[Arm], roots: list[Path]) -> None:
    started = [arm for arm in arms if arm.identity]
    for key in sorted({key for arm in started for key in arm.identity} - set(_DERIVED)):
        # An absent section is a difference. An absent option is not: its plugin's name already shows that.
        absence_counts = key == "init_from" or (key.endswith(".name") and key.count(".") == 1)
        holders = [arm for arm in started if absence_counts or key in arm.identity]
        values = [_as_text(arm.identity.get(key)) for arm in holders]
        if len(set(values)) > 1:
            for arm, value in zip(holders, values, strict=True):
                arm.differences.append(f"{key}={value}")
    _tell_code_apart(started)
    for arm in started:
        arm.name = arm.name or ("" if arm.origin and arm.origin.sweep else _name_of_folders(arm.folders, roots))
    sweeps = [(arm.name, arm.origin.sweep) for arm in arms if arm.origin and arm.origin.sweep]
    for arm in started:
        own = arm.origin and arm.origin.sweep
        if own and any(name == arm.name and sweep.name != own.name for name, sweep in sweeps):
            arm.name = f"{own.name}/{arm.name}"
    names = [arm.name for arm in arms]
    for arm in started:
        if not arm.name or names.count(arm.name) > 1:
            differences = [text for text in arm.differences if text not in arm.setting]
            arm.name = " ".join(filter(None, [arm.name, *differences])) or "all runs"
    # What is left is told apart by the whole identity.
    names = [arm.name for arm in arms]
    for arm in started:
        if names.count(arm.name) > 1:
            arm.name += f" #{arm.key[:6]}"


def _tell_code_apart(arms: list[Arm]) -> None:
    """Arms with other plugins have other files, which is no difference. Another version of one file is."""
    engines = {arm.files.get("framework") for arm in arms}  # Only runs of earlier releases have this entry.
    names = {name for arm in arms for name in arm.files}
    is_edited = any(len({arm.files[name] for arm in arms if name in arm.files}) > 1 for name in names)
    differ_in_code_alone = len({digest(arm.identity) for arm in arms}) < len(arms)
    if is_edited or len(engines) > 1 or differ_in_code_alone:
        for arm in arms:
            arm.differences.append(f"code=#{arm.key[:6]}")


def _as_text(value: Any) -> str:
    if isinstance(value, list):
        return f"({','.join(map(_as_text, value))})"
    return str(value).lower() if isinstance(value, bool | None) else str(value)
