"""The checks on the data and on stored networks, which a run must pass when it is created."""

import json
from collections.abc import Mapping, Sequence

import keras
import numpy as np

from ..base.errors import InputError
from ..contracts import Teacher
from ..contracts.datasets import other_labels
from ..data.leaks import refuse_seen
from ..engine.inference import Inference
from ..nets.network import Network
from ..storage.custom_objects import build_stored
from ..storage.fitting import InitialNetwork
from ..storage.identity.networks import custom_sources
from .data import Data
from .vetting import vet_network


def check_inputs(
    data: Data, inference: Inference, networks: Sequence[InitialNetwork], seen: Mapping[str, np.ndarray]
) -> None:
    """For training and for scoring. `seen` has the checksums of the images that each stored network has trained on."""
    if objections := [*data.dataset.objections, *(each.objection for each in networks if each.objection)]:
        raise InputError(objections[0])
    for title, checksums in seen.items():
        refuse_seen(title, checksums, data.dataset, data.validation, data.rows)
    for network in networks:
        if not network.has_new_head:
            vet_network(inference, data.labelled_rows, Network(network.model), network.stored, network.title)


def check_can_be_loaded(student: keras.Model) -> None:
    """A model that was passed in memory may have layers that nothing could find again."""
    try:
        build_stored(json.loads(student.to_json()), [each.text for each in custom_sources(student)])
    except Exception:  # Any layer may object, in its own way.
        raise InputError(
            f"the model {student.name} could not be loaded again after training. Define its own layers at the top "
            "level of a file or a notebook, and in place of a lambda give a named function."
        ) from None


def check_what_is_learned_from(data: Data, networks: Sequence[InitialNetwork], teacher: Teacher | None) -> None:
    """For training alone."""
    objections = list(teacher.objections if teacher else ())
    for network in networks:
        network.stored.refuse_unfinished()
        if network.stored.untrainable:
            objections.append(
                f"{network.title} would not train as it does in PyTorch: {network.stored.untrainable}. Use it as a "
                "teacher, or fine-tune another model."
            )
        objections += other_labels([network.stored.label_seed], data.dataset, network.title)
    if objections:
        raise InputError(objections[0])
