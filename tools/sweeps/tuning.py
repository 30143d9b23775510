"""A search for each arm's best setting. A trial is an ordinary run, so the folders are all of the search's state.

Trials are made in waves of a fixed size, so that the result does not depend on how many run at once.
"""

from collections.abc import Iterator
from dataclasses import replace

from framework import InputError, log

from . import choosing
from .arms import Arms
from .manifest import Run, Setting, read_manifest
from .planning import Planner
from .scores import ranking_evaluation, validation_score
from .spaces import Space

WAVE = 4
# Of its epochs, after which a trial may be stopped.
EARLY_SHARE = 1 / 3


def stages(planner: Planner, spaces: dict[str, Space], trials: int, seeds: int) -> Iterator[list[Run]]:
    """Each list of runs must have been trained before the next is asked for."""
    searches = [Search(planner, arm, space) for arm, space in spaces.items() if space]
    untuned: Arms = {arm: planner.arms[arm] for arm, space in spaces.items() if not space}
    others = [run for arm in untuned for run in planner.seeds_of(arm, seeds)]
    for first in range(0, max(trials, *(len(each.trials) for each in searches)), WAVE):
        for search in searches:
            search.add_trials(first, min(first + WAVE, trials))
        if first:  # The first wave has nothing to be compared with.
            yield [run for search in searches for run in search.until_early_step(first)]
            for search in searches:
                search.stop_poor_trials(first)
        yield [run for search in searches for run in search.trials[first : first + WAVE]]
    yield sorted([*(run for search in searches for run in search.best_with(seeds)), *others], key=lambda run: run.seed)


class Search:
    """Of one arm."""

    def __init__(self, planner: Planner, arm: str, space: Space) -> None:
        self._planner, self._arm, self._space = planner, arm, space
        for place in range(max(len(each.examples) for each in space.values())):
            ends = tuple((key, each.examples[min(place, len(each.examples) - 1)]) for key, each in space.items())
            planner.check_for_tuning(arm, ends)
        earlier = [run for run in read_manifest(planner.root) if run.arm == arm and run.is_trial]
        if outside := [run for run in earlier if not choosing.contains(space, run.setting)]:
            raise InputError(
                f"{planner.root} has the trial {outside[0].title}, which --tune does not cover. A search can be "
                "widened, but not changed. Restore the flag, or choose another --workdir."
            )
        self.trials = [replace(self._trial(run.setting), is_stopped_early=run.is_stopped_early) for run in earlier]
        if earlier and earlier[0].seed != self.trials[0].seed:
            raise InputError(
                f"the trials in {planner.root} have the seed {earlier[0].seed}. Restore it, or use another --workdir."
            )

    def add_trials(self, first: int, total: int) -> None:
        if first <= len(self.trials) < total:
            taken, count = [run.setting for run in self.trials], total - len(self.trials)
            self.trials += map(self._trial, choosing.next_settings(self._space, self._results(first), taken, count))

    def until_early_step(self, first: int) -> list[Run]:
        wave = self.trials[first : first + WAVE]
        return [replace(run, stop_at_step=_early_step(run)) for run in wave if _early_step(run)]

    def stop_poor_trials(self, first: int) -> None:
        for place, run in list(enumerate(self.trials))[first : first + WAVE]:
            early = _early_score(run)
            is_open = early is not None and run.state() == "stopped" and run.steps_done() == _early_step(run)
            if is_open and choosing.is_poor(self._space, self._results(first), early or 0.0):
                log.info("%s is far behind after %d of %d steps, so it stops.", run.title, _early_step(run), run.steps)
                self.trials[place] = replace(run, is_stopped_early=True)

    def best_with(self, seeds: int) -> list[Run]:
        finished = [each for each in self._results(len(self.trials)) if each.final is not None]
        if not finished:
            raise InputError(f"every trial of {self._arm} has diverged. Widen --tune to smaller learning rates.")
        best = max(finished, key=lambda each: each.final or 0.0).setting
        trial = next(run for run in self.trials if run.setting == best)
        log.info("The best of %d trials is %s, with %s.", len(self.trials), trial.title, trial.detail())
        return [trial, *self._planner.seeds_of(self._arm, seeds, best)[1:]]

    def _trial(self, setting: Setting) -> Run:
        (run,) = self._planner.seeds_of(self._arm, 1, setting)
        return replace(run, is_trial=True)

    def _results(self, count: int) -> list[choosing.Result]:
        return [choosing.Result(run.setting, _early_score(run), _final_score(run)) for run in self.trials[:count]]


def _early_step(run: Run) -> int:
    """The end of an epoch, or 0 in a very short run."""
    return int(run.steps // run.steps_per_epoch * EARLY_SHARE) * run.steps_per_epoch


def _early_score(run: Run) -> float | None:
    evaluation = run.evaluation_at(_early_step(run))
    return validation_score(evaluation) if evaluation else None


def _final_score(run: Run) -> float | None:
    return validation_score(ranking_evaluation(run.folder)) if run.state() == "finished" else None
