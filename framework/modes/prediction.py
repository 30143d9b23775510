"""A trained network's answers for image files and arrays, by the same path as evaluation."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import keras
import numpy as np

from ..assembly.vetting import vet_network
from ..base.console import progress
from ..base.errors import InputError
from ..base.files import local_path
from ..base.text import class_name
from ..contracts import ArraySplit, Dataset, Split
from ..data.image_files import read_image_file
from ..data.images import inspect_image
from ..engine.inference import Inference
from ..hardware.cluster import join_cluster
from ..hardware.devices import configure_kernels
from ..nets.class_names import check_count
from ..nets.network import Network
from ..nets.outputs import count_outputs
from ..nets.resizing import input_shape
from ..storage.loading import load_stored
from ..storage.rebuilding import at_size
from ..storage.stored_network import StoredNetwork


class Predictor:
    """The network at `source`. It reads image files as its run did, unless an argument says otherwise.

    `image_size` is a side, or a height and a width. `bit_depth` is the number of bits in use in images with samples
    of 16 bits, which are refused while it is unknown.
    """

    def __init__(
        self,
        source: str | Path | StoredNetwork,
        image_size: int | Sequence[int] | None = None,
        batch_size: int = 64,
        bit_depth: int | None = None,
    ) -> None:
        self._cluster, self._batch_size = join_cluster(0, 600.0), batch_size
        configure_kernels(deterministic=True)
        self._stored = stored = source if isinstance(source, StoredNetwork) else load_stored(source)
        stored.refuse_headless()
        source, model, names = stored.source, stored.model, stored.class_names
        height, width = np.resize(image_size or stored.image_size or 0, 2).tolist()
        self._reading = stored.reading._replace(bit_depth=bit_depth or stored.reading.bit_depth)
        own = input_shape(model, (height, width, 3))
        self._shape = (height, width, own[2]) if image_size else own
        if not all(self._shape):
            raise InputError(f"{source} does not say what size of image it takes. Pass --image_size.")
        model = model if own == self._shape else at_size(model, self._shape, str(source))
        count = max(count_outputs(model, self._shape, str(source)), 2)
        check_count(names, count, source)
        if isinstance(model, keras.Function) and type(model.operations[-1]).__name__ == "Sigmoid":
            raise InputError(
                f"{source} ends in a sigmoid that is not a layer's, where logits are needed. Save it without that."
            )
        self.class_names: tuple[str, ...] = names or tuple(map(str, range(count)))
        self._network = Network(model)

    def __call__(self, images: np.ndarray) -> np.ndarray:
        """The probabilities [images, classes] for an array [images, height, width, channels].

        Its pixels are RGB from 0 to 255, or as those of the arrays that the network was trained on. Images of another
        size than the network's are resized as a whole, without a crop.
        """
        reading, labels = self._reading, np.zeros(len(images), np.int64)
        pixel_range = None if reading.pixel_range == (0, 255) else reading.pixel_range
        axes = "nhwc" if np.shape(images)[1:] == self._shape else ""
        split = ArraySplit(images, labels, "the array", pixel_range, axes, reading.channel_order)
        if split.images.shape[-1] not in (1, self._shape[2]):
            raise InputError(
                f"the array has {split.images.shape[-1]} channels, but the network takes {self._shape[2]}."
            )
        return np.array([each for _, each in self._probabilities(self._inference(split), split)])

    def probabilities(self, files: Sequence[str | Path]) -> Iterator[tuple[Path, np.ndarray]]:
        """Each file with the probability of each class. Files in folders named as classes first check the network."""
        if self._shape[2] not in (1, 3):
            raise InputError(
                f"{self._stored.source} takes images of shape {self._shape}, but image files have 1 or 3 channels."
            )
        paths = list(map(local_path, files))
        split = _Files(paths, self._reading.bit_depth)
        numbers = {name: number for number, name in enumerate(self.class_names)}
        labels = np.array([numbers.get(class_name(path.parent.name), -1) for path in paths])
        split.labels = labels.clip(0)
        inference = self._inference(split)
        if len(set(labels[labels >= 0])) > 1 and not self._stored.is_ours:
            vet_network(inference, np.flatnonzero(labels >= 0), self._network, self._stored, str(self._stored.source))
        for index, probabilities in self._probabilities(inference, split):
            yield paths[index], probabilities

    def _inference(self, split: Split) -> Inference:
        statistics = (120.0,) * self._shape[2], (60.0,) * self._shape[2]
        dataset = Dataset(split, split, self.class_names, self._shape, *statistics, reading=self._reading)
        return Inference(dataset, self._batch_size, self._cluster, xla=False)

    def _probabilities(self, inference: Inference, split: Split) -> Iterator[tuple[int, np.ndarray]]:
        batches = inference.logits([inference.classifier(self._network)], split, np.arange(len(split)))
        with contextlib.closing(batches), progress("predicting", len(split), "images") as advance:
            for indices, logits in batches:
                for index, own in zip(indices, logits[..., 0].astype(np.float64), strict=True):
                    own = np.append(0.0, own) if len(own) == 1 else own  # A single logit is the second class's lead.
                    yield index, np.exp(own - np.logaddexp.reduce(own))
                advance(len(indices))


class _Files(Split):
    encoded, fingerprint = True, ""

    def __init__(self, files: Sequence[Path], bit_depth: int | None) -> None:
        self._knows_depth, self.bit_depth = bit_depth is not None, bit_depth or 16
        self._files, self.labels = files, np.zeros(len(files), np.int64)

    def read(self, indices: np.ndarray) -> np.ndarray:
        images = [read_image_file(self._files[index]) for index in indices]
        for index, image in zip(indices, images, strict=True):
            if (facts := inspect_image(image, thorough=False)).problem:
                raise InputError(f"{self._files[index]} cannot be decoded: {facts.problem}. Replace or remove it.")
            if facts.deep and not self._knows_depth:
                raise InputError(
                    f"{self._files[index]} has samples of 16 bits, and the network has no record of such images. Pass "
                    "--bit_depth, the number of bits in use."
                )
        return np.array(images, object)

    def describe(self, index: int) -> str:
        return str(self._files[index])
