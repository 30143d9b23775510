"""Labels that are text, and the ways in which they fail to be classes."""

import collections
import contextlib
import re
from collections.abc import Collection

from ..base.errors import InputError


def check_label_texts(names: Collection[str], source: object, joined_labels: bool = False) -> None:
    """Refuses a class in two spellings and, unless they are `joined_labels`, several labels to an image."""
    spellings = collections.defaultdict(list)
    for name in names:
        if "\n" in name:
            raise InputError(f"{source} has a label of several lines, {name[:60]!r}. Close its quotes.")
        # Single letters that differ in case are the classes of handwriting.
        meaning: object = " ".join(name.casefold().split()) if len(name) > 1 else name
        with contextlib.suppress(ValueError):
            meaning = float(name)
        spellings[meaning].append(name)
    if same := next((each for each in spellings.values() if len(each) > 1), None):
        raise InputError(
            f"{source} has the labels {same}. Spell one class in one way. If they are two, list all classes in "
            "class_names."
        )
    if not joined_labels and (lists := _lists_among(set(names))):
        raise InputError(
            f"{source} gives several labels to an image, such as '{min(lists)}', which is not supported. Give each "
            "image one class. If such a text is a class of its own, set joined_labels."
        )


def _lists_among(names: set[str]) -> set[str]:
    parts = {name: {*re.split(r"\s*[,;/&+]\s*", name)} - {name} for name in names}
    lists = {name for name in names if re.search(r"\w\s*\|\s*\w|^[\[({].*,.*[])}]$", name)}
    lists |= {name for name, own in parts.items() if own & names and (own <= names or re.search(r"\w[,;]\w", name))}
    # A name may have several words. But those are seldom classes too, as in "baseball bat", or combine so freely.
    words = {name: {*re.split(r"[\s,;]+", name)} for name in names}
    of_classes = {name for name, own in words.items() if name not in own and own <= names}
    is_free = len(names) > 2 * len(set().union(*words.values())) and len(set(map(len, words.values()))) > 2
    if is_free or 5 * len(of_classes) >= len(names):
        lists |= {name for name in names if len(words[name]) > 1 and (is_free or name in of_classes)}
    return lists
