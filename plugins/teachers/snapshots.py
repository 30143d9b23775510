import contextlib
import zipfile
from pathlib import Path
from typing import Annotated, Literal

from framework import (
    Bank,
    Count,
    Experiment,
    Incidental,
    InputError,
    NestedExperiment,
    Plan,
    Vetting,
    digest,
    log,
    make_bank,
    on_chief,
    register,
    train,
)
from framework.internal import CacheEntry, cached_run, pick_teachers

from .bank import StoredLogits

MIN_CANDIDATES = 12
BANK_FILE = "bank.npy"


@register("teacher", "snapshots")
class Snapshots(StoredLogits):
    """Trains a teacher experiment on the student's data, and stores the logits of `count` of its interim networks.

    The networks are spaced evenly by loss, best first, out of at least twelve that are kept at even intervals of the
    run. The run and the bank are cached by their identity. Runs that start together share them. `scan` scores each
    teacher, and refuses one at chance.
    """

    def __init__(
        self,
        plan: Plan,
        *,
        experiment: Annotated[Experiment, NestedExperiment()],
        count: Count = 5,
        dtype: Literal["float32", "float16"] = "float32",
        scan: Annotated[bool, Incidental()] = True,
    ) -> None:
        super().__init__(plan)
        try:
            if experiment.settings.patience:
                raise InputError("patience could end the run before its snapshots are taken. Set it to 0.")
            candidates = min(max(MIN_CANDIDATES, 2 * count), experiment.plan.total_steps)
            self._experiment = experiment = experiment.replace(keep_every_epochs=experiment.plan.epochs / candidates)
            inputs = experiment.fingerprints
            # The engine notes which cached run is taken, and so by which code.
            self._run = cached_run(experiment, "teachers", candidates)
            self._entry = CacheEntry("teachers", self._run.path.parent.name)
            self._bank = self._entry.within(f"bank-{count}-{dtype}")
            self._new_bank = self._bank.folder.with_suffix(".npy")
            # A finished teacher need not fit the student's hardware.
            if not self._run.summary_file.is_file():
                experiment.validate()
        except InputError as error:
            raise InputError(f"in teacher.experiment: {error}") from None
        if count > candidates:
            raise InputError(f"teacher.count is {count}, but the teacher trains for {candidates} steps. Lower it.")
        self.count, self.fingerprint, self._dtype = count, digest(inputs, count, dtype), dtype
        self._candidates = candidates
        has_begun = self._run.config_file.is_file()
        self.trained_on = self._run.trained_on(experiment.dataset.train) if has_begun else experiment.trained_on
        if scan:
            self.vetting = Vetting([f"teacher {number}" for number in range(count)], trusted=True)

    def prepare(self) -> None:
        if not on_chief(self._bank.is_whole):
            with contextlib.ExitStack() as held:
                on_chief(lambda: held.enter_context(self._entry.locked()))
                if not on_chief(self._bank.is_whole):
                    self._build()
        log.info("The teachers' logits are in %s.", self._bank.folder / BANK_FILE)
        with self._experiment.cluster.together():
            self.bank = Bank(self._bank.folder / BANK_FILE, self._experiment.dataset)

    def test_accuracy(self) -> float | None:
        """Of the teacher's run at its end."""
        return self._run.summary()["final"].get("accuracy") if self._run.summary_file.is_file() else None

    def _build(self) -> None:
        """Training and making a bank both resume, so they work beside the bank's entry, which takes the result."""
        if not on_chief(self._has_made_bank):
            on_chief(self._discard_damaged_run)
            if not on_chief(self._run.summary_file.is_file):
                log.info("Training the teacher first.")
                train(self._experiment, self._run.path)
            candidates = [self._run.snapshots / name for name in on_chief(self._whole_snapshots)]
            if len(candidates) < self._candidates:
                raise InputError(f"snapshots were deleted from {self._run.snapshots}. Run again to train the teacher.")
            picked = pick_teachers(self._experiment, candidates, self.count)
            on_chief(lambda: make_bank(self._experiment, picked, self._new_bank, self._dtype, scan="off"))
        on_chief(lambda: self._bank.get(self._take_bank))

    def _take_bank(self, folder: Path) -> None:
        self._new_bank.rename(folder / BANK_FILE)

    def _has_made_bank(self) -> bool:
        with contextlib.suppress(InputError):
            return Bank(self._new_bank, self._experiment.dataset).count == self.count
        self._new_bank.unlink(missing_ok=True)
        return False

    def _whole_snapshots(self) -> list[str]:
        return sorted(path.name for path in self._run.snapshots.glob("epoch_*.keras") if _is_whole_zip(path))

    def _discard_damaged_run(self) -> None:
        """Picking from what is left of the snapshots would give other teachers under the same fingerprint."""
        if self._run.summary_file.is_file() and len(self._whole_snapshots()) < self._candidates:
            log.warning("The cached teacher %s lacks some of its snapshots, so it is trained again.", self._run.path)
            self._entry.within(self._run.path.name).remove()


def _is_whole_zip(path: Path) -> bool:
    with contextlib.suppress(Exception), zipfile.ZipFile(path) as archive:  # Damage can raise nearly anything.
        return archive.testzip() is None
    return False
