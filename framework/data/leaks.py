"""Scored images that were trained on, which are found by their checksums."""

import math

import numpy as np

from ..base.checksums import are_among
from ..base.console import log
from ..base.errors import InputError
from ..contracts import Dataset, Split
from ..contracts.datasets import STRAY_SHARE
from .subsets import HeldOut, Rows, Subset


def describe_splits(dataset: Dataset, validation: Split | None, rows: Rows) -> dict[str, dict[str, object]]:
    """For the summary: which rows are reported and which choose, with how many are copies of training images."""
    trained = dataset.train.checksums[rows.train]
    return {
        role: {
            "name": split.name or role,
            "examples": len(split),
            "copies": int(np.isin(split.checksums, trained).sum()),
        }
        for role, split in (("test", dataset.test), ("validation", validation))
        if split
    }


def without_copies(validation: Split, test: Split) -> Split | None:
    """Images that are reported must not choose."""
    if not (copies := np.isin(validation.checksums, test.checksums)).any():
        return validation
    log.info("%d of the validation images are test images too, and are left out of the former.", copies.sum())
    rest = Subset(validation, np.flatnonzero(~copies))
    rest.name = validation.name
    return rest or None


def refuse_seen(title: str, seen: np.ndarray, dataset: Dataset, validation: Split | None, rows: Rows) -> None:
    """Refuses to score on images that a stored network has `seen`, other than the copies within this very data."""
    for role, split in (("test", dataset.test), ("validation", validation)) if len(seen) else ():
        if split:
            own = dataset.train.checksums[rows.train if isinstance(split, HeldOut) else slice(None)]
            count = np.sum(are_among(split.checksums, seen) & ~np.isin(split.checksums, own))
            if count > math.ceil(STRAY_SHARE * len(split)):
                raise InputError(
                    f"{title} has trained on {count} of the {len(split)} images of the split '{split.name or role}', "
                    "so a score there would be too high. Use the holdout and the splits that it was trained with, or "
                    "train it again with these."
                )
