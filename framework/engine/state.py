"""Everything that training changes, and its form in a checkpoint."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from ..base.files import Arrays
from ..contracts import Optimizer
from ..hardware.cluster import Cluster
from ..nets.layout import Layout, NestLayout, flatten
from .loss_checks import UPDATE_METRICS
from .loss_scale import INITIAL_LOSS_SCALE
from .memory import Memory
from .objective import Objective

# The parts of the state that move by the mean of what the micro-batches propose.
STATISTICS = ("statistics", "loss_statistics", "optimizer_statistics")


class State(NamedTuple):
    """Flat float32 vectors."""

    # The model's trainable weights, then the loss's.
    weights: tf.Tensor
    statistics: tf.Tensor
    loss_statistics: tf.Tensor
    optimizer_statistics: tf.Tensor
    optimizer: tf.Tensor
    # The weights of a teacher that follows the student; empty for any other.
    teacher: tf.Tensor
    # The moving average of the model's weights and statistics; empty without one.
    ema: tf.Tensor
    # The scale, and the updates since it changed.
    loss_scale: tf.Tensor
    # The sums of the metrics since the last log line.
    tally: tf.Tensor


def is_finite(*tensors: tf.Tensor) -> tf.Tensor:
    return tf.reduce_all([tf.reduce_all(tf.math.is_finite(tensor)) for tensor in tensors if tensor.shape != [0]])


class Replicated:
    """A flat vector with a copy on every replica. All start from the chief's."""

    def __init__(self, strategy: tf.distribute.Strategy, vector: np.ndarray) -> None:
        self._copies: Sequence[tf.Variable] = ()
        if vector.size:  # TensorFlow crashes when it sends an empty tensor to other workers.
            with strategy.scope():
                self._copies = strategy.experimental_local_results(tf.Variable(vector, trainable=False))

    def read(self, replica: int) -> tf.Tensor:
        """The copy of a local replica."""
        return self._copies[replica].read_value() if self._copies else tf.zeros([0])

    def assign(self, vector: tf.Tensor | np.ndarray, replica: int | None = None) -> None:
        """To one local replica's copy, or to all."""
        for copy in self._copies if replica is None else self._copies[replica : replica + 1]:
            copy.assign(vector)

    def numpy(self, replica: int = 0) -> np.ndarray:
        """This waits for the device."""
        return self._copies[replica].numpy() if self._copies else np.zeros(0, np.float32)


