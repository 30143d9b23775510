"""From a sweep's arms to its runs, all validated."""

import contextlib
import re
from collections.abc import Collection, Iterator
from pathlib import Path

import framework
from framework import InputError, RunFolder, digest, internal, log
from framework.internal import config_from_flags, heartbeat

from .arms import MAX_RUNS, Arms
from .manifest import Run, Setting

# Runs that differ in one of these never see the same batches. The engine finds the rarer differences.
OF_THE_BATCHES = (
    *("seed", "dataset", "batch_size", "micro_batch_size", "views", "shuffle", "sampler", "augmentation", "mix"),
    *("train_examples", "holdout", "labels_per_class", "label_noise", "label_seed", "train_size", "teacher_size"),
    *("replicas", "xla", "tf32", "deterministic"),
)


class Planner:
    def __init__(self, spec: str, arms: Arms, root: Path, accept_code_change: bool = False) -> None:
        self._spec, self.arms, self.root, self._accept = spec, arms, root, accept_code_change
        # Only the latest is kept, since one may be large.
        self._datasets: dict[str, framework.Dataset] = {}
        self._arm_by_identity: dict[str, str] = {}

    def all_runs(self, seeds: int) -> list[Run]:
        """Ordered by seed, so that an unfinished sweep can already compare all its arms."""
        if len(self.arms) * seeds > MAX_RUNS:
            raise InputError(f"{len(self.arms) * seeds} runs are above the limit of {MAX_RUNS:,}. Use fewer seeds.")
        by_arm = [self.seeds_of(arm, seeds) for arm in self.arms]
        return [run for runs in zip(*by_arm, strict=True) for run in runs]

    def seeds_of(self, arm: str, seeds: int, setting: Setting = ()) -> list[Run]:
        """Runs that have begun are checked, and so is an arm's first unless it has a tuned `setting`."""
        overrides, runs = self.arms[arm] | dict(setting), []
        path = self.root / _folder_name(arm, self.arms)
        path = path / _folder_name(" ".join(map("=".join, setting)), ()) if setting else path
        with _naming(arm):
            experiment = self._experiment(overrides)
            if not setting:
                self._warn_of_a_twin(arm, experiment)
            config, plan = experiment.config, experiment.plan
            for seed in range(config["seed"], config["seed"] + seeds):
                flags = [f"--config.{key}={value}" for key, value in (overrides | {"seed": str(seed)}).items()]
                flags += ["--accept_code_change"] if self._accept else []
                folder, changes, seeded = RunFolder(path / f"seed{seed}"), [], config | {"seed": seed}
                if (seed == config["seed"] and not setting) or folder.config_file.exists():
                    own = experiment if seed == config["seed"] else experiment.replace(seed=seed)
                    changes = framework.check(own, folder.path)["plan"]["code_changes"]
                run = Run(
                    *(arm, seed, folder, (f"--config={self._spec}", *flags), setting),
                    has_other_code=bool(changes),
                    steps=plan.total_steps,
                    steps_per_epoch=plan.steps_per_epoch,
                    settings_digest=internal.settings_digest(seeded),
                    batches_digest=digest(repr([seeded[key] for key in OF_THE_BATCHES])),
                )
                runs.append(run)
                heartbeat()
        return runs

    def check_for_tuning(self, arm: str, setting: Setting) -> None:
        with _naming(arm):
            experiment = self._experiment(self.arms[arm] | dict(setting))
            if not experiment.validation_split:
                raise InputError(
                    "tuning needs a validation split, since the test split is never used to choose. Set "
                    "--config.holdout=0.1 beside a test split, or give the dataset a validation split."
                )
            _ = experiment.identity  # Unlike a check, this caches what it finds out about a bank.
            framework.check(experiment, self.root / "unused")

    def _experiment(self, overrides: dict[str, str]) -> "framework.Experiment":
        config = config_from_flags(self._spec, overrides)
        dataset = self._datasets.get(key := repr(config["dataset"])) or framework.Experiment(config).stored_dataset
        self._datasets = {key: dataset}
        return framework.Experiment(config, dataset, accept_code_change=self._accept)

    def _warn_of_a_twin(self, arm: str, experiment: "framework.Experiment") -> None:
        # Unlike a check, the identity caches what it finds out about a bank.
        if (twin := self._arm_by_identity.setdefault(experiment.identity.digest, arm)) != arm:
            log.warning("The arms %s and %s are the same experiment.", twin, arm)


@contextlib.contextmanager
def _naming(arm: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"in the arm {arm}: {error}") from None


def _folder_name(arm: str, arms: Collection[str]) -> str:
    """The arm's name where that is a safe one for a folder, and otherwise a tamed form with a hash."""
    plain = arm.replace(" ", ",")
    tamed = re.sub(r"[^A-Za-z0-9_=,.+-]|^[.-]", "_", plain)[:120]
    rivals = [other for other in arms if other.replace(" ", ",").lower() == plain.lower()]
    return plain if tamed == plain and len(rivals) <= 1 else f"{tamed}-{digest(arm)[:6]}"
