"""One forward and backward pass, over one micro-batch or over several at once."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import tensorflow as tf

from ..base.scopes import part
from ..contracts import GradientAt, HookDraws, Optimizer, TeacherOutputs, Tensors, Update
from ..nets.vectorising import vectorised
from .memory import Tables
from .objective import MicroBatch, Objective, Trained
from .parts import Parts
from .proposals import Declared, Proposals
from .state import State, StateStore, is_finite

Take = Callable[[Tensors, tf.Tensor | None], Tensors]


class Results(NamedTuple):
    """What micro-batches add to the step, as flat vectors."""

    gradient: tf.Tensor
    # The shares of it that the optimizer has asked for.
    parts: tf.Tensor
    # The number of passes that overflowed.
    overflows: tf.Tensor
    # Changes, not values, since their mean leaves what no one moves bit for bit as it was.
    optimizer_statistics: tf.Tensor
    statistics: tf.Tensor
    loss_statistics: tf.Tensor
    metrics: tf.Tensor
    # Rows of the loss's memory. Unlike the rest, they are not averaged.
    rows: tf.Tensor


class Start(NamedTuple):
    """All that a micro-batch reads besides its examples, as it was when the step began."""

    state: State
    teacher_weights: tf.Tensor
    tables: Tables
    epoch: tf.Tensor


class Scores(NamedTuple):
    """The results of a forward pass."""

    loss: tf.Tensor
    # The very tensors that the loss is made of.
    terms: dict[str, tf.Tensor]
    # The last four of the `Results`, as one vector.
    report: tf.Tensor


class Passes:
    """A pass reads the state of the step's start and only proposes changes. That is why the split does not matter."""

    def __init__(self, objective: Objective, optimizer: Optimizer, store: StateStore) -> None:
        self._objective, self._optimizer, self._store = objective, optimizer, store
        self.scales_loss = objective.scales_loss
        self.parts = Parts(optimizer.parts, objective.metric_names, store.weights)
        self.sizes = Results(
            gradient=store.weights.size,
            parts=self.parts.size,
            overflows=1,
            optimizer_statistics=store.optimizer_statistics.size,
            statistics=store.statistics.size,
            loss_statistics=store.loss_statistics.size,
            metrics=len(objective.metric_names),
            rows=store.memory.blocks.size,
        )

    def over_one(self, start: Start, batch: MicroBatch, teacher: TeacherOutputs, now: Update) -> tf.Tensor:
        """A micro-batch's `Results`, as one vector. The optimizer's hook may take its gradient at several points."""
        store, scale, parts = self._store, start.state.loss_scale[0], tf.zeros([self.parts.size])
        reports: Tensors = []
        overflows = [tf.zeros([1])]

        def one_pass(weights: Tensors) -> tuple[Tensors, tf.Tensor]:
            with tf.GradientTape() as tape:
                tape.watch(weights)
                scores = self.forward(start, weights, batch, teacher)
                loss = scores.loss * scale if self.scales_loss else scores.loss
            reports.append(scores.report)
            both = _gradients(tape, loss, weights), self.parts.gradients(loss, scores.terms, weights)
            return tf.nest.map_structure(lambda each: each / scale, both) if self.scales_loss else both

        @part("engine")
        def take(weights: Tensors, when: tf.Tensor | None) -> Tensors:
            nonlocal parts
            # The first pass gives the metrics and the proposals, so it is never inside a branch.
            if when is None or not reports:
                gradients, parts = one_pass(weights)
            else:
                skipped = [tf.zeros(each.shape) for each in weights], parts
                gradients, parts = tf.cond(when, lambda: one_pass(weights), lambda: skipped)
            if self.scales_loss:
                overflows.append(tf.cast(~is_finite(store.weights.pack(gradients)), tf.float32)[None])
            return gradients

        gradients, proposals = self._through_hook(take, start.state, self.weights(start), now, batch.number)
        changes = store.optimizer_statistics.pack(proposals.values) - start.state.optimizer_statistics
        return tf.concat([store.weights.pack(gradients), parts, tf.add_n(overflows), changes, reports[0]], 0)

    def over_several(self, start: Start, batches: MicroBatch, teacher: TeacherOutputs) -> tf.Tensor:
        """The sum of the `Results` of stacked micro-batches, in one pass. The optimizer must have no hook."""
        weights = self.weights(start)

        def forward(each: tuple[MicroBatch, tf.Tensor, dict[str, Tensors]]) -> Scores:
            return self.forward(start, weights, each[0], TeacherOutputs(*each[1:]))

        with tf.GradientTape() as tape:
            tape.watch(weights)
            scores = vectorised(forward, (batches, teacher.logits, teacher.features))
            loss = tf.reduce_sum(tf.broadcast_to(scores.loss, batches.number.shape))
        gradient = self._store.weights.pack(_gradients(tape, loss, weights))
        parts = self.parts.gradients(loss, scores.terms, weights)
        unchanged = tf.zeros([self.sizes.overflows + self.sizes.optimizer_statistics])
        return tf.concat([gradient, parts, unchanged, tf.reduce_sum(scores.report, 0)], 0)

    def has_hook(self, start: Start, now: Update) -> bool:
        """Whether the optimizer does anything but take one gradient at the weights. It is found out while tracing."""
        weights, calls = self.weights(start), []

        def take(at: Tensors, when: tf.Tensor | None) -> Tensors:
            calls.append((at, [tf.identity(each) for each in at]))
            return list(calls[-1][1])

        gradients, proposals = self._through_hook(take, start.state, list(weights), now, 0)
        if len(calls) != 1 or proposals.were_made:
            return True
        asked, given = calls[0]
        return list(map(id, [*asked, *gradients])) != list(map(id, [*weights, *given]))

    def weights(self, start: Start) -> Tensors:
        return self._store.weights.unpack(start.state.weights)

    def teach(self, start: Start, batch: MicroBatch, features: Sequence[str] | None = None) -> TeacherOutputs:
        """For one micro-batch, or stacked for several. By default it has the features that this loss needs."""
        names = self._objective.loss.teacher_features if features is None else features

        def outputs_for(one: MicroBatch) -> tuple[tf.Tensor, dict[str, Tensors]]:
            outputs = self._objective.teach(self._store.teacher.unpack(start.teacher_weights), one, names)
            return outputs.logits, {name: list(outputs.features[name]) for name in names}

        if not batch.number.shape.rank:
            return TeacherOutputs(*outputs_for(batch))
        return TeacherOutputs(*vectorised(outputs_for, batch, stacks_all=True))

    def forward(self, start: Start, weights: Tensors, batch: MicroBatch, teacher: TeacherOutputs) -> Scores:
        store, state, objective = self._store, start.state, self._objective
        trained = Trained(
            weights,
            store.statistics.unpack(state.statistics),
            store.loss_statistics.unpack(state.loss_statistics),
            recall=lambda name, rows: tf.gather(start.tables[name], rows),
            teacher_weights=lambda: store.teacher.unpack(start.teacher_weights),
        )
        outcome = objective(trained, batch, teacher, start.epoch)
        report = [
            store.statistics.pack(outcome.statistics) - state.statistics,
            store.loss_statistics.pack(outcome.loss_statistics) - state.loss_statistics,
            tf.stack([outcome.metrics[name] for name in objective.metric_names]),
            store.memory.as_blocks(outcome.rows, batch.number % objective.micro_batches),
        ]
        return Scores(outcome.metrics["loss"], outcome.terms, tf.concat(report, 0))

    def _through_hook(
        self, take: Take, state: State, weights: Tensors, now: Update, number: tf.Tensor | int
    ) -> tuple[Tensors, Proposals]:
        own = self._store.optimizer_statistics.unpack(state.optimizer_statistics)
        proposals, slots = Proposals(own, "the optimizer"), self._store.optimizer.unpack(state.optimizer)
        statistics, draws = Declared(own, "Optimizer.statistics"), HookDraws(self._objective.plan.seed, number)
        gradient_at = GradientAt(take, now, slots, statistics, proposals.propose, draws)
        with part("optimizer"):
            return self._optimizer.gradient(gradient_at, weights), proposals


def _gradients(tape: tf.GradientTape, loss: tf.Tensor, weights: Tensors) -> Tensors:
    gradients = tape.gradient(loss, weights, unconnected_gradients=tf.UnconnectedGradients.ZERO)
    return list(map(tf.convert_to_tensor, gradients))
