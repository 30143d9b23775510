from typing import Annotated

import numpy as np

from framework import UNLABELLED, Dataset, InputError, Loss, Probability, Range, Rows, Sampler, register


@register("sampler")
def balanced(
    dataset: Dataset,
    rows: Rows,
    loss: Loss,
    *,
    power: Probability = 1.0,
    labelled_share: Annotated[float, Range(above=0, at_most=1)] | None = None,
) -> Sampler:
    """Draws every class equally often, with replacement.

    A class of n examples is drawn in proportion to n^(1 - power), so 0.5 is square-root sampling and 0 keeps the
    data's own balance. `labelled_share` is how many of the draws are labelled, by default as many as in the data.
    For a loss that has no use for unlabelled examples, all of them are.
    """
    labels = dataset.train.labels[rows.train]
    is_labelled = labels != UNLABELLED
    share = is_labelled.mean() if labelled_share is None else labelled_share
    if (share > 0) != is_labelled.any() or (share < 1 and is_labelled.all()):
        raise InputError(
            f"sampler.labelled_share is {share:g}, but {is_labelled.sum()} of the {len(labels)} training examples "
            "have a label. Leave it out."
        )
    share = 1.0 if loss.labels_only else share
    chances = np.full(len(labels), (1 - share) / max(np.sum(~is_labelled), 1))
    weights = np.bincount(labels[is_labelled])[labels[is_labelled]] ** -float(power)
    chances[is_labelled] = share * weights / weights.sum()
    return lambda epoch, random: random.choice(rows.train, len(labels), p=chances)
