"""One run within a training step: its state, and its passes and its update over that state."""

import numpy as np
import tensorflow as tf

from ..config.settings import Settings
from ..contracts import Optimizer, Schedule, Update
from ..hardware.cluster import Cluster
from .clocks import Clocks
from .objective import Objective
from .passes import Passes, Results, Start
from .state import Replicated, StateStore
from .update import Updater, weight_decays


class Learner:
    """One that is `taught_like` another has the same fixed teacher, and shares that teacher's weights and outputs."""

    def __init__(
        self,
        objective: Objective,
        optimizer: Optimizer,
        schedule: Schedule,
        settings: Settings,
        cluster: Cluster,
        xla: bool,
        taught_like: "Learner | None" = None,
    ) -> None:
        self.objective, self.settings, self.cluster, self.xla = objective, settings, cluster, xla
        fixed_teacher = taught_like.store.fixed_teacher if taught_like else None
        self.store: StateStore = StateStore(cluster, objective, optimizer, settings.ema_decay > 0, fixed_teacher)
        self.clocks = Clocks(schedule, objective.plan, cluster, xla)
        self.passes = Passes(objective, optimizer, self.store)
        self.decays = weight_decays(self.store, settings)
        self._updater = Updater(objective, optimizer, settings, self.store, self.passes.parts)
        self._diverged_at = Replicated(cluster.strategy, np.zeros(1, np.int64))

    def diverged_at(self) -> int:
        """The number, from 1, of the first step that was not finite, or 0. This waits for the device."""
        return self._diverged_at.numpy().item()

    def forget_divergence(self) -> None:
        self._diverged_at.assign(np.zeros(1, np.int64))

    def read(self, replica: int, vector: tf.Tensor) -> tuple[Start, Update]:
        store, clock = self.store, self.clocks.read(vector)
        state = store.read(replica)
        start = Start(state, store.read_teacher(state, replica), store.memory.tables(replica), clock.epoch)
        return start, Update(clock.step, clock.learning_rate, self.decays)

    def update(self, replica: int, clock: tf.Tensor, sums: tf.Tensor, indices: tf.Tensor) -> None:
        start, now = self.read(replica, clock)
        results = Results(*tf.split(sums, self.passes.sizes))
        state, healthy = self._updater(start.state, start.tables, results, indices, now)
        self.store.assign(state, replica)
        first, this = self._diverged_at.read(replica), self.clocks.read(clock).number + 1
        self._diverged_at.assign(tf.where(healthy | (first > 0), first, this), replica)
