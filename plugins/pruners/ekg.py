import math
from typing import Annotated

import numpy as np

from framework import Count, Cut, Group, Positive, Pruner, Range, Search, register

WARM_UP = {"weight_decay": 5e-4, "optimizer": "nesterov", "schedule": {"name": "constant", "learning_rate": 1e-3}}


@register("pruner")
def ekg(
    *,
    keep: Annotated[Positive, Range(below=1)] = 0.45,
    step: Annotated[Positive, Range(below=1)] = 0.2,
    warmup_per_class: Annotated[int, Range(at_least=0)] = 256,
    validation_per_class: Count = 32,
    batch_size: Count = 256,
    teachers: Annotated[int, Range(at_least=0)] = 5,
    multiple: Count = 8,
) -> Pruner:
    """EKG's search: each round tries one cut in each of several groups, and takes the one with the lowest score.

        score = CE(labels, z) + CE(softmax(K), z)

    K is the mean of the logits of the whole network and of every one chosen so far. A cut takes a group's least
    important channels, `step / uses` of them and at least one. Lee and Song, arXiv:2203.02651. It is rounded to
    leave a `multiple` of channels, which kernels run faster. With a multiple of 1, the choices are EKG's own.
    """

    def next_cut(search: Search, group: Group, importance: np.ndarray) -> Cut:
        cuts = 1 + sum(cut.group == group.name for cut in search.cuts)
        share = 1 - cuts * max(1 / group.channels, step / group.uses)
        kept = search.kept(group.name)
        ranking = kept[np.argsort(-importance[kept], kind="stable")]
        wanted = math.ceil(group.channels * share - 1e-9)
        return Cut(group.name, ranking[min(search.widths(group.name), key=lambda width: abs(width - wanted)) :][::-1])

    def choose(search: Search) -> Cut:
        rounds, logits = len(search.cuts), search.logits.astype(np.float64)
        search.state["knowledge"] = (search.state.get("knowledge", 0) * rounds + logits) / (rounds + 1)
        # Both cross-entropies are one, with the sum of their targets.
        targets = np.exp(_log_softmax(search.state["knowledge"]))
        targets[np.arange(len(targets)), search.labels] += 1
        importance = search.importance((2 * np.exp(_log_softmax(logits)) - targets) / len(targets))

        cuts = [next_cut(search, search.groups[name], importance[name]) for name in _to_try(search, importance)]
        scores = [-(targets * _log_softmax(each.astype(np.float64))).sum() for each in search.logits_after(cuts)]
        return cuts[np.argmin(np.nan_to_num(scores, nan=np.inf))]

    return Pruner(choose, keep, validation_per_class, batch_size, teachers, True, warmup_per_class, WARM_UP, multiple)


def _to_try(search: Search, importance: dict[str, np.ndarray]) -> list[str]:
    # The paper ranks a cut by the importance that it removes. The code behind its results has this in its place.
    already_cut = {cut.group for cut in search.cuts}
    costs = {name: 0.0 if name in already_cut else importance[name].sum() for name in search.groups}
    threshold, whole = _trimmed_otsu(list(costs.values())), [costs[name] for name in costs if name not in already_cut]
    # That code would now go on cutting the same groups, down to their last channels.
    if whole and threshold < min(whole):
        threshold = _trimmed_otsu(whole)
    return [name for name, cost in costs.items() if cost <= threshold]


def _log_softmax(logits: np.ndarray) -> np.ndarray:
    return logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)


def _trimmed_otsu(costs: list[float]) -> float:
    """The threshold that best parts the costs in two, without their lowest and highest fifths."""
    trim = math.ceil(len(costs) / 5)
    middle = np.sort(costs)[trim:-trim]
    gaps = [n * (len(middle) - n) * (middle[:n].mean() - middle[n:].mean()) ** 2 for n in range(1, len(middle) - 1)]
    return middle[np.argmax(gaps) :][:2].mean() if gaps else math.inf
