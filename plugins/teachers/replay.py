import contextlib
import functools
import math
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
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
from ._store import SAME_VIEW, Shelf
from .online import ImageSize, Online

EXAMPLES_AT_ONCE, SAMPLE_BATCHES = 16, 4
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
        split, networks = self._dataset.train, [teacher.fingerprint for teacher in self._teachers]
        key = digest(networks, list(self._shapes), split.checksums, fingerprint, self._plan.views, self._dtype)
        folders = on_chief(lambda: self._store(cache_root() / "replays" / key[:16], views_of))
        self._shelves = [Shelf(folder, len(split), self._width, self._dtype) for folder in folders]
        if not all(shelf.filled[self._rows].all() for shelf in self._shelves):
            raise InputError(
                f"{folders[0]} is not visible here. Put STILLHOUSE_CACHE on a file system that workers share."
            )

    @property
    def _width(self) -> int:
        return self._plan.views * sum(map(math.prod, self._shapes.values()))

    def _store(self, folder: Path, views_of: ViewsOf) -> list[Path]:
        epochs = range(min(self._views // self._plan.views, self._plan.epochs))
        with locked(folder / ".lock", wait=True), writing(folder):
            layout = len(self._dataset.train), self._width, self._dtype
            shelves = [Shelf.of_views(folder / f"epoch-{n}", self._signatures(views_of, n), *layout) for n in epochs]
            missing = [self._rows[~shelf.filled[self._rows]] for shelf in shelves]
            if total := sum(map(len, missing)):
                _announce(folder, total * self._plan.views, total * shelves[0].row_bytes)
                with progress("storing the teacher's outputs", total * self._plan.views, "views") as advance:
                    for epoch in epochs:
                        for count in self._fill(shelves[epoch], missing[epoch], views_of, epoch):
                            advance(count * self._plan.views)
        log.info("The teacher's outputs are in %s.", folder)
        return [shelf.folder for shelf in shelves]

    def _signatures(self, views_of: ViewsOf, epoch: int) -> np.ndarray:
        """A few random projections of each of a sample of views."""
        order = np.random.RandomState(0).permutation(len(self._dataset.train))
        batches = np.resize(order, (SAMPLE_BATCHES, EXAMPLES_AT_ONCE))
        # The first examples once more, in other places and among others.
        again = np.concatenate([batches[1, : EXAMPLES_AT_ONCE // 2], batches[0, : EXAMPLES_AT_ONCE // 2][::-1]])
        views = np.stack([np.reshape(views_of(rows, epoch), (len(rows), -1)) for rows in (*batches, again)])
        directions = np.random.RandomState(0).normal(0, views.shape[-1] ** -0.5, (views.shape[-1], 4))
        signatures, half = views @ directions.astype(np.float32), EXAMPLES_AT_ONCE // 2
        if not np.allclose(signatures[0, :half], signatures[-1, ::-1][:half], rtol=0, atol=SAME_VIEW):
            raise InputError(
                "the augmentation's view of an image depends on more than the image and its draws, such as on the rest "
                "of the batch, so it cannot be replayed. Set teacher.name=online."
            )
        return signatures[:-1]

    def _fill(self, shelf: Shelf, rows: np.ndarray, views_of: ViewsOf, epoch: int) -> Iterator[int]:
        """Yields the number of examples in each batch. What a kill loses is at most a few seconds' work."""
        arrays = [[tf.constant(array) for array in each.network.arrays().values()] for each in self._teachers]
        pending, saved_at = [], time.monotonic()

        def outputs_of(start: int) -> tuple[np.ndarray, np.ndarray]:
            # Padding to one shape means one compilation.
            batch = rows[start : start + EXAMPLES_AT_ONCE]
            outputs = self._outputs(arrays, views_of(np.resize(batch, EXAMPLES_AT_ONCE), epoch)).numpy()
            if not np.all(np.abs(outputs) <= np.finfo(self._dtype).max):
                raise InputError(f"the teacher's outputs are not finite in {self._dtype}. Check it and teacher.dtype.")
            return batch, outputs.reshape(EXAMPLES_AT_ONCE, -1)[: len(batch)]

        starts = range(0, len(rows), EXAMPLES_AT_ONCE)
        with contextlib.closing(prefetched(outputs_of, starts, threads=2)) as batches:
            for start, (batch, outputs) in zip(starts, batches, strict=True):
                pending.append((batch, outputs))
                is_large = len(pending) * outputs.nbytes > MAX_PENDING_BYTES
                if start == starts[-1] or is_large or time.monotonic() - saved_at > SECONDS_BETWEEN_SAVES:
                    shelf.put(*map(np.concatenate, zip(*pending, strict=True)))
                    pending, saved_at = [], time.monotonic()
                yield len(batch)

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


def _announce(folder: Path, views: int, size: int) -> None:
    needed, free = (f"{tqdm.format_sizeof(each)}B" for each in (size, shutil.disk_usage(folder).free))
    if size > shutil.disk_usage(folder).free:
        raise InputError(
            f"replay needs {needed} in {folder}, which has {free} free. Point STILLHOUSE_CACHE to a larger disk, lower "
            "teacher.count, or set teacher.dtype=float16."
        )
    log.info("Storing the teacher's outputs for %d views, which takes %s of the disk.", views, needed)
