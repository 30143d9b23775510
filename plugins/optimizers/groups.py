import dataclasses
import math
from typing import Annotated, Any

from framework import InputError, Optimizer, Section, Tensors, Update, log, register
from framework.internal import matching

from ._wrapping import refuse_averaging


@register("optimizer")
def groups(
    weight_names: list[str],
    *,
    rates: tuple[str, ...] = (),
    decays: tuple[str, ...] = (),
    base: Annotated[Optimizer, Section("optimizer", "nesterov")],
) -> Optimizer:
    """Multiplies the learning rate and the weight decay of some weights, picked by name.

    Each item is PATTERN=FACTOR, such as `fc=10` or `*bias=0`, and a weight takes the first that matches it. A rate's
    factor k scales the whole of the base's displacement, as big_vision's `lr_mults` does:

        w += k * (base's new w - w)
    """
    if rates:
        refuse_averaging(base, "groups")
    rate_factors = _factors(rates, weight_names, "optimizer.rates")
    decay_factors = _factors(decays, weight_names, "optimizer.decays")

    def update(weights: Tensors, gradients: Tensors, state: Any, now: Update) -> tuple[Tensors, Any]:
        if decays and not any(now.weight_decay):
            log.info("optimizer.decays has no effect, since weight_decay is 0.")
        scaled = [decay * factor for decay, factor in zip(now.weight_decay, decay_factors, strict=True)]
        moved, state = base.update(weights, gradients, state, dataclasses.replace(now, weight_decay=scaled))
        each = zip(weights, moved, rate_factors, strict=True)
        return [new if factor == 1 else old + factor * (new - old) for old, new, factor in each], state

    return dataclasses.replace(base, update=update)


def _factors(items: tuple[str, ...], names: list[str], key: str) -> list[float]:
    factors: dict[str, float] = {}
    for item in items:
        pattern, _, text = item.rpartition("=")
        try:
            factor = float(text)
        except ValueError:
            factor = math.nan
        if not pattern or not 0 <= factor < math.inf:
            raise InputError(f"{key} has '{item}'. Write a pattern and a factor of at least 0, such as fc=10.")
        matched = [name for name in matching(pattern.strip(), names, key) if name not in factors]
        if not matched:
            raise InputError(f"in {key}, earlier patterns take every weight of '{item}'. List it before them.")
        factors |= dict.fromkeys(matched, factor)
    return [factors.get(name, 1.0) for name in names]
