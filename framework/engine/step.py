"""One training step, of one run or of several that see the same batch.

1. Each replica sums the results of its micro-batches, in as few passes as `packing.py` allows.
2. One all-reduce of one flat vector.
3. Each replica makes the same update, in place.

Under XLA, the whole step of a lone replica is one compiled call. An all-reduce cannot be compiled, so several replicas
each make two calls, with nothing else between them.
"""

import functools
from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from ..base.calls import LeanFunction, Unstacker
from ..base.console import log
from ..contracts import TeacherOutputs, Tensors, Update
from ..data.batches import ReplicaBatch
from ..hardware.devices import tensor_float_32
from ..hardware.programs import Program
from .learner import Learner
from .objective import MicroBatch
from .packing import Packing, choose_packing
from .passes import Start


class Step:
    """Advances the state of each learner. Calling it never waits for the device.

    The learners agree in their batches and in how they use the hardware, so the first speaks for all.
    """

    def __init__(self, learners: Sequence[Learner]) -> None:
        self.learners, first = list(learners), learners[0]
        self._objective, self._settings = first.objective, first.settings
        self._cluster, self._xla = first.cluster, first.xla
        self._sizes = [sum(each.passes.sizes) for each in learners]
        self._votes_on_devices = functools.cache(self._copy_votes)
        self._compiled_pass = tf.function(self._pass, jit_compile=self._xla, autograph=False)
        self._compiled_update = tf.function(self._update, jit_compile=self._xla, autograph=False)
        # Both follow from the shapes of the first batch.
        self.packing: Packing | None = None
        self._run: LeanFunction | None = None

    def __call__(self, shares: Sequence[ReplicaBatch], step: int, votes: tuple[bool, ...] = ()) -> tf.Tensor | None:
        """Makes update number `step`, from 0. The workers' `votes` ride on the all-reduce, and come back summed."""
        function = self._run or self.function(shares[0])
        with tensor_float_32(self._settings.tf32):
            results = function(*self.arguments(shares, step, votes))
        return results[0] if votes else None

    def eagerly(self, shares: Sequence[ReplicaBatch], step: int) -> None:
        """The same update without a graph, on a lone replica."""
        self.packing, before = Packing(1, is_unrolled=True), tf.config.functions_run_eagerly()
        tf.config.run_functions_eagerly(True)
        try:
            self._alone(self._sum_of_passes, *map(tf.convert_to_tensor, self.arguments(shares, step, ())))
        finally:
            tf.config.run_functions_eagerly(before)

    def wait(self) -> None:
        """Until the device has done the steps so far."""
        self.learners[0].diverged_at()

    def arguments(
        self, shares: Sequence[ReplicaBatch], step: int, votes: tuple[bool, ...]
    ) -> list[tf.Tensor | np.ndarray]:
        """Those of the `function`: each local replica's clocks and share, and its votes if there are other replicas."""
        clocks = zip(*(each.clocks.at(step) for each in self.learners), strict=True)
        if self._cluster.replicas == 1:
            return [*next(clocks), *shares[0]]
        by_replica = zip(clocks, shares, self._votes_on_devices(votes), strict=True)
        return [each for own_clocks, share, own_votes in by_replica for each in (*own_clocks, *share, own_votes)]

    def function(self, share: ReplicaBatch) -> LeanFunction:
        """The step as one function, for shares like this one."""
        cluster, xla = self._cluster, self._xla
        packing = self.packing = self._choose_packing(self._micro_batches(share))
        if xla and (count := share.numbers.shape[0]) > 1:
            log.info("%s", packing.describe(count, self._objective.examples))
        # On a CPU, a loop within XLA is thirty times slower than a loop round it.
        compiles_sum = xla and (packing.is_unrolled or cluster.has_gpus)
        sum_of_passes = tf.function(self._sum_of_passes, jit_compile=compiles_sum, autograph=False)
        is_alone = cluster.replicas == 1
        self._run = (Program if xla else LeanFunction)(
            functools.partial(self._alone if is_alone else self._on_all_replicas, sum_of_passes),
            cluster.host,
            cluster.devices[0],
            jit_compile=compiles_sum and is_alone,
        )
        return self._run

    def _choose_packing(self, batches: MicroBatch) -> Packing:
        """The most cautious that any learner needs, with an equal share of the memory for each."""
        if not self._xla:  # The fused batch norm of a micro-batch is then faster than a joined one.
            return Packing(1, batches.number.shape[0] == 1, "XLA is off")
        limits = self._cluster.device_memory // len(self.learners), self._settings.max_examples_per_pass

        def of(learner: Learner) -> Packing:
            return choose_packing(learner.passes, lambda: learner.read(0, tf.zeros([2], tf.float64)), batches, *limits)

        packings = list(map(of, self.learners))
        return min(packings)._replace(is_unrolled=all(each.is_unrolled for each in packings))

    def _alone(self, sum_of_passes: Callable[..., tf.Tensor], *tensors: tf.Tensor) -> list[tf.Tensor]:
        clocks, share = self._apart(tensors)
        votes = self._compiled_update(0, clocks, sum_of_passes(0, clocks, share, tf.zeros([0])), share.indices)
        # TensorFlow optimises a plain graph less if it has no result, which changes its rounding.
        return [] if self._xla else [votes]

    def _on_all_replicas(self, sum_of_passes: Callable[..., tf.Tensor], *tensors: tf.Tensor) -> Sequence[tf.Tensor]:
        cluster, size = self._cluster, len(tensors) // len(self._cluster.devices)

        def on_replica() -> tf.Tensor:
            context = tf.distribute.get_replica_context()
            replica = int(tf.get_static_value(context.replica_id_in_sync_group)) % len(cluster.devices)
            *own, votes = tensors[replica * size :][:size]
            clocks, share = self._apart(own)
            sums = sum_of_passes(replica, clocks, share, votes)
            sums = context.all_reduce("SUM", sums, cluster.communication)
            return self._compiled_update(replica, clocks, sums, share.indices)

        return cluster.strategy.experimental_local_results(cluster.strategy.run(on_replica))

    def _apart(self, tensors: Sequence[tf.Tensor]) -> tuple[Tensors, ReplicaBatch]:
        return list(tensors[: len(self.learners)]), ReplicaBatch(*tensors[len(self.learners) :])

    def _sum_of_passes(self, replica: int, clocks: Tensors, share: ReplicaBatch, votes: tf.Tensor) -> tf.Tensor:
        """The replica's `Results` for each learner, and its votes, as one vector."""
        assert self.packing
        read = [learner.read(replica, clock) for learner, clock in zip(self.learners, clocks, strict=True)]
        starts, times = [start for start, _ in read], [(now.step, now.learning_rate) for _, now in read]
        joined = self.packing.joined
        count = share.numbers.shape[0] // joined
        by_pass = [count, joined] if joined > 1 else [count]
        batches = [tf.reshape(each, [*by_pass, *each.shape[1:]]) for each in self._micro_batches(share)]

        def results_of(index: int | tf.Tensor) -> tf.Tensor:
            return self._compiled_pass(starts, MicroBatch(*(each[index] for each in batches)), times)

        if self.packing.is_unrolled:
            sums = functools.reduce(tf.add, map(results_of, range(count)))
        else:
            _, sums = tf.while_loop(
                lambda index, _: index < count,
                lambda index, sums: (index + 1, sums + results_of(index)),
                (0, tf.zeros(sum(self._sizes))),
                # On a CPU, one small micro-batch leaves threads waiting between its operations.
                parallel_iterations=1 if self._cluster.has_gpus else 2,
            )
        return tf.concat([sums, votes], 0)

    def _pass(self, starts: list[Start], batch: MicroBatch, times: list[tuple[tf.Tensor, tf.Tensor]]) -> tf.Tensor:
        @functools.cache
        def taught_by(teacher: object) -> TeacherOutputs:
            """One pass of a teacher, with the features that any of its students needs."""
            places = [place for place, each in enumerate(self.learners) if each.store.fixed_teacher is teacher]
            features = {name: None for place in places for name in self.learners[place].objective.loss.teacher_features}
            return self.learners[places[0]].passes.teach(starts[places[0]], batch, list(features))

        results = []
        for learner, start, time in zip(self.learners, starts, times, strict=True):
            outputs = taught_by(learner.store.fixed_teacher).with_features(learner.objective.loss.teacher_features)
            if batch.number.shape.rank:
                results.append(learner.passes.over_several(start, batch, outputs))
            else:
                results.append(learner.passes.over_one(start, batch, outputs, Update(*time, learner.decays)))
        return tf.concat(results, 0)

    def _update(self, replica: int, clocks: Tensors, sums: tf.Tensor, indices: tf.Tensor) -> tf.Tensor:
        """Returns the sum of the votes."""
        *results, votes = tf.split(sums, [*self._sizes, sums.shape[0] - sum(self._sizes)])
        for learner, clock, own in zip(self.learners, clocks, results, strict=True):
            learner.update(replica, clock, own, indices)
        return votes

    def _micro_batches(self, share: ReplicaBatch) -> MicroBatch:
        """Stacked on the first axis."""
        indices = tf.gather(share.indices, share.numbers % self._objective.micro_batches)
        fields = share.images, share.teacher_images, share.labels, share.stored
        return MicroBatch(*fields, number=share.numbers, seeds=share.seeds, indices=indices)

    def _copy_votes(self, votes: tuple[bool, ...]) -> list[tf.Tensor]:
        cluster = self._cluster
        return [Unstacker(cluster.host, device)(np.array([votes], np.float32))[0] for device in cluster.devices]
