import contextlib
import functools
import math
import shutil
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
import tensorflow as tf
from tqdm import tqdm

from framework import (
    Count,
    Dataset,
    Draws,
    Incidental,
    InputError,
    Plan,
    Replaying,
    Rows,
    Source,
    TeacherOutputs,
    Tensors,
    ViewsOf,
    cache_root,
    digest,
    layers_by_path,
    locked,
    log,
    on_chief,
    prefetched,
    progress,
    register,
    writing,
)

from ._probe import FEATURE
from ._replayed_draws import ReplayedDraws
from ._store import Shelf, are_same
from .online import ImageSize, Online

EXAMPLES_AT_ONCE, SAMPLE_BATCHES, SHIFTED_BATCHES = 16, 4, 32
SECONDS_BETWEEN_SAVES, MAX_PENDING_BYTES = 10, 256 << 20
# Stands among the names of features.
LOGITS = ""


@register("teacher", "replay")
class Replay(Online, Replaying):
    """As `online`, but the networks run only once on each of `count` views of an image, which training then repeats.

    Shen and Xing, arXiv:2112.01528. The logits, and the features that the loss reads, are stored in the cache. Runs of
    any seed share them, and a larger `count` adds to them.
    """

    def __init__(
        self,
        dataset: Dataset,
        plan: Plan,
        rows: Rows,
        *,
        sources: tuple[Source, ...],
        count: Count = 10,
        classes: tuple[int | str, ...] = (),
        image_size: ImageSize = "nearest",
        dtype: Literal["float32", "float16"] = "float32",
        scan: Annotated[bool, Incidental()] = True,
    ) -> None:
        if plan.mixed:
            raise InputError("replay stores the outputs of unmixed views. Set teacher.name=online, or mix.name=none.")
        if count % plan.views:
            raise InputError(
                f"teacher.count is {count}, and an epoch takes {plan.views} views. Give a multiple of that."
            )
        super().__init__(dataset, plan, rows, sources=sources, classes=classes, image_size=image_size, scan=scan)
        self._dataset, self._plan, self._rows, self._dtype, self._views = dataset, plan, rows.train, dtype, count
        self._shelves: list[Shelf] = []

    def draws(self, indices: tf.Tensor, visits: tf.Tensor) -> Draws:
        return ReplayedDraws(indices, visits % self._views)

    def recall(self, indices: np.ndarray, epoch: int) -> np.ndarray:
        return self._shelves[epoch % len(self._shelves)].get(indices)

    def predict(self, weights: Tensors, views: tf.Tensor, stored: tf.Tensor, features: Sequence[str]) -> TeacherOutputs:
        if not stored.shape[-1]:  # Evaluators and the check before training show it other images.
            return super().predict(weights, views, stored, features)
        pieces = tf.split(tf.reshape(stored, [*views.shape[:2], -1]), list(map(math.prod, self._shapes.values())), -1)
        pairs = zip(self._shapes.items(), pieces, strict=True)
        found = {key: tf.reshape(piece, [*views.shape[:2], *shape]) for (key, shape), piece in pairs}
        for number, (kernel, bias) in self.probes.items():
            found[number, LOGITS] = found[number, FEATURE] @ kernel + bias
        logits = tf.stack([found[number, LOGITS] for number in range(self.count)], -1)
        return TeacherOutputs(
            logits, {name: [found[number, name] for number in range(self.count)] for name in features}
        )

    def preview(self, views_of: ViewsOf, fingerprint: str, features: Sequence[str]) -> None:
        # What a probe reads is stored in place of its logits, so that runs with other labels share the store.
        self._shapes = {
            (number, name): teacher.feature_shape(name) if name else (self._dataset.classes,)
            for number, teacher in enumerate(self._teachers)
            for name in sorted({FEATURE if number in self.probes else LOGITS, *features})
        }
        split = self._dataset.train
        networks = [(each.fingerprint, list(layers_by_path(each.network.model))) for each in self._teachers]
        key = digest(networks, list(self._shapes.items()), split.checksums, fingerprint, self._plan.views, self._dtype)
        folders = on_chief(lambda: self._store(cache_root() / "replays" / key[:16], views_of))
        log.info("The teacher's outputs are in %s.", folders[0].parents[1])
        self._shelves = [Shelf(folder, len(split), self._width, self._dtype) for folder in folders]
        if not all(shelf.filled[self._rows].all() for shelf in self._shelves):
            raise InputError(
                f"{folders[0]} is not visible here. Put STILLHOUSE_CACHE on a file system that workers share."
            )

    @property
    def _width(self) -> int:
        return self._plan.views * sum(map(math.prod, self._shapes.values()))

    def _store(self, folder: Path, views_of: ViewsOf) -> list[Path]:
        """A shelf's folder for each epoch. Whole ones are only read, so they need no lock and no right to write."""
        epochs, examples = range(min(self._views // self._plan.views, self._plan.epochs)), len(self._dataset.train)
        sample = np.resize(np.random.RandomState(0).permutation(examples), (SAMPLE_BATCHES, EXAMPLES_AT_ONCE))
        layout = examples, self._width, self._dtype
        wanted = [(folder / f"epoch-{n}", _signatures(views_of, sample, n), *layout) for n in epochs]
        whole = [shelf for each in wanted if (shelf := Shelf.find(*each)) and shelf.filled[self._rows].all()]
        if len(whole) == len(wanted):
            return [shelf.folder for shelf in whole]
        _refuse_if_batches_matter(views_of, sample.ravel())
        with locked(folder / ".lock", wait=True), writing(folder):
            shelves = [Shelf.find(*each) or Shelf.begin(*each) for each in wanted]
            missing = [self._rows[~shelf.filled[self._rows]] for shelf in shelves]
            total = sum(map(len, missing))
            _announce(folder, total * self._plan.views, total * shelves[0].row_bytes)
            with progress("storing the teacher's outputs", total * self._plan.views, "views") as advance:
                for epoch in epochs:
                    self._fill(shelves[epoch], missing[epoch], views_of, epoch, advance)
        return [shelf.folder for shelf in shelves]

    def _fill(
        self, shelf: Shelf, rows: np.ndarray, views_of: ViewsOf, epoch: int, advance: Callable[[int], None]
    ) -> None:
        """A stop loses nothing, and a kill a few seconds' work."""
        arrays = [[tf.constant(array) for array in each.network.arrays().values()] for each in self._teachers]
        pending, saved_at = list[tuple[np.ndarray, np.ndarray]](), time.monotonic()

        def outputs_of(start: int) -> tuple[np.ndarray, np.ndarray]:
            # Padding to one shape means one compilation.
            batch = rows[start : start + EXAMPLES_AT_ONCE]
            outputs = self._outputs(arrays, views_of(np.resize(batch, EXAMPLES_AT_ONCE), epoch)).numpy()
            if not np.all(np.abs(outputs) <= np.finfo(self._dtype).max):
                raise InputError(f"the teacher's outputs are not finite in {self._dtype}. Check it and teacher.dtype.")
            return batch, outputs.reshape(EXAMPLES_AT_ONCE, -1)[: len(batch)]

        def save() -> None:
            if pending:
                shelf.put(*map(np.concatenate, zip(*pending, strict=True)))
            pending.clear()

        with contextlib.ExitStack() as finish:
            finish.callback(save)
            batches = prefetched(outputs_of, range(0, len(rows), EXAMPLES_AT_ONCE), threads=2)
            for batch, outputs in finish.enter_context(contextlib.closing(batches)):
                pending.append((batch, outputs))
                is_large = len(pending) * outputs.nbytes > MAX_PENDING_BYTES
                if is_large or time.monotonic() - saved_at > SECONDS_BETWEEN_SAVES:
                    save()
                    saved_at = time.monotonic()
                advance(len(batch) * self._plan.views)

    @functools.cached_property
    def _outputs(self) -> Callable[[list[Tensors], tf.Tensor], tf.Tensor]:
        """Always in float32, so that runs of any precision share the store."""

        def outputs(arrays: list[Tensors], views: tf.Tensor) -> tf.Tensor:
            found = []
            for number, teacher in enumerate(self._teachers):
                names = [name for own, name in self._shapes if own == number]
                forward = teacher(arrays[number], views, features=list(filter(None, names)))
                found += [forward.features[name] if name else forward.logits for name in names]
            return tf.concat([tf.reshape(each, [views.shape[0], -1]) for each in found], 1)

        return tf.function(outputs, autograph=False)


def _signatures(views_of: ViewsOf, batches: np.ndarray, epoch: int) -> np.ndarray:
    """A few random projections of the views of each example in these batches."""
    size = np.size(views_of(batches[0], epoch)) // EXAMPLES_AT_ONCE
    directions = np.random.RandomState(0).normal(0, size**-0.5, (size, 4)).astype(np.float32)
    signatures = np.stack([np.reshape(views_of(rows, epoch), (-1, size)) @ directions for rows in batches])
    if not np.isfinite(signatures).all():
        raise InputError("the augmentation makes views that are not finite. Check its code and its options.")
    return signatures


def _refuse_if_batches_matter(views_of: ViewsOf, rows: np.ndarray) -> None:
    """Each batch is the one before, moved on by an example. So each example has other places and other neighbours."""
    batches = np.lib.stride_tricks.sliding_window_view(rows, EXAMPLES_AT_ONCE)[:SHIFTED_BATCHES].copy()
    signatures = _signatures(views_of, batches, 0)
    if not are_same(signatures[:-1, 1:], signatures[1:, :-1]):
        raise InputError(
            "the augmentation's view of an image depends on more than the image and its draws, such as on the rest "
            "of the batch, so it cannot be replayed. Set teacher.name=online."
        )


def _announce(folder: Path, views: int, size: int) -> None:
    needed, free = (f"{tqdm.format_sizeof(each)}B" for each in (size, shutil.disk_usage(folder).free))
    if size > shutil.disk_usage(folder).free:
        raise InputError(
            f"replay needs {needed} in {folder}, which has {free} free. Point STILLHOUSE_CACHE to a larger disk, lower "
            "teacher.count, or set teacher.dtype=float16."
        )
    log.info("Storing the teacher's outputs for %d views, which takes %s of the disk.", views, needed)
