"""Scored images that were trained on, which are found by their checksums."""

import numpy as np

from ..base.errors import InputError
from ..contracts import Dataset, Split
from .subsets import HeldOut, Rows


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


def refuse_seen(title: str, seen: np.ndarray, dataset: Dataset, validation: Split | None, rows: Rows) -> None:
    """Refuses to score on images that a stored network has `seen`, other than the copies within this very data."""
    for role, split in (("test", dataset.test), ("validation", validation)) if len(seen) else ():
        if split:
            own = dataset.train.checksums[rows.train if isinstance(split, HeldOut) else slice(None)]
            if count := int(np.isin(split.checksums, np.setdiff1d(seen, own)).sum()):
                raise InputError(
                    f"{title} has trained on {count} of the {len(split)} images of the split '{split.name or role}', "
                    "so a score there would be too high. Use the holdout and the splits that it was trained with, or "
                    "train it again with these."
                )
