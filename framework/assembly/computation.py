"""A run's code: what its traced step and batch compute, from which state, in which order and at which rates."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from ..base.errors import within
from ..base.files import digest
from ..config.registry import Plugin, find
from ..config.resolve import Config, plugins_in
from ..config.settings import Settings
from ..config.sources import syntax_digest
from ..contracts import Plan, Replaying, Schedule, Teacher
from ..engine.canonical import can_be_traced, canonical_step
from ..engine.objective import MicroBatch
from ..hardware.cluster import Cluster
from ..storage.identity.code import WHOLE_BATCH, WHOLE_STEP, Code
from ..storage.identity.graphs import GraphCode
from ..storage.identity.networks import initializers_digest
from .data import Data
from .method import Method

MAX_LEARNING_RATES, MAX_EPOCHS = 100_000, 8
IN_PLACE_OF_STATEFUL_DRAWS = {
    "loss": "batch.draws",
    "optimizer": "gradient_at.draws in a gradient hook, and in `update` a tf.random.stateless_* seeded by the step",
    "model": "keras.random with a keras.random.SeedGenerator that the layer owns",
    "augmentation": "its argument `draws`",
    "mix": "its argument `draws`",
}


class Computation(NamedTuple):
    # By the names of the parts.
    code: dict[str, Code]
    # Reasons not to start a run with it.
    objections: list[str]


def computation_of(method: Method, data: Data, settings: Settings, config: Config) -> Computation:
    """`config` has only what plays a part in training."""
    objective, teacher = method.objective, method.objective.teacher
    with within(f"the sampler {settings.sampler and settings.sampler['name']}"):
        order = np.concatenate([method.order(epoch) for epoch in _sampled_epochs(method)])
    with within(title_of_views(config)):
        batch = method.batches(data, Cluster([Cluster.host])).traced(reads_teacher=can_be_traced(teacher))
    share = tf.nest.map_structure(lambda each: tf.TensorSpec(each.shape[1:], each.dtype), batch.structured_outputs)
    fields = share.images, share.teacher_images, share.labels, share.stored, share.numbers, share.seeds, share.indices
    step = canonical_step(objective, method.optimizer, settings, MicroBatch(*fields))

    code: dict[str, Code] = {}
    on_host, objections = {"sampler"}, list(method.loss.objections)
    for graph, whole in ((GraphCode(step.graph), WHOLE_STEP), (GraphCode(batch.graph), WHOLE_BATCH)):
        parts = graph.by_part()
        code |= {f"the {kind}": parts[kind] for kind in parts if kind not in ("", "engine")}
        code[whole] = parts[""].joined_with(parts.get("engine", Code("")))
        on_host |= graph.opaque_parts
        objections += [_against_draw(part, name) for part, name in graph.stateful_draws.items()]
    if teacher and _works_on_host(teacher):
        on_host.add("teacher")
    shapes = [each.shape for each in step.initial_state]
    code["the initial state"] = Code.of((initializers_digest(objective.network.model), shapes), step.initial_state)
    code["the schedule"] = Code.of(digest(_learning_rates(method.schedule, objective.plan)))
    code["the order of the examples"] = Code.of("", [order, data.dataset.train.labels[order]])
    return Computation(code | source_code(each for each in plugins_in(config) if each.kind in on_host), objections)


def _against_draw(part: str, operation: str) -> str:
    remedy = IN_PLACE_OF_STATEFUL_DRAWS.get(
        part, "batch.draws in a loss, gradient_at.draws in a gradient hook, or `draws`"
    )
    return (
        f"the {part or 'step'} draws random numbers with {operation}, whose state no checkpoint holds, so a resumed "
        f"run or another hardware split would give another result. Use {remedy}."
    )


def source_code(plugins: Iterable[Plugin]) -> dict[str, Code]:
    """For plugins that run in Python, where no graph shows what they do."""
    return {f"the source of the {each.kind} {each.name}": Code.of(each.source_digest) for each in plugins}


def evaluator_digests(config: Config) -> dict[str, str]:
    sections = config["evaluators"] or {}
    return {name: digest(options, find("evaluator", name).source_digest) for name, options in sections.items()}


def file_digests(plugins: Iterable[Plugin]) -> dict[str, str]:
    sources = (each.source for each in plugins if each.source)
    return {each.title: syntax_digest(each.text) for each in sources}


def title_of_views(config: Config) -> str:
    return " with ".join(f"the {kind} {config[kind]['name']}" for kind in ("augmentation", "mix") if config[kind])


def _works_on_host(teacher: Teacher) -> bool:
    """Whether it reads, replays, fits or trains something, which no trace shows."""
    return not teacher.sees_images or isinstance(teacher, Replaying) or teacher.is_fitted or not can_be_traced(teacher)


def _sampled_epochs(method: Method) -> list[int]:
    """A sampler may change its rule late in the run. One that reads the memory cannot be asked before then."""
    last = method.objective.plan.epochs - 1 if method.order.sampler and not method.order.reads_memory else 0
    return sorted({round(each) for each in np.linspace(0, last, MAX_EPOCHS)})


def _learning_rates(schedule: Schedule, plan: Plan) -> np.ndarray:
    """Of every step, or of evenly spaced ones in a very long run. In float32, as the step uses them."""
    steps = range(0, plan.total_steps, 1 + plan.total_steps // MAX_LEARNING_RATES)
    return np.array([schedule(step) for step in steps], np.float32)
