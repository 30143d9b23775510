"""A run's step as one graph that is the same on all hardware: one micro-batch, stock kernels, no devices and no XLA."""

import copy
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from ..base.scopes import part
from ..config.settings import Settings
from ..contracts import Optimizer, Teacher, TeacherOutputs, Tensors, Update
from ..nets.kernels import stock_kernels
from .objective import MicroBatch, Objective
from .passes import Passes, Results, Start
from .state import State, StateStore
from .update import Updater, weight_decays


class CanonicalStep(NamedTuple):
    # It has the evaluated network too.
    graph: tf.Graph
    initial_state: list[np.ndarray]
    # Stand-ins for the loss's memory, which the graph does not keep alive.
    tables: dict[str, tf.Variable]


def can_be_traced(teacher: Teacher | None) -> bool:
    """One that has slow work to do first may not be able to predict before it."""
    return teacher is None or type(teacher).prepare is Teacher.prepare


def canonical_step(objective: Objective, optimizer: Optimizer, settings: Settings, batch: MicroBatch) -> CanonicalStep:
    """`batch` holds specs."""
    if (teacher := objective.teacher) and not can_be_traced(teacher):
        objective = copy.copy(objective)
        objective.teacher = _Blank(teacher, objective.dataset.classes)
    store = StateStore(None, objective, optimizer, keeps_ema=settings.ema_decay > 0)
    passes, decays = Passes(objective, optimizer, store), weight_decays(store, settings)
    updater, memory = Updater(objective, optimizer, settings, store, passes.parts), objective.loss.memory
    tables = {name: tf.Variable(tf.zeros([1, *np.shape(table)[1:]]), False) for name, table in memory.items()}

    def step(state: State, fixed_teacher: tf.Tensor, batch: MicroBatch, indices: tf.Tensor, clock: tf.Tensor) -> object:
        start = Start(state, state.teacher if store.follow else fixed_teacher, tables, epoch=clock[0])
        now = Update(clock[1], clock[2], decays)
        sums = Results(*tf.split(passes.over_one(start, batch, passes.teach(start, batch), now), passes.sizes))
        return updater(state, tables, sums, indices, now), evaluated_logits(state, batch.images)

    def evaluated_logits(state: State, images: tf.Tensor) -> tf.Tensor:
        weights = store.weights.unpack(state.weights)
        if optimizer.evaluated:
            with part("optimizer"):
                weights = optimizer.evaluated(weights, store.optimizer.unpack(state.optimizer))
        arrays = [*weights[: len(objective.network.weight_names)], *store.statistics.unpack(state.statistics)]
        with part("model"):
            return objective.network(arrays, tf.cast(images, tf.float32)).logits

    state = State(*(tf.TensorSpec([size]) for size in store.sizes))
    specs = tf.TensorSpec([store.teacher.size]), batch, tf.TensorSpec([settings.batch_size], tf.int64)
    with stock_kernels():
        traced = tf.function(step, autograph=False).get_concrete_function(state, *specs, tf.TensorSpec([3]))
    # The loss's memory last, and without the metrics' sums, which have the names of its terms.
    groups = [arrays for name, arrays in store.initial.items() if name != "tally"]
    initial_state = [np.asarray(each) for arrays in (*groups, memory) for each in arrays.values()]
    return CanonicalStep(traced.graph, initial_state, tables)


class _Blank(Teacher):
    """Outputs of the teacher's shapes."""

    def __init__(self, teacher: Teacher, classes: int) -> None:
        self._teacher, self._classes, self.count = teacher, classes, teacher.count

    def predict(self, weights: Tensors, views: tf.Tensor, stored: tf.Tensor, features: Sequence[str]) -> TeacherOutputs:
        def blank(*shape: int) -> tf.Tensor:
            return tf.fill([*views.shape[:2], *shape], 0.0)

        maps = {name: [blank(*shape) for shape in self._teacher.feature_shapes(name)] for name in features}
        return TeacherOutputs(blank(self._classes, self.count), maps)
