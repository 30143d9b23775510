"""Whether a model maps images to one logit a class."""

from collections.abc import Mapping

import keras
import numpy as np

from ..base.errors import InputError
from ..contracts import Dataset


def check_fits(model: keras.Model, dataset: Dataset, title: str) -> None:
    """Refuses a model that does not map the dataset's images to one logit a class."""
    if (count := count_outputs(model, dataset.image_shape, title)) != dataset.classes:
        raise InputError(
            f"{title} gives outputs of shape {(count,)}, but the dataset has {dataset.classes} classes. Give a network "
            "that was made for this dataset, or give it as init_from, with model.name=pretrained and new_head=true."
        )


def count_outputs(model: keras.Model, shape: tuple[int, int, int], title: str) -> int:
    """The number of logits that the model gives for an image of this shape."""
    images = np.random.default_rng(0).uniform(0, 255, (2, *shape)).astype(np.float32)
    try:
        outputs = model(images, training=False)
    except Exception as error:  # Any layer may object, in its own way.
        cause = str(error).strip().partition("\n")[0]
        raise InputError(
            f"{title} cannot take the dataset's images of shape {shape} ({cause}). "
            "Give a network that was made for this dataset."
        ) from None
    if isinstance(outputs, Mapping | list | tuple):
        raise InputError(
            f"{title} gives a {type(outputs).__name__} of {len(outputs)} outputs. Give a model that returns its logits "
            "alone, such as keras.Model(model.input, model.outputs[0])."
        )
    if (logits := np.asarray(outputs, np.float32)).ndim != 2 or len(logits) != 2:
        raise InputError(
            f"{title} gives outputs of shape {logits.shape[1:]}, where one logit a class is needed. "
            "If it has no classifier, mark it so: python -m tools.convert FILE --headless --output=backbone.keras."
        )
    refuse_probabilities(logits, title)
    return logits.shape[1]


def refuse_probabilities(outputs: np.ndarray, title: str) -> None:
    if outputs.min() >= 0 and np.allclose(outputs.sum(1), 1, atol=1e-4):
        raise InputError(f"{title} gives probabilities, but logits are needed. Remove its final softmax.")
