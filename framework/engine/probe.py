"""The `Probe` of the contract: the loss's landscape around a network's weights."""

import numpy as np
import tensorflow as tf

from ..base.errors import InputError
from ..base.files import Arrays
from ..base.stopping import heartbeat
from ..contracts import UNLABELLED
from ..nets.layout import Layout, flatten
from ..nets.network import Network
from .inference import Inference


class HessianProbe:
    """One network's loss and its derivatives, which are traced once for all evaluations. `at` aims it at weights."""

    def __init__(self, inference: Inference, network: Network, batch_size: int) -> None:
        self._inference, self._network, self._batch_size = inference, network, batch_size
        self._layout, self._derivative = Layout(network.arrays()), tf.function(self._of_a_batch, autograph=False)
        self._rows, self._batches = np.zeros(0), list[tuple[tf.Tensor, tf.Tensor]]()

    def at(self, arrays: Arrays, is_trial: bool = False) -> "HessianProbe":
        """In a trial it computes one batch of each kind, so that a layer without a derivative shows before training."""
        self.weights, self._statistics = np.split(flatten(list(arrays.values())), [self._network.parameters])
        self._tried: dict[int, np.ndarray] | None = {} if is_trial else None
        return self

    def loss(self, rows: np.ndarray, at: np.ndarray | None = None) -> float:
        return float(self._mean(0, rows, self.weights, at))

    def gradient(self, rows: np.ndarray, at: np.ndarray | None = None) -> np.ndarray:
        return self._mean(1, rows, self.weights, at)

    def hessian_times(self, rows: np.ndarray, vector: np.ndarray, at: np.ndarray | None = None) -> np.ndarray:
        return self._mean(2, rows, vector, at)

    def _mean(self, order: int, rows: np.ndarray, vector: np.ndarray, at: np.ndarray | None) -> np.ndarray:
        given = [tf.constant(each, tf.float32) for each in (self.weights if at is None else at, vector)]
        if any(each.shape != self.weights.shape for each in given):
            raise InputError(f"an evaluator probes with a vector of another shape. Give {self.weights.shape}.")
        if self._tried is not None and order in self._tried:
            return self._tried[order].copy()
        total, statistics = tf.zeros([]), tf.constant(self._statistics)
        for images, shares in self._batches_of(np.asarray(rows))[: None if self._tried is None else 1]:
            heartbeat()
            try:
                total += self._derivative(order, *given, statistics, images, shares)
            except LookupError as error:
                raise InputError(f"an evaluator probes a derivative that the model lacks: {error}") from None
        if self._tried is not None:
            self._tried[order] = np.zeros(total.shape, np.float32)
        return total.numpy()

    def _batches_of(self, rows: np.ndarray) -> list[tuple[tf.Tensor, tf.Tensor]]:
        """Images, and labels that are weighed for the mean. The last batch is filled up with examples of no weight."""
        split, size = self._inference.dataset.train, min(self._batch_size, len(rows))
        if not len(rows) or UNLABELLED in split.labels[rows]:
            raise InputError("an evaluator probes no examples, or unlabelled ones. Give the indices of labelled ones.")
        if not np.array_equal(rows, self._rows):
            self._rows, self._batches = rows.copy(), []
            for batch in np.split(rows, range(size, len(rows), size)):
                labels = np.pad(split.labels[batch], (0, size - len(batch)), constant_values=UNLABELLED)
                shares = tf.one_hot(labels, self._inference.dataset.classes) / len(rows)
                self._batches.append((self._inference.images(split, np.resize(batch, size)), shares))
        return self._batches

    def _of_a_batch(
        self,
        order: int,
        weights: tf.Tensor,
        vector: tf.Tensor,
        statistics: tf.Tensor,
        images: tf.Tensor,
        shares: tf.Tensor,
    ) -> tf.Tensor:
        logits = self._network(self._layout.unpack(tf.concat([weights, statistics], 0)), images).logits
        result = -tf.reduce_sum(shares * tf.nn.log_softmax(logits))
        for direction in (None, vector)[:order]:
            (result,) = tf.gradients(result, weights, direction, unconnected_gradients="zero")
        return result
