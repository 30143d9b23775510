"""The training input. The batch of a step is a pure function of the step, so resuming needs no iterator."""

import contextlib
import functools
import itertools
import math
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from ..base.calls import LeanFunction, Unstacker
from ..base.errors import InputError, within
from ..base.prefetch import prefetched
from ..contracts import Dataset, Draws, Plan, Replaying, Stream, Teacher, stream_key
from ..hardware.cluster import Cluster
from .images import process_images
from .order import Order
from .subsets import fixed_sample
from .views import Views

# Small batches are made several steps at a time, which divides what each costs Python and the copy to a GPU.
MAX_STEPS_AT_ONCE, MAX_VALUES_AT_ONCE = 16, 2**23
# A copy waits for the steps that are queued on the GPU. With this many under way, it overlaps the steps after those.
COPYING_THREADS = 2


class ReplicaBatch(NamedTuple):
    """One replica's part of a batch."""

    # [micro-batches, examples * views, height, width, channels] of bytes or floats. An example's views are adjacent.
    images: tf.Tensor
    # The same for the teacher, or [micro-batches, 0] if it sees the student's
    teacher_images: tf.Tensor
    # [micro-batches, examples, classes]
    labels: tf.Tensor
    # [micro-batches, examples, ...], as the teacher read it
    stored: tf.Tensor
    # [micro-batches]: each one's number in the whole run
    numbers: tf.Tensor
    # [micro-batches, random layers, 2]
    seeds: tf.Tensor
    # [micro-batches of all replicas, examples]: the rows of the training split that make up the whole batch. They
    # are int64, since a GPU leaves most work on int32 to the host.
    indices: tf.Tensor


