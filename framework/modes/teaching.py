"""Making teachers out of trained networks: choosing among them, and writing their logits to a bank."""

import contextlib
import functools
import hashlib
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, TypeVar

import numpy as np

from ..assembly.experiment import Experiment
from ..assembly.vetting import Sample
from ..base.console import log, progress
from ..base.errors import InputError
from ..base.files import PARTIAL_PREFIX, digest, local_path, sync, writing
from ..base.locks import locked
from ..contracts import Vetting
from ..data.bank import PIECE_BYTES, is_our_bank, npy_header, trailer
from ..data.subsets import fixed_sample
from ..engine.evaluators import Classifier
from ..hardware.cluster import on_chief
from ..storage.fitting import ClassList
from .bank_sources import BankSource, load_source

JUDGING_EXAMPLES = 2000
MAX_PIECE_ROWS = 5000

Stored = TypeVar("Stored", bound=str | Path)


def pick_teachers(experiment: Experiment, paths: Sequence[Stored], count: int, classes: ClassList = ()) -> list[Stored]:
    """`count` of the networks, best first, spaced evenly by loss from the best to the worst. Every worker calls it.

    The loss is taken on a holdout that is not reported, or else on a fixed sample of the training examples. Networks
    at chance are passed over if enough others remain.
    """
    if count > len(paths):
        raise InputError(f"{count} teachers were asked for, but there are only {len(paths)} networks. Ask for fewer.")
    inference, train, held_out = experiment.inference, experiment.data.labelled_rows, experiment.rows.held_out
    if not len(train):
        if count < len(paths):
            raise InputError("teachers are picked by their loss, and no training example has a label. Take all.")
        return list(paths)
    rows = np.sort(fixed_sample(held_out if len(held_out) and experiment.validation_split else train, JUDGING_EXAMPLES))
    losses, at_chance = {}, set()
    for path in paths:
        with experiment.cluster.together():
            classifier = load_source(inference, path, classes).classifier
        losses[path] = inference.evaluate(classifier, experiment.dataset.train, rows)["loss"]
        if count < len(paths) and on_chief(functools.partial(is_at_chance, experiment, classifier)):
            at_chance.add(path)
    remaining = [path for path in paths if math.isfinite(losses[path])]
    if len(remaining) < count:
        raise InputError(f"only {len(remaining)} of the networks have a finite loss. Ask for fewer teachers.")
    if len(able := [path for path in remaining if path not in at_chance]) >= count:
        remaining = able
    picked = [remaining[place] for place in spaced_by_loss([losses[path] for path in remaining], count)]
    for rank, path in enumerate(picked):
        log.info("Teacher %d: %s, loss %.4f", rank, Path(path).name, losses[path])
    return picked


def is_at_chance(experiment: Experiment, classifier: Classifier) -> bool:
    """As the check before training would find."""
    return (
        Sample.of_classifiers(experiment.inference, experiment.data.labelled_rows, [classifier])
        .guesses[0]
        .is_near_chance
    )


def spaced_by_loss(losses: Sequence[float], count: int, to_the_worst: bool = True) -> list[int]:
    """The places of the losses nearest to even steps from the lowest to the highest, or toward it. Best first."""
    remaining, picked = list(range(len(losses))), []
    for target in np.linspace(min(losses), max(losses), count, endpoint=to_the_worst):
        picked.append(remaining.pop(int(np.argmin([abs(losses[place] - target) for place in remaining]))))
    return sorted(picked, key=losses.__getitem__)


def make_bank(
    experiment: Experiment,
    paths: Sequence[BankSource] | BankSource,
    output: str | Path,
    dtype: str = "float32",
    classes: ClassList = (),
    scan: Literal["refuse", "off"] = "refuse",
) -> None:
    """Writes the teachers' logits on the whole training split, piece by piece. A second call resumes the first.

    A teacher is a stored network, or a function from a NumPy batch of float32 pixels, 0 to 255, to logits. `classes`
    lists the teachers' class for each of the dataset's.
    A teacher whose scores seem wrong is refused, unless `scan` is off.
    """
    paths, output = (
        paths if isinstance(paths, Sequence) and not isinstance(paths, str) else [paths],
        local_path(output).resolve(),
    )
    if output.exists() and not is_our_bank(output):
        raise InputError(f"{output} exists, and is no bank that Stillhouse made. Choose another output.")
    if not paths:
        raise InputError("a bank needs a teacher, and none was given. List networks or functions.")
    classifiers, digests, titles, objections, seen, seeds = zip(
        *(load_source(experiment.inference, each, classes) for each in paths), strict=True
    )
    if any(objections):
        raise InputError(next(filter(None, objections))[0])
    if scan != "off":
        vetting = Vetting(titles, sees_images=True)
        sample = Sample.of_classifiers(experiment.inference, experiment.data.labelled_rows, classifiers)
        sample.report_accuracies(vetting)
        sample.refuse_wrong_teachers(vetting, '--noscan, or scan="off" in Python')
    split = experiment.dataset.train
    shape = (len(split), experiment.dataset.classes, len(paths))
    header, row_bytes = npy_header(shape, dtype), shape[1] * shape[2] * np.dtype(dtype).itemsize
    piece_rows = min(max(1, PIECE_BYTES // row_bytes), MAX_PIECE_ROWS)
    key = digest(digests, split.fingerprint, experiment.dataset.image_shape, experiment.dataset.reading, dtype)
    partial = output.with_name(f"{PARTIAL_PREFIX}{key[:16]}-{output.name}")
    with locked(output.with_name(f".{output.name}.lock"), wait=False), writing(output):
        with partial.open("a+b") as file:
            # Each piece is synced before the next begins, so only the last one can be torn.
            stored_pieces = math.ceil(max(0, file.tell() - len(header)) / (piece_rows * row_bytes))
            done = max(0, min(stored_pieces, math.ceil(len(split) / piece_rows)) - 1) * piece_rows
            file.truncate(len(header) + done * row_bytes if done else 0)
            file.write(b"" if done else header)
            with progress("making the bank", len(split), "images") as advance:
                advance(done)
                for start in range(done, len(split), piece_rows):
                    rows = np.arange(start, min(start + piece_rows, len(split)))
                    with contextlib.closing(experiment.inference.logits(classifiers, split, rows)) as batches:
                        for batch, logits in batches:
                            file.write(_checked(logits, dtype, titles).tobytes())
                            advance(len(batch))
                    file.flush()
                    os.fsync(file.fileno())
            file.seek(len(header))
            checksum = hashlib.file_digest(file, "sha256").hexdigest()
            file.write(
                trailer(experiment.dataset, checksum, list(digests), np.concatenate(seen), sorted(set(seeds) - {None}))
            )
        sync(partial)
        partial.replace(output)


def _checked(logits: np.ndarray, dtype: str, titles: Sequence[str]) -> np.ndarray:
    fits = (np.abs(logits) <= np.finfo(dtype).max).all((0, 1))
    if not fits.all():
        raise InputError(f"{titles[int(fits.argmin())]} gives logits that are not finite in {dtype}. Leave it out.")
    return logits.astype(dtype)
