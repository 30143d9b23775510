import math
from typing import Annotated

import numpy as np

from framework import Count, Cut, Positive, Pruner, Range, Search, register


@register("pruner")
def l1(
    *,
    keep: Annotated[Positive, Range(below=1)] = 0.45,
    step: Annotated[Positive, Range(below=1)] = 0.0625,
    teachers: Annotated[int, Range(at_least=0)] = 5,
    multiple: Count = 8,
) -> Pruner:
    """Cuts the filters with the smallest L1 norm, and about the same share of every group.

    Li et al., arXiv:1608.08710. A round takes `step` of the channels from the group that has the largest share left,
    rounded to leave a `multiple` of channels.
    """

    def choose(search: Search) -> Cut:
        group = max(search.groups.values(), key=lambda group: len(search.kept(group.name)) / group.channels)
        kept = search.kept(group.name)
        norms = np.abs(search.filters(group.name)[kept]).sum(1)
        wanted = len(kept) - math.ceil(step * group.channels)
        width = min(search.widths(group.name), key=lambda width: abs(width - wanted))
        return Cut(group.name, kept[np.argsort(norms, kind="stable")[: len(kept) - width]])

    return Pruner(choose, keep, teachers=teachers, multiple=multiple)