class StateStore:
    """The state, on every replica, and a layout for each of its vectors. Without a cluster it has only the layouts."""

    def __init__(
        self,
        cluster: Cluster | None,
        objective: Objective,
        optimizer: Optimizer,
        keeps_ema: bool,
        fixed_teacher: Replicated | None = None,
    ) -> None:
        network, teacher = objective.network, objective.teacher
        model, trained = network.arrays(), [*network.weights().values(), *objective.loss_weights.values()]
        self.model, self.model_weight_size = Layout(model), network.parameters
        self.weights, self.statistics = NestLayout(trained), Layout(network.statistics())
        self.loss_statistics = Layout(objective.loss_statistics)
        self.optimizer = NestLayout(optimizer.init([tf.constant(value) for value in trained]))
        self.optimizer_statistics = NestLayout(dict(optimizer.statistics([tf.constant(value) for value in trained])))
        self.teacher = NestLayout(list(teacher.weights) if teacher else [])
        self._evaluated, self._constrained = optimizer.evaluated, objective.constrained
        self.follow = teacher.follow if teacher and teacher.follows else None
        self.memory = Memory(objective.loss.memory, cluster.devices if cluster else (), objective.plan.batch_size)

        groups = self.initial = {
            "model": model,
            "loss": objective.loss_weights,
            "loss_statistics": objective.loss_statistics,
            "optimizer": self.optimizer.initial,
            "optimizer_statistics": self.optimizer_statistics.initial,
            "teacher": self.teacher.initial if self.follow else {},
            "ema": model if keeps_ema else {},
            "loss_scale": {"scale": np.array(INITIAL_LOSS_SCALE), "age": np.array(0.0)},
            "tally": dict.fromkeys([*objective.metric_names, *UPDATE_METRICS], np.array(0.0)),
        }
        self._layouts = {group: Layout(arrays) for group, arrays in groups.items()}
        # Names that the checkpoint did not have. Their sums lack its steps, so they wait for the next line.
        self._untallied: set[str] = set()
        vectors = self._pack(groups)
        self.sizes = [vector.size for vector in vectors]
        if cluster:
            fixed = [] if self.follow else list(self.teacher.initial.values())
            self.fixed_teacher = fixed_teacher or Replicated(cluster.strategy, flatten(fixed))
            self.variables = State(*(Replicated(cluster.strategy, vector) for vector in vectors))
            self.initial = {}

    def read(self, replica: int) -> State:
        return State(*(variable.read(replica) for variable in self.variables))

    def read_teacher(self, state: State, replica: int) -> tf.Tensor:
        return state.teacher if self.follow else self.fixed_teacher.read(replica)

    def assign(self, state: State, replica: int | None = None) -> None:
        for variable, value in zip(self.variables, state, strict=True):
            variable.assign(value, replica)

    def restore(self, groups: Mapping[str, Arrays], by_position: bool = False) -> None:
        """`by_position` is for a run that computes what it did, and so differs at most in its names."""
        if by_position:
            groups = self._with_todays_names(groups)
        self.memory.restore(groups.get("memory", {}))
        stored, names = groups.get("tally", {}), self._layouts["tally"].names
        self._untallied = set(names) - stored.keys() if stored.get("updates") else set()
        self.assign(self._pack({**groups, "tally": {name: stored.get(name, np.array(0.0)) for name in names}}))

    def _with_todays_names(self, groups: Mapping[str, Arrays]) -> dict[str, Arrays]:
        names = {group: layout.names for group, layout in self._layouts.items() if group != "tally"}
        names["memory"] = self.memory.blocks.names
        renamed = {group: dict(zip(own, groups[group].values(), strict=True)) for group, own in names.items() if own}
        return {**groups, **renamed}

    def to_arrays(self) -> dict[str, Arrays]:
        """All but the memory, which can be large."""
        state = State(*(variable.numpy() for variable in self.variables))
        model_weights, own = np.split(state.weights, [self.model_weight_size])
        vectors = state._asdict() | {"model": np.concatenate([model_weights, state.statistics]), "loss": own}
        groups = {
            group: layout.unpack_arrays(vectors[group]) for group, layout in self._layouts.items() if layout.names
        }
        return groups | {
            "tally": {name: total for name, total in groups["tally"].items() if name not in self._untallied}
        }

    def evaluated_weights(self, groups: Mapping[str, Arrays]) -> dict[str, Arrays]:
        """Of the "model" and the "loss" in these `groups`, the weights that the optimizer has evaluated otherwise."""
        changed: dict[str, Arrays] = {"model": {}, "loss": {}}
        if not self._evaluated:
            return changed
        trained = [(group, name) for group in ("model", "loss") for name in groups.get(group, {})]
        trained = [(group, name) for group, name in trained if group == "loss" or name not in self.statistics.names]
        state = self.optimizer.unpack(tf.constant(self.optimizer.pack_arrays(groups.get("optimizer", {}))))
        weights = self._evaluated([tf.constant(groups[group][name]) for group, name in trained], state)
        for (group, name), weight in zip(trained, self._constrained(weights), strict=True):
            if not np.array_equal(weight, groups[group][name]):
                changed[group][name] = np.asarray(weight)
        return changed

    def take_metric_sums(self) -> dict[str, float]:
        """The sums since the last call. This waits for the device."""
        sums = self.variables.tally.numpy()
        self.variables.tally.assign(np.zeros_like(sums))
        untallied, self._untallied = self._untallied, set()
        totals = zip(self._layouts["tally"].names, sums.tolist(), strict=True)
        return {name: total for name, total in totals if name not in untallied}

    def _pack(self, groups: Mapping[str, Arrays]) -> State:
        vectors = {group: layout.pack_arrays(groups.get(group, {})) for group, layout in self._layouts.items()}
        model_weights, statistics = np.split(vectors.pop("model"), [self.model_weight_size])
        return State(weights=np.concatenate([model_weights, vectors.pop("loss")]), statistics=statistics, **vectors)
