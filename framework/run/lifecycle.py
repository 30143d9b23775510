"""The life of a run, which training and a search share: it is found, checked, locked, worked on and finished."""

import contextlib
import functools
import traceback
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import tensorflow as tf

from ..assembly.experiment import Experiment
from ..base import stopping
from ..base.console import log
from ..base.errors import InputError, StillhouseError
from ..base.files import naming_bad_paths
from ..base.locks import locked
from ..config.sources import is_users
from ..hardware.cluster import Cluster, on_chief
from ..hardware.processor import warn_if_slow
from ..storage.identity.record import StoredRun
from ..storage.tracking import catch_up
from .finding import Kind, Run, find_run
from .open_run import OpenRun

Runnable = Mapping[str, Any] | Experiment


class Job(ABC):
    """What is done in a run. Making one writes nothing, and raises an InputError for whatever would stop it.

    Its work calls `run.start`, saves through `run.save`, and ends with `run.finish` unless it stops early.
    """

    kind: ClassVar[Kind]

    @abstractmethod
    def __init__(self, experiment: Experiment, checks_inputs: bool) -> None:
        """The data and the stored networks are checked once, when the run is created."""


SomeJob = TypeVar("SomeJob", bound=Job)


@contextlib.contextmanager
def opened_job(
    job_type: type[SomeJob],
    requested: Experiment,
    workdir: str | Path | None,
    source: str | None = None,
    stop_at_step: int | None = None,
    checks_inputs: bool = True,
) -> Iterator[tuple[SomeJob, OpenRun] | dict[str, Any]]:
    """The job and its locked run, or the summary of one that has finished. Every worker calls it."""
    if requested.settings.time_limit_seconds:
        stopping.limit_time(requested.settings.time_limit_seconds)
    while True:
        run, job = checked_run(job_type, requested, workdir, source, stop_at_step, checks_inputs)
        if job is None and not run.changes:
            log.info("%s has already finished.", run.folder.path)
            on_chief(functools.partial(catch_up, requested.trackers, run.folder, run.identity.settings))
            yield on_chief(run.folder.summary)
            return
        with _locked(run, was_finished=job is None) as is_as_checked:
            if is_as_checked:  # If not, another process has worked here between the check and the lock.
                opened = OpenRun(run, source)
                yield (job, opened) if job else on_chief(opened.accept_as_finished)
                return


@contextlib.contextmanager
def _locked(run: Run, was_finished: bool) -> Iterator[bool]:
    with contextlib.ExitStack() as held:
        folder = run.folder
        on_chief(lambda: held.enter_context(locked(folder.lock_file, wait=False)))
        yield on_chief(lambda: (StoredRun.read(folder), folder.summary_file.is_file()) == (run.stored, was_finished))


def checked_run(
    job_type: type[SomeJob],
    requested: Experiment,
    workdir: str | Path | None,
    source: str | None,
    stop_at_step: int | None = None,
    checks_inputs: bool = True,
) -> tuple[Run, SomeJob | None]:
    """The run, and its job unless it has finished."""
    with requested.cluster.together():
        run = find_run(job_type.kind, requested, workdir, source)
    experiment = run.experiment
    # The workers stay in lockstep only if they also log, save and stop alike.
    cadence = ("log_every_steps", "checkpoint_every_steps", "keep_every_epochs", "evaluators")
    shared = {key: experiment.config[key] for key in cadence} | {"stop_at_step": stop_at_step, "changes": run.changes}
    refuse_disagreement(requested.cluster, run.identity.exact_parts | shared)
    if on_chief(run.folder.summary_file.is_file):
        return run, None
    with requested.cluster.together():
        job = job_type(experiment, checks_inputs and not run.stored)
    warn_if_slow(experiment.precision)
    return run, job


def refuse_disagreement(cluster: Cluster, mine: dict[str, Any]) -> None:
    chief, *others = cluster.gather(mine)
    for index, other in enumerate(others, 1):
        if keys := sorted(key for key in chief | other if chief.get(key) != other.get(key)):
            lines = [f"{key}: {chief.get(key)} on the chief, {other.get(key)} on worker {index}" for key in keys]
            raise InputError("the workers' configs differ:\n  " + "\n  ".join(lines) + "\nGive all the same command.")


def as_experiment(config: Runnable, accept_code_change: bool = False, **objects: Any) -> Experiment:
    """`objects` are a `dataset`, a `student` and a `teacher`, or None."""
    objects = {name: each for name, each in objects.items() if each is not None}
    if not isinstance(config, Experiment):
        config = Experiment(config, **objects, accept_code_change=accept_code_change)
    elif accept_code_change or objects:
        accept, objects = accept_code_change or config.accept_code_change, config.given._asdict() | objects
        config = Experiment(config.config, **objects, decisions=config.decisions, accept_code_change=accept)
    if not config.cluster.is_chief:
        log.setLevel("WARNING")
    return config


@contextlib.contextmanager
def command() -> Iterator[None]:
    """Within this block signals ask to stop, and the usual failures become messages."""
    try:
        with stopping.listening(), naming_bad_paths():
            yield
    except (MemoryError, tf.errors.ResourceExhaustedError) as error:
        raise StillhouseError(
            "the memory ran out. Set max_examples_per_pass to micro_batch_size or a small multiple of it, or lower "
            "eval_batch_size. On a GPU, XLA_FLAGS=--xla_gpu_command_buffer_scheduling_mode=LHS saves memory too. None "
            "of these changes the experiment. Otherwise lower micro_batch_size or the model's size, or ask for more "
            "memory."
        ) from error
    except AttributeError as error:
        if "'SymbolicTensor' object has no attribute 'numpy'" not in str(error):
            raise
        raise InputError(
            f"{_place_of(error)} calls .numpy(), but training traces it into a graph, where tensors have no values. "
            "Remove the call, or pass --mode=debug."
        ) from error
    except tf.errors.OperatorNotAllowedInGraphError as error:
        raise InputError(
            f"{_place_of(error)} uses a tensor in Python's own `if`, `for` or `and`. "
            "It is traced into a graph, so use tf.where and TensorFlow's other operations."
        ) from error


def _place_of(error: Exception) -> str:
    place = next((each for each in traceback.extract_tb(error.__traceback__)[::-1] if is_users(each.filename)), None)
    return f"{place.filename}, line {place.lineno}," if place else "a plugin"
