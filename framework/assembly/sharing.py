"""Which runs can share a training step, and which of those a teacher's pass."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np

from ..base.files import digest
from ..contracts import Replaying
from ..data.batches import Batches
from ..hardware.cluster import Cluster
from ..storage.identity.graphs import graph_digest
from .experiment import Experiment

# One process has one value of each.
OF_THE_PROCESS = ("tf32", "deterministic", "max_examples_per_pass", "time_limit_seconds", "profile_steps")


def sharing_batches(experiments: Mapping[int, Experiment]) -> list[list[int]]:
    """The keys, in groups. A run whose teacher needs nothing in the batch can join one whose teacher does."""
    if len(experiments) < 2:
        return [[key] for key in experiments]
    groups: list[tuple[str, set[str], list[int]]] = []
    for key, experiment in experiments.items():
        of_student, of_teacher = _students_batches(experiment), {_teachers_part_of_batches(experiment)} - {""}
        for their_student, their_teacher, keys in groups:
            if of_student and their_student == of_student and len(their_teacher | of_teacher) <= 1:
                their_teacher |= of_teacher
                keys.append(key)
                break
        else:
            groups.append((of_student, of_teacher, [key]))
    return [keys for _, _, keys in groups]


def batches_for(experiments: Sequence[Experiment]) -> Batches:
    """Those of one group. A run with fewer random layers than another takes the first of the seeds."""
    if len(experiments) == 1:
        return experiments[0].batches
    fullest = max(experiments, key=lambda each: (bool(_teachers_part_of_batches(each)), each.plan.epochs))
    longest = max(experiments, key=lambda each: each.plan.epochs)
    seed_count = max(each.batches.seed_count for each in experiments)
    return dataclasses.replace(fullest.batches, order=longest.order, seed_count=seed_count)


def have_one_teacher(first: Experiment, second: Experiment) -> bool:
    """Whether they have the same fixed teacher."""
    return bool(_teacher(first)) and _teacher(first) == _teacher(second)


def _students_batches(experiment: Experiment) -> str:
    """A digest of what its student sees in each step, and of how it uses the hardware. "" if it cannot share."""
    order, config, teacher = experiment.order, experiment.config, experiment.training_teacher
    if order.reads_memory:
        return ""
    epochs = [digest(order(epoch)) for epoch in range(experiment.plan.epochs if order.sampler else 1)]
    bare = dataclasses.replace(
        experiment.batches,
        views=experiment.method.views.without_teacher(),
        teacher=teacher if isinstance(teacher, Replaying) else None,
        cluster=Cluster([Cluster.host]),
        seed_count=0,
    )
    views = graph_digest(bare.traced(reads_teacher=False).graph), config["augmentation"], config["mix"]
    sizes = experiment.data.sizes.teacher.image_shape
    data = experiment.data.fingerprints["training_data"], np.asarray(experiment.dataset.train.labels)
    hardware = experiment.xla, experiment.cluster.devices, [config[key] for key in OF_THE_PROCESS]
    return digest(repr((config["seed"], config["shuffle"], views, sizes, hardware)), epochs, *data)


def _teachers_part_of_batches(experiment: Experiment) -> str:
    """Names what its batches carry for the teacher: stored outputs, or further views. "" for nothing."""
    teacher = experiment.training_teacher
    if isinstance(teacher, Replaying):
        return digest(_teacher(experiment), list(experiment.method.loss.teacher_features))
    if teacher and not teacher.sees_images:
        return _teacher(experiment) or str(id(teacher))
    return "" if experiment.method.views.are_shared else "its own views"


def _teacher(experiment: Experiment) -> str:
    teacher = experiment.training_teacher
    if not teacher or teacher.follows:
        return ""
    # A cached teacher's code is in the identity, and not in its fingerprint.
    known = experiment.config["teacher"], experiment.precision, sorted(experiment.cached_runs)
    prints = teacher.fingerprint, experiment.fingerprints["teacher_order"]
    return digest(repr(known), prints, *map(np.asarray, teacher.weights))
