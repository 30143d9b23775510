"""Optuna's part in a search. A study is made afresh from the trials so far, so it has no state to lose."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from framework import InputError

from .manifest import Setting
from .spaces import Choices, Space

# A trial stops early only if three quarters of the finished ones were ahead of it at that point. A stricter rule
# would favour small learning rates, which lead early and lose late.
KEPT_PERCENT = 75.0
# Of asking for a setting that has not been tried, first by the model and then at random.
ATTEMPTS, ATTEMPTS_AT_RANDOM = 5, 300


class Result(NamedTuple):
    setting: Setting
    # Validation scores. A trial that diverged or stopped early has no final one.
    early: float | None
    final: float | None


def optuna() -> Any:
    try:
        import optuna
    except ImportError:
        raise InputError("--tune needs Optuna. In the project's folder, run: pip install '.[tune]'") from None
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    return optuna


def next_settings(space: Space, results: Sequence[Result], taken: Sequence[Setting], count: int) -> list[Setting]:
    """Fewer than `count` if the space has no more."""
    samplers, seed, found = optuna().samplers, len(taken), list[Setting]()
    model = samplers.TPESampler(seed=seed, n_startup_trials=1, constant_liar=True)
    study, at_random = _study(space, results, model), _study(space, [], samplers.RandomSampler(seed))
    for values in () if taken else _spread_evenly(space, count):
        study.enqueue_trial(values)
    for _ in range(count):
        for source in [study] * ATTEMPTS + [at_random] * ATTEMPTS_AT_RANDOM:
            values = source.ask(_distributions(space)).params
            setting = tuple(
                (key, values[key] if isinstance(each, Choices) else each.text(values[key]))
                for key, each in space.items()
            )
            if setting not in (*taken, *found):
                found.append(setting)
                break
    return found


def _spread_evenly(space: Space, count: int) -> list[dict[str, Any]]:
    """A Latin hypercube, with which all arms begin. So few random points would often miss most of a range."""
    generator = np.random.RandomState(0)
    shares = {key: (generator.permutation(count) + 0.5) / count for key in space}
    return [{key: each.at(shares[key][place]) for key, each in space.items()} for place in range(count)]


def is_poor(space: Space, results: Sequence[Result], early: float) -> bool:
    library = optuna()
    trial = library.trial.create_trial(state=library.trial.TrialState.RUNNING, intermediate_values={1: early})
    pruner = library.pruners.PercentilePruner(KEPT_PERCENT, n_startup_trials=2)
    return pruner.prune(_study(space, results, None), trial)


def contains(space: Space, setting: Setting) -> bool:
    values = dict(setting)
    return values.keys() == space.keys() and all(
        values[key] in each.examples if isinstance(each, Choices) else _is_between(values[key], each.low, each.high)
        for key, each in space.items()
    )


def _is_between(text: str, low: float, high: float) -> bool:
    try:
        return low <= float(text) <= high
    except ValueError:
        return False


def _study(space: Space, results: Sequence[Result], sampler: Any) -> Any:
    library = optuna()
    study, states = library.create_study(direction="maximize", sampler=sampler), library.trial.TrialState
    for setting, early, final in results:
        values = {key: text if isinstance(space[key], Choices) else float(text) for key, text in setting}
        outcome = {"state": states.PRUNED} if final is None else {"state": states.COMPLETE, "value": final}
        known = {} if early is None else {1: early}
        study.add_trial(
            library.trial.create_trial(
                params=values, distributions=_distributions(space), intermediate_values=known, **outcome
            )
        )
    return study


def _distributions(space: Space) -> dict[str, Any]:
    kinds, found = optuna().distributions, {}
    for key, each in space.items():
        if isinstance(each, Choices):
            found[key] = kinds.CategoricalDistribution(each.examples)
        else:
            kind = kinds.IntDistribution if each.is_whole else kinds.FloatDistribution
            found[key] = kind(each.low, each.high, log=each.is_log)
    return found
