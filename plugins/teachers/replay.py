import functools
import math
import shutil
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
    digest,
    log,
    on_chief,
    progress,
    register,
)
from framework.internal import CacheEntry, layers_by_path

from ._probe import FEATURE
from ._replayed_draws import ReplayedDraws
from ._store import EXAMPLES_AT_ONCE, OutputStore, are_same, signatures_of
from .online import ImageSize, Online

SHIFTED_BATCHES = 32
# Stands among the names of features.
LOGITS = ""


@register("teacher", "replay")
class Replay(Online, Replaying):
    """As `online`, but the networks run only once on each of `count` views of an image, which training then repeats.

    Shen and Xing, arXiv:2112.01528. The logits, and the features that the loss reads, are stored in the cache. Runs of
    any seed share them, and more images or a larger `count` add to them.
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
        prompts: tuple[str, ...] = (),
        dtype: Literal["float32", "float16"] = "float32",
        scan: Annotated[bool, Incidental()] = True,
    ) -> None:
        if plan.mixed:
            raise InputError("replay stores the outputs of unmixed views. Set teacher.name=online, or mix.name=none.")
        if count % plan.views:
            raise InputError(
                f"teacher.count is {count}, and an epoch takes {plan.views} views. Give a multiple of that."
            )
        super().__init__(
            dataset, plan, rows, sources=sources, classes=classes, image_size=image_size, prompts=prompts, scan=scan
        )
        self._dataset, self._plan, self._rows, self._dtype, self._views = dataset, plan, rows.train, dtype, count
        self._stores: list[OutputStore] = []
        self._views_depend_on_order = False
        # As a constant it would be part of the views' graph, whose fingerprint must not change with the images.
        with tf.device("CPU:0"):
            checksums = np.arange(len(dataset.train)), dataset.train.checksums.view(np.int64)
            self._checksums = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(*checksums), 0)

    def draws(self, indices: tf.Tensor, visits: tf.Tensor) -> Draws:
        def asked_for_indices() -> tf.Tensor:
            self._views_depend_on_order = True
            return indices

        return ReplayedDraws(self._checksums.lookup(indices), visits % self._views, asked_for_indices)

    def recall(self, indices: np.ndarray, epoch: int) -> np.ndarray:
        return self._stores[epoch % len(self._stores)].get(indices)

    def predict(self, weights: Tensors, views: tf.Tensor, stored: tf.Tensor, features: Sequence[str]) -> TeacherOutputs:
        if not stored.shape[-1]:  # Evaluators and the check before training show it other images.
            return super().predict(weights, views, stored, features)
        pieces = tf.split(tf.reshape(stored, [*views.shape[:2], -1]), list(map(math.prod, self._shapes.values())), -1)
        pairs = zip(self._shapes.items(), pieces, strict=True)
        found = {key: tf.reshape(piece, [*views.shape[:2], *shape]) for (key, shape), piece in pairs}
        for number, (kernel, bias) in self.probes.items():
            found[number, LOGITS] = found[number, FEATURE] @ kernel + bias
        logits = tf.stack([found[number, LOGITS] for number in self._order], -1)
        return TeacherOutputs(logits, {name: [found[number, name] for number in self._order] for name in features})

    def preview(self, views_of: ViewsOf, fingerprint: str, features: Sequence[str]) -> None:
        # What a probe reads is stored in place of its logits, so that runs with other labels share the store.
        self._shapes = {
            (number, name): teacher.feature_shape(name) if name else (self._dataset.classes,)
            for number, teacher in enumerate(self._teachers)
            for name in sorted({FEATURE if number in self.probes else LOGITS, *features})
        }
        split, views = self._dataset.train, self._plan.views
        networks = [
            (self._bodies.get(number, each.fingerprint), list(layers_by_path(each.network.model)) if features else [])
            for number, each in enumerate(self._teachers)
        ]
        order = split.checksums if self._views_depend_on_order else None
        key = digest(networks, list(self._shapes.items()), order, fingerprint, views, self._dtype)
        entry, width = CacheEntry("replays", key[:16]), views * sum(map(math.prod, self._shapes.values()))
        self._stores = [
            OutputStore(
                entry.within(f"epoch-{n}"), split, functools.partial(_views_in, views_of, n), width, self._dtype
            )
            for n in range(min(self._views // views, self._plan.epochs))
        ]
        on_chief(lambda: self._store(entry, views_of))
        log.info("The teacher's outputs are in %s.", entry.folder)
        if any(len(store.missing(self._rows)) for store in self._stores):
            raise InputError(
                f"{entry.folder} is not visible here. Put STILLHOUSE_CACHE on a file system that workers share."
            )

    def _store(self, entry: CacheEntry, views_of: ViewsOf) -> None:
        """A whole store is only read, so it needs no lock and no right to write."""
        if not any(len(store.missing(self._rows)) for store in self._stores):
            return
        _refuse_if_batches_matter(views_of, len(self._dataset.train))
        arrays = [[tf.constant(array) for array in each.network.arrays().values()] for each in self._teachers]
        with entry.locked():
            missing = [store.missing(self._rows) for store in self._stores]
            total = sum(map(len, missing))
            _announce(entry.folder.parent, total * self._plan.views, total * self._stores[0].row_bytes)
            with progress("storing the teacher's outputs", total, "images") as advance:
                for store, rows in zip(self._stores, missing, strict=True):
                    store.fill(rows, functools.partial(self._outputs, arrays), advance)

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


def _views_in(views_of: ViewsOf, epoch: int, rows: np.ndarray) -> tf.Tensor:
    return views_of(rows, epoch)


def _refuse_if_batches_matter(views_of: ViewsOf, examples: int) -> None:
    """Each batch is the one before, moved on by an example. So each example has other places and other neighbours."""
    rows = np.resize(np.random.RandomState(0).permutation(examples), SHIFTED_BATCHES + EXAMPLES_AT_ONCE - 1)
    batches = np.lib.stride_tricks.sliding_window_view(rows, EXAMPLES_AT_ONCE).copy()
    signatures = np.stack([signatures_of(views_of(batch, 0)) for batch in batches])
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
