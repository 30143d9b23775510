"""CUB-200's lists, which join each image's number to its path, its split and its class."""

from pathlib import Path

from framework import InputError
from framework.internal import list_images

from ._label_files import Examples, ImageNames, read_rows


def is_cub(root: Path) -> bool:
    return (root / "images.txt").is_file() and (root / "train_test_split.txt").is_file()


def read_cub(root: Path) -> dict[str, Examples]:
    """The splits "train" and "test". Without the lists of labels, an image's class is its folder."""
    images, paths = ImageNames(list_images(root / "images"), root), _pairs(root / "images.txt")
    in_training = _joined(paths, root / "train_test_split.txt")
    classes = [path.partition("/")[0] for path in paths.values()]
    if (root / "image_class_labels.txt").is_file():
        classes = _joined(paths, root / "image_class_labels.txt")
        if (root / "classes.txt").is_file():
            classes = _joined(classes, root / "classes.txt")
    splits = {flag: Examples(root / "images.txt", [], []) for flag in "10"}
    for (number, path), flag, name in zip(paths.items(), in_training, classes, strict=True):
        if flag not in splits:
            raise InputError(
                f"{root}/train_test_split.txt has '{flag}' for image {number}. Write 1 for training, or 0."
            )
        splits[flag].files.append(images.find(path, f"{root}/images.txt"))
        splits[flag].classes.append(name)
    return {"train": splits["1"], "test": splits["0"]}


def _pairs(file: Path) -> dict[str, str]:
    pairs = {}
    for line, (number, *rest) in read_rows(file, " "):
        if number in pairs or not any(rest):
            raise InputError(f"{file}, line {line}, is not a new number and its value. Copy the file again.")
        pairs[number] = " ".join(rest).strip()
    return pairs


def _joined(numbers: dict[str, str] | list[str], file: Path) -> list[str]:
    pairs = _pairs(file)
    if missing := [number for number in numbers if number not in pairs]:
        raise InputError(f"{file} has no line for the number {missing[0]}. Copy the file again.")
    return [pairs[number] for number in numbers]
