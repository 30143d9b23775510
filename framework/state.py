"""Everything that training changes, and its form in a checkpoint."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from .checkpoints import Arrays
from .contracts import Loss, Optimizer
from .layout import Layout
from .loss_scale import INITIAL_LOSS_SCALE
from .network import Network


class State(NamedTuple):
    """Flat float32 vectors."""

    # The model's trainable weights, then the loss's.
    weights: tf.Tensor
    statistics: tf.Tensor
    optimizer: tf.Tensor
    # The moving average of the model's weights and statistics; empty without one.
    ema: tf.Tensor
    # The scale, and the updates since it changed.
    loss_scale: tf.Tensor
    # The sums of the metrics since the last log line.
    tally: tf.Tensor


class StateStore:
    """The state as one variable a field on every replica."""

    def __init__(
        self,
        strategy: tf.distribute.Strategy,
        network: Network,
        loss: Loss,
        optimizer: Optimizer,
        metric_names: Sequence[str],
        keeps_ema: bool,
    ) -> None:
        model = network.arrays()
        own = {name: np.asarray(value, np.float32) for name, value in loss.weights.items()}
        trained = network.weights() | {f"loss:{name}": value for name, value in own.items()}
        self.weights, self.statistics = Layout(trained), Layout(network.statistics())
        self.model_weight_count, self.model_weight_size = len(trained) - len(own), network.parameters

        self.optimizer_structure = optimizer.init([tf.constant(value) for value in trained.values()])
        slots = {
            str(n): np.asarray(slot, np.float32) for n, slot in enumerate(tf.nest.flatten(self.optimizer_structure))
        }
        self.optimizer_structure = tf.nest.map_structure(lambda _: 0, self.optimizer_structure)
        self.optimizer = Layout(slots)

        groups = {
            "model": model,
            "loss": own,
            "optimizer": slots,
            "ema": model if keeps_ema else {},
            "loss_scale": {"scale": np.array(INITIAL_LOSS_SCALE), "age": np.array(0.0)},
            "tally": dict.fromkeys(metric_names, np.array(0.0)),
        }
        self._layouts = {group: Layout(arrays) for group, arrays in groups.items()}
        with strategy.scope():
            self.variables = State(*(tf.Variable(vector, trainable=False) for vector in self._pack(groups)))
        self._strategy = strategy

    def read(self) -> State:
        """Within a replica, its own copy."""
        return State(*(variable.read_value() for variable in self.variables))

    def assign(self, state: State) -> None:
        for variable, value in zip(self.variables, state, strict=True):
            variable.assign(value)

    def restore(self, groups: Mapping[str, Arrays]) -> None:
        self.assign(self._pack(groups))

    def to_arrays(self) -> dict[str, Arrays]:
        state = State(*map(self._local, self.variables))
        model_weights, own = np.split(state.weights, [self.model_weight_size])
        vectors = state._asdict() | {"model": np.concatenate([model_weights, state.statistics]), "loss": own}
        return {group: layout.unpack_arrays(vectors[group]) for group, layout in self._layouts.items() if layout.names}

    def take_tally(self) -> dict[str, float]:
        """The sums since the last call. This waits for the device."""
        sums = self._local(self.variables.tally)
        self.variables.tally.assign(np.zeros_like(sums))
        return dict(zip(self._layouts["tally"].names, sums.tolist(), strict=True))

    def _local(self, variable: tf.Variable) -> np.ndarray:
        return self._strategy.experimental_local_results(variable)[0].numpy()

    def _pack(self, groups: Mapping[str, Arrays]) -> State:
        vectors = {group: layout.pack_arrays(groups.get(group, {})) for group, layout in self._layouts.items()}
        model_weights, statistics = np.split(vectors.pop("model"), [self.model_weight_size])
        return State(weights=np.concatenate([model_weights, vectors.pop("loss")]), statistics=statistics, **vectors)