@dataclass(eq=False)
class Batches:
    """Makes this worker's shares of each step's batch, and reads nothing else."""

    dataset: Dataset
    order: Order
    views: Views
    teacher: Teacher | None
    plan: Plan
    micro_batch_size: int
    cluster: Cluster
    # The number of random layers, in the student and in the loss.
    seed_count: int

    def __post_init__(self) -> None:
        count = self.plan.batch_size // self.micro_batch_size
        if count % self.cluster.replicas:
            raise InputError(
                f"batch_size {self.plan.batch_size} makes {count} micro-batch(es) of micro_batch_size "
                f"{self.micro_batch_size}, which do not divide among {self.cluster.replicas} replicas. Set replicas to "
                f"one of {[each for each in range(1, count + 1) if count % each == 0]}, or start a run with smaller "
                "micro-batches."
            )
        self._share_size = self.plan.batch_size // self.cluster.replicas
        local = len(self.cluster.devices)
        self._replicas = range(self.cluster.index * local, (self.cluster.index + 1) * local)
        host = self.cluster.host
        self._is_large = self._steps_that_fit(stored_values=0) == 1
        self._prepare = LeanFunction(self._for_each_step, host, host, any_length=not self._is_large)
        self._unstackers = [Unstacker(host, device) for device in self.cluster.devices]
        self._replaying = self.teacher if isinstance(self.teacher, Replaying) else None
        self._preview = tf.function(self._teachers_views, autograph=False)

    def try_out(self, title: str) -> None:
        """On copies of one image, so that an augmentation or a mix of the wrong shape is refused before training."""
        size, batch = self._share_size, np.zeros(self.plan.batch_size, np.int64)
        rest = self.dataset.train.labels[batch[:size]], np.zeros((size, 0), np.float32), batch, np.zeros(2, np.int64)

        def prepare(image: np.ndarray) -> Sequence[tf.Tensor]:
            with within(title):
                try:
                    return self._prepare(*(each[None] for each in (image.repeat(size, 0), *rest)))
                except tf.errors.InvalidArgumentError as error:
                    if "EnsureShape" not in error.message:
                        raise
                    raise InputError(f"the images must keep their shape, {self.dataset.image_shape}.") from None

        process_images(self.dataset.train, self.order(0)[:1], prepare)

    def traced(self, reads_teacher: bool) -> Any:
        """The concrete function that makes one replica's share of one step."""
        rows = np.zeros(self._share_size, np.int64)
        stored = (
            self.teacher.read(self.order.rows[:1]) if self.teacher and reads_teacher else np.zeros((1, 0), np.float32)
        )
        specs = (
            self._images_spec(len(rows)),
            tf.TensorSpec(rows.shape, tf.int64),
            tf.TensorSpec([len(rows), *np.shape(stored)[1:]], np.asarray(stored).dtype),
        )
        places = tf.TensorSpec([self.plan.batch_size], tf.int64), tf.TensorSpec([2], tf.int64)
        return tf.function(self._views_and_labels, autograph=False).get_concrete_function(*specs, *places)

    def traced_teachers_views(self) -> tf.Graph:
        """For one example, and so the same under any batch size."""
        numbers = tf.TensorSpec([self.plan.views], tf.int64)
        return self._preview.get_concrete_function(self._images_spec(1), numbers, numbers).graph

    def _images_spec(self, count: int) -> tf.TensorSpec:
        if self.dataset.train.encoded:
            return tf.TensorSpec([count], tf.string)
        image = np.asarray(self.dataset.train.read(self.order.rows[:1]))
        return tf.TensorSpec([count, *image.shape[1:]], image.dtype)

    def between(self, first_step: int, last_step: int) -> Generator[list[ReplicaBatch], None, None]:
        """For each step, a share for each local device, already on it."""
        runs = self._runs_of_steps(first_step, last_step)
        with contextlib.ExitStack() as stack:
            made = stack.enter_context(contextlib.closing(prefetched(self._on_host, runs, 1 + len(self._replicas))))
            if self.cluster.has_gpus:
                ready = stack.enter_context(contextlib.closing(prefetched(self._on_devices, made, COPYING_THREADS)))
            else:
                ready = (self._on_devices(each) for each in made)
            yield from itertools.chain.from_iterable(ready)

    def without_prefetching(self, first_step: int, last_step: int) -> Iterator[list[ReplicaBatch]]:
        for steps in self._runs_of_steps(first_step, last_step):
            yield from self._on_devices(self._on_host(steps))

    def at(self, step: int) -> list[ReplicaBatch]:
        return next(self.without_prefetching(step, step + 1))

    def views_of(self, epoch: int) -> Iterator[tf.Tensor]:
        """The student's micro-batches in an epoch, whichever worker they belong to."""
        steps = range(epoch * self.plan.steps_per_epoch, (epoch + 1) * self.plan.steps_per_epoch)
        rows = self.order(epoch)[: len(steps) * self.plan.batch_size]
        rows = (
            fixed_sample(rows, len(rows)) if self.order.sampler else rows
        )  # Its first rows may be a kind of their own.
        for step, replica in itertools.product(steps, range(self.cluster.replicas)):
            yield from tf.cast(self._shares(rows, range(step, step + 1), replica).images[0], tf.float32)

    def teachers_views(self, rows: np.ndarray, epoch: int) -> tf.Tensor:
        """What a replaying teacher sees of these examples in this epoch, wherever they come in it."""
        indices = tf.constant(rows.repeat(self.plan.views), tf.int64)
        visits = tf.constant(np.resize(np.arange(self.plan.views), len(indices)) + epoch * self.plan.views)
        with tf.device(self.cluster.host):
            return process_images(
                self.dataset.train, rows, lambda each: self._preview(tf.constant(each), indices, visits)
            )

    def _teachers_views(self, images: tf.Tensor, indices: tf.Tensor, visits: tf.Tensor) -> tf.Tensor:
        assert self._replaying
        return self.views.of_teacher(tf.repeat(images, self.plan.views, 0), self._replaying.draws(indices, visits))

    @functools.cached_property
    def _steps_at_once(self) -> int:
        return self._steps_that_fit(np.size(self._stored(self.order.rows[:1], epoch=0)))

    def _steps_that_fit(self, stored_values: int) -> int:
        of_an_example = self.plan.views * math.prod(self.dataset.image_shape) + self.dataset.classes + stored_values
        return min(max(MAX_VALUES_AT_ONCE // (self._share_size * of_an_example), 1), MAX_STEPS_AT_ONCE)

    def _runs_of_steps(self, step: int, last_step: int) -> Iterator[range]:
        """Each lies within one epoch."""
        while step < last_step:
            to_end_of_epoch = self.plan.steps_per_epoch - step % self.plan.steps_per_epoch
            count = min(self._steps_at_once, to_end_of_epoch, last_step - step)
            yield range(step, step + count)
            step += count

    def _on_host(self, steps: range) -> list[ReplicaBatch]:
        rows = self.order(steps[0] // self.plan.steps_per_epoch)
        return [self._shares(rows, steps, replica) for replica in self._replicas]

    def _on_devices(self, stacks: list[ReplicaBatch]) -> list[list[ReplicaBatch]]:
        """From each replica's stack of steps to each step's shares."""
        by_replica = [unstacker.rows(*stack) for unstacker, stack in zip(self._unstackers, stacks, strict=True)]
        return [[ReplicaBatch(*fields) for fields in step] for step in zip(*by_replica, strict=True)]

    def _stored(self, indices: np.ndarray, epoch: int) -> np.ndarray:
        if self._replaying:
            return self._replaying.recall(indices, epoch)
        return self.teacher.read(indices) if self.teacher else np.zeros((len(indices), 0), np.float32)

    def _shares(self, epochs_rows: np.ndarray, steps: range, replica: int) -> ReplicaBatch:
        """A replica's shares of these steps, stacked."""
        (epoch, first), size = divmod(steps[0], self.plan.steps_per_epoch), self.plan.batch_size
        batches = epochs_rows[first * size :][: len(steps) * size].reshape(len(steps), size).copy()
        indices = batches[:, replica * self._share_size :][:, : self._share_size].flatten()
        labels, stored = self.dataset.train.labels[indices], self._stored(indices, epoch)

        def prepare(images: np.ndarray) -> Sequence[tf.Tensor]:
            by_step = [
                np.reshape(each, (len(steps), self._share_size, *np.shape(each)[1:]))
                for each in (images, labels, stored)
            ]
            return self._prepare(*by_step, batches, np.array([(step, replica) for step in steps], np.int64))

        return ReplicaBatch(*process_images(self.dataset.train, indices, prepare))

    def _for_each_step(self, *stacks: tf.Tensor) -> Sequence[tf.Tensor]:
        if self._is_large:  # A loop would copy the views once more, to stack them.
            return [each[None] for each in self._views_and_labels(*(stack[0] for stack in stacks))]
        one_step = tf.function(self._views_and_labels, autograph=False)
        traced = one_step.get_concrete_function(*(tf.TensorSpec(each.shape[1:], each.dtype) for each in stacks))
        specs = tf.nest.map_structure(tf.TensorSpec.from_tensor, traced.structured_outputs)
        return tf.map_fn(lambda arguments: traced(*arguments), stacks, fn_output_signature=specs)

    def _views_and_labels(
        self,
        images: tf.Tensor,
        labels: tf.Tensor,
        stored: tf.Tensor,
        batch: tf.Tensor,
        step_and_replica: tf.Tensor,
    ) -> ReplicaBatch:
        plan, micro = self.plan, self.micro_batch_size
        step, replica = tf.unstack(step_and_replica)
        places = replica * self._share_size + np.arange(self._share_size)
        view_places = tf.reshape(places[:, None] * plan.views + np.arange(plan.views), [-1])
        indices = tf.gather(batch, view_places // plan.views)
        visits = step // plan.steps_per_epoch * plan.views + view_places % plan.views

        def draws() -> tuple[Draws, Draws]:
            key, mix_key = stream_key(plan.seed, Stream.AUGMENTATION), stream_key(plan.seed, Stream.MIX)
            # Every view of an example is mixed with the same draws, and so gets the same label.
            own = Draws(key, step, view_places, plan.batch_size * plan.views, indices, visits)
            return (
                self._replaying.draws(indices, visits) if self._replaying else own,
                Draws(mix_key, step, self._for_each_view(places), plan.batch_size),
            )

        images, theirs, own_share = self.views(images, self._for_each_view, self._partners, draws)
        labels = tf.one_hot(labels, self.dataset.classes)
        if own_share is not None:
            own_share = own_share[:: plan.views, None]
            labels = own_share * labels + (1 - own_share) * self._partners(labels)
        numbers = (step * plan.batch_size + places[::micro]) // micro
        theirs = tf.zeros([0]) if self.views.are_shared else theirs
        images, theirs, labels, stored = map(self._by_micro_batch, (images, theirs, labels, stored))
        return ReplicaBatch(
            images, theirs, labels, stored, numbers, self._seeds(numbers), tf.reshape(batch, [-1, micro])
        )

    def _seeds(self, numbers: tf.Tensor) -> tf.Tensor:
        """They are made here since a random operation takes its own seed from the host, which would wait for it."""
        if not self.seed_count:
            return tf.zeros([numbers.shape[0], 0, 2], tf.int64)
        key = tf.constant(stream_key(self.plan.seed, Stream.LAYERS), tf.int64)

        def seeds_of(number: tf.Tensor) -> tf.Tensor:
            return tf.random.stateless_uniform([self.seed_count, 2], tf.stack([key, number]), 0, 2**30, tf.int64)

        return tf.map_fn(seeds_of, numbers)

    def _for_each_view(self, values: tf.Tensor) -> tf.Tensor:
        if self.plan.views == 1:
            return values
        return tf.gather(values, np.arange(self._share_size).repeat(self.plan.views))

    def _by_micro_batch(self, values: tf.Tensor) -> tf.Tensor:
        count = self._share_size // self.micro_batch_size
        return tf.reshape(values, [count, values.shape[0] // count, *values.shape[1:]])

    def _partners(self, values: tf.Tensor) -> tf.Tensor:
        """Each example's predecessor within its micro-batch, which is on this replica under any split."""
        rows_per_example = values.shape[0] // self._share_size
        return tf.reshape(tf.roll(self._by_micro_batch(values), rows_per_example, axis=1), values.shape)
