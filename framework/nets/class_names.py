"""Which of a network's outputs stands for each of a dataset's classes."""

import re
from collections.abc import Sequence

from ..base.console import log
from ..base.errors import InputError
from ..base.torch import package_folder

IMAGENET_CLASSES = 1000
_WORDNET_ID = re.compile(r"n\d{8}(?!\d)")


def match_by_name(theirs: Sequence[str], count: int, ours: Sequence[str]) -> list[int] | None:
    """For each of `ours`, its place among a network's `count` classes. None if the names do not settle that."""
    if not is_named(theirs) and count == IMAGENET_CLASSES > len(ours) and all(map(_WORDNET_ID.match, ours)):
        theirs = imagenet_names()
        if not theirs:
            raise InputError(
                "the dataset's classes are WordNet ids, and finding them among ImageNet's 1,000 needs timm's list. "
                "Run: pip install --no-deps timm. Or list the classes' numbers in teacher.classes."
            )
    if not is_named(theirs):
        return None
    for spelling in (str, _plain, lambda name: _plain(_WORDNET_ID.sub("", name) or name)):
        known, wanted = ([spelling(name) for name in names] for names in (theirs, ours))
        places = {name: place for place, name in enumerate(known)}
        repeated = {name for place, name in enumerate(known) if places[name] != place}
        if len(set(wanted)) == len(wanted) and all(name in places and name not in repeated for name in wanted):
            return [places[name] for name in wanted]
    return None


def conflict(theirs: Sequence[str], ours: Sequence[str]) -> str | None:
    """Why the classes cannot be taken in the order in which they stand."""
    # Folders 1, 2, 3 against 0, 1, 2 may be the same classes, or each the next one.
    are_numerals = all(name.isdigit() for name in (*theirs, *ours))
    if not are_numerals and not (is_named(theirs) and is_named(ours)):
        return None
    pairs = enumerate(zip(theirs, ours, strict=False))
    return next(
        (f"its class {at} is '{a}', but the dataset's is '{b}'" for at, (a, b) in pairs if _plain(a) != _plain(b)), None
    )


def listed(classes: Sequence[int | str], theirs: Sequence[str], count: int, wanted: int, title: str) -> list[int]:
    """The places of the classes that the user listed, by number or by name."""
    places = [theirs.index(entry) if isinstance(entry, str) and entry in theirs else entry for entry in classes]
    for place in places:
        if isinstance(place, str) or not 0 <= place < count:
            raise InputError(
                f"the list of classes has '{place}', which {title} lacks. Its classes are 0 to {count - 1}."
            )
    if not len(places) == len(set(places)) == wanted:
        raise InputError(
            f"the list of classes has {len(places)} entries, {len(set(places))} of them distinct, but the dataset has "
            f"{wanted} classes. For each class in turn, list the one of {title} that stands for it."
        )
    return [int(place) for place in places]


def check_count(names: Sequence[str], count: int, title: object) -> None:
    if names and len(names) != count:
        raise InputError(f"{title} has {count} classes, but {len(names)} names in its classes.json. Correct that file.")


def is_named(names: Sequence[str]) -> bool:
    """A dataset without names calls its classes 0, 1, 2 and so on, which says nothing about them."""
    return any(name != str(place) for place, name in enumerate(names))


def places_by_name(theirs: Sequence[str], ours: Sequence[str]) -> list[int | None]:
    """For each of `ours`, its place among `theirs`, or None. Classes that are only numbered have nothing in common."""
    known = list(map(_plain, theirs)) if is_named(theirs) else []
    places = {name: place for place, name in enumerate(known)}
    repeated = {name for place, name in enumerate(known) if places[name] != place}
    exact = {name: place for place, name in enumerate(theirs) if known}
    return [exact.get(name, None if _plain(name) in repeated else places.get(_plain(name))) for name in ours]


def imagenet_names() -> list[str]:
    """Such as "n01440764 tench", from timm's data in this Python or in PyTorch's. Empty if neither has timm."""
    if not (folder := package_folder("timm")):
        log.info("ImageNet's class names are in timm, which is not installed. Run: pip install --no-deps timm.")
        return []
    lines = (folder / "data/_info/imagenet_synset_to_lemma.txt").read_text(encoding="utf-8").splitlines()
    words = dict(line.split("\t", 1) for line in lines)
    ids = (folder / "data/_info/imagenet_synsets.txt").read_text(encoding="utf-8").split()
    return [f"{each} {words[each].split(',')[0]}" for each in ids]


def _plain(name: str) -> str:
    """Without case and separators. A folder such as n02085620-Chihuahua goes by its id."""
    return found[0] if (found := _WORDNET_ID.match(name)) else re.sub(r"[\s_-]+", " ", name).strip().casefold()
