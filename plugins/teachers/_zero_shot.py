"""The texts from which a model of images and texts makes a classifier."""

import re
from collections.abc import Sequence

from framework import InputError

DEFAULT_PROMPTS = ("a photo of a {}.", "a photo of {}.", "a close-up photo of the {}.")


def texts_for(class_names: Sequence[str], prompts: Sequence[str]) -> list[list[str]]:
    """For each class, every template with its name. A folder such as n02085620-Toy_terrier is a "Toy terrier"."""
    if wrong := [prompt for prompt in prompts if "{}" not in prompt]:
        raise InputError(
            f"teacher.prompts has '{wrong[0]}', which lacks the {{}} for a class's name. Write it like 'a photo of a "
            "{}.'. A flag splits its value at commas, so put a prompt with a comma in the experiment file."
        )
    names = [re.sub(r"^(n\d{8}[-_ ]?|\d+\.(?=[A-Za-z]))", "", name).replace("_", " ") for name in class_names]
    if not all(names) or (not prompts and not all(re.search(r"[^\W\d]", name) for name in names)):
        raise InputError(
            f"a zero-shot teacher needs words for the classes, and they are {list(class_names[:5])}. Name them in "
            "dataset.class_names. If the images show those very numbers, set teacher.prompts."
        )
    return [[prompt.replace("{}", name) for prompt in prompts or DEFAULT_PROMPTS] for name in names]
