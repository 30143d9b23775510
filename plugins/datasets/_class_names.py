"""Turning labels that are text into class numbers. The empty text is no label."""

from collections.abc import Callable, Mapping, Sequence

from framework import MAX_CLASSES, UNLABELLED, InputError, natural_order


def number_classes(labels: Sequence[str], source: object) -> dict[str, int]:
    """Each class of the training labels with its number, in natural order."""
    names = set(labels) - {""}
    if len(names) > MAX_CLASSES:
        raise InputError(f"{source} has {len(names)} classes, above the limit of {MAX_CLASSES}. Check its labels.")
    if len(names) < 2:
        raise InputError(
            f"{source} has {len(labels)} training example(s) of one class at most, {sorted(names)}, so every answer "
            "would be right. Check that it is whole, and that these are the labels."
        )
    return {name: number for number, name in enumerate(sorted(names, key=natural_order))}


def class_numbers(labels: Sequence[str], numbers: Mapping[str, int], describe: Callable[[int], str]) -> list[int]:
    try:
        return [numbers[label] if label else UNLABELLED for label in labels]
    except KeyError as error:
        (label,) = error.args
        raise InputError(
            f"{describe(labels.index(label))} is in the class '{label}', which the training split lacks; its classes "
            f"begin {list(numbers)[:5]}. Rename or move it."
        ) from None
