"""Which examples a run trains on, reports and picks its best epoch by."""

import dataclasses
import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ..base.errors import InputError
from ..base.files import digest
from ..config.settings import Settings, seed_of_labels
from ..contracts import Dataset, Plan, Split
from ..data.labels import Relabelled
from ..data.leaks import without_copies
from ..data.subsets import HeldOut, Rows, choose_rows, lacks_test_split, with_test_split
from ..data.views import Sizes
from ..storage.decisions import Decisions, TestSplit, ValidationSplit

MAX_BATCH_VALUES = 2**33


@dataclass(frozen=True)
class Data:
    # With the run's labels, and with the split that it reports as `test`.
    dataset: Dataset
    rows: Rows
    # Never images that are reported.
    validation: Split | None
    sizes: Sizes
    test_split: TestSplit
    validation_split: ValidationSplit

    @cached_property
    def labelled_rows(self) -> np.ndarray:
        return self.dataset.train.labelled(self.rows.train)

    @cached_property
    def fingerprints(self) -> dict[str, str]:
        dataset = self.dataset
        prints = {"training_data": dataset.train.fingerprint, "test_data": dataset.test.fingerprint}
        return prints | {"class_names": digest(dataset.class_names), "rows": digest(*map(np.int64, self.rows))}


def build_data(dataset: Dataset, settings: Settings, decisions: Decisions) -> Data:
    """`dataset` is as its plugin gave it."""
    asked = settings.holdout, settings.train_examples, dataset.test.has_labels
    rows = Rows(*(decisions.rows or choose_rows(dataset.train, *asked)))
    if (seed := seed_of_labels(vars(settings))) is not None:
        labels = Relabelled(dataset, rows.train, settings.labels_per_class, settings.label_noise, seed)
        dataset = dataclasses.replace(dataset, train=labels, label_seed=seed)

    test: TestSplit = decisions.test_split or ("holdout" if lacks_test_split(dataset) else "test")
    if test == "holdout":
        dataset = with_test_split(dataset, rows.held_out)
    elif test == "validation":
        dataset = dataclasses.replace(dataset, test=dataset.validation, validation=None)  # type: ignore[arg-type]

    role = decisions.validation_split or _choose_validation_split(dataset, rows, test)
    validation = None if role == "none" else dataset.validation
    if role == "holdout":
        validation = HeldOut(dataset.train, rows.held_out)
    elif validation and role == "validation_without_copies":
        validation = without_copies(validation, dataset.test)
    return Data(dataset, rows, validation, Sizes(dataset, settings.train_size, settings.teacher_size), test, role)


def _choose_validation_split(dataset: Dataset, rows: Rows, test: TestSplit) -> ValidationSplit:
    if len(rows.held_out):
        return "none" if test == "holdout" else "holdout"
    return "validation_without_copies" if dataset.validation else "none"


def build_plan(data: Data, settings: Settings, precision: str) -> Plan:
    examples = len(data.rows.train)
    if settings.batch_size > examples:
        raise InputError(f"batch_size {settings.batch_size} is more than the {examples} training examples. Lower it.")
    values = settings.batch_size * settings.views * math.prod(data.sizes.cut.image_shape)
    if values > MAX_BATCH_VALUES:
        raise InputError(
            f"a batch would hold {values:,} pixel values, above the limit of {MAX_BATCH_VALUES:,}. "
            "Lower batch_size, views or the image size."
        )
    return Plan(
        epochs=settings.epochs,
        steps_per_epoch=examples // settings.batch_size,
        batch_size=settings.batch_size,
        views=settings.views,
        seed=settings.seed,
        precision=precision,
        mixed=settings.mix is not None,
    )


def choose_micro_batch_size(settings: Settings, replicas: int) -> int:
    batch, size = settings.batch_size, settings.micro_batch_size
    if not size and batch % replicas:
        raise InputError(f"batch_size {batch} does not divide among {replicas} replicas. Change either one.")
    if size and batch % size:
        raise InputError(f"micro_batch_size {size} does not divide batch_size {batch}. Choose a divisor, or 0.")
    return size or batch // replicas
