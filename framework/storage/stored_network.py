"""A network with all that is known about it, as every stored format carries it."""

import dataclasses
import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import keras
import numpy as np

from ..base import migrate
from ..base.checksums import NO_IMAGES, pack_checksums, unpack_checksums
from ..base.errors import InputError
from ..base.versions import NETWORK
from ..contracts import Reading, Split
from .checkpoints import list_checkpoints
from .run_folder import RunFolder

_PLAIN_FIELDS = ("has_head", "label_seed", "cut_from", "original", "untrainable")
# Of the models that were handed out bare, as a model plugin returns one. Their records must not keep them alive.
_fields_of: weakref.WeakKeyDictionary[keras.Model, dict[str, Any]] = weakref.WeakKeyDictionary()


@dataclass(frozen=True, eq=False)
class StoredNetwork:
    """A model from RGB pixels of 0 to 255 to logits, or without a head to a vector of features."""

    model: keras.Model
    # Empty if they are unknown.
    class_names: tuple[str, ...] = ()
    # The height and width at which it was trained or tested, and how images are brought to those.
    image_size: tuple[int, int] | None = None
    reading: Reading = Reading()  # noqa: RUF009
    has_head: bool = True
    # The `Split.checksums` of the images that it has trained on, or None if no run has recorded them.
    trained_on: np.ndarray | None = None
    # The seed that chose which of its training labels were hidden or changed, if any were.
    label_seed: int | None = None
    # If it is pruned, a digest of the shapes of the whole network's weights.
    cut_from: str = ""
    # If it was converted from timm, torchvision or transformers: how to build it there, and where each weight belongs.
    original: Mapping[str, Any] | None = None
    # Why it would not train as the network that it was converted from, if so.
    untrainable: str = ""
    # Where it was loaded from, and the run that it belongs to.
    source: str | Path = "the network"
    run: RunFolder | None = None

    def facts(self) -> dict[str, Any]:
        """The record without the model, as the JSON that goes into a file."""
        images = None if self.trained_on is None else pack_checksums(self.trained_on)
        facts = {"class_names": self.class_names, "image_size": self.image_size} | self.reading._asdict()
        facts |= {key: getattr(self, key) for key in _PLAIN_FIELDS}
        return NETWORK.stamp(facts | {"trained_on": images})

    @classmethod
    def from_facts(cls, model: keras.Model, facts: Mapping[str, Any], source: str | Path) -> "StoredNetwork":
        """`facts` may lack any key, and may be of an earlier release."""
        try:
            model.name, known = migrate.network_facts(model.name, facts, source)
            given: dict[str, Any] = {key: _hashable(value) for key, value in known.items() if value is not None}
            reading = Reading(**{key: given[key] for key in Reading._fields if key in given})
            fields = {key: given[key] for key in given.keys() & {"class_names", *_PLAIN_FIELDS}}
            if "image_size" in given:
                fields["image_size"] = tuple(np.resize(given["image_size"], 2).tolist())
            if "trained_on" in given:
                fields["trained_on"] = unpack_checksums(given["trained_on"])
        except (ValueError, TypeError, AttributeError) as error:
            raise InputError(f"the record in {source} is damaged ({error}). Restore it from a copy.") from None
        return cls(model, reading=reading, source=source, **fields)

    def with_changes(self, **changes: Any) -> "StoredNetwork":
        return dataclasses.replace(self, **changes)

    def bare_model(self) -> keras.Model:
        """The model, for which `of` finds this record again."""
        _fields_of[self.model] = {key: value for key, value in vars(self).items() if key != "model"}
        return self.model

    @classmethod
    def of(cls, model: keras.Model) -> "StoredNetwork | None":
        """The record of a model that `bare_model` or `load_network` has given."""
        return cls(model, **_fields_of[model]) if model in _fields_of else None

    @property
    def is_ours(self) -> bool:
        """Whether a run has trained it, and so on pixels from 0 to 255."""
        return self.run is not None or self.trained_on is not None

    def seen_images(self, split: Split) -> np.ndarray:
        """The checksums of the images that it is known to have trained on, in `split` or anywhere else."""
        if self.trained_on is not None:
            return self.trained_on
        return self.run.trained_on(split) if self.run else NO_IMAGES

    def refuse_unfinished(self) -> None:
        """A run's folder stands for its end. Its latest step would be another network each time that it is read."""
        if self.run and self.run.path == self.source and not self.run.summary_file.is_file():
            raise InputError(
                f"{self.source} has not finished. Finish it, or name one of its checkpoints, such as "
                f"{list_checkpoints(self.run.checkpoints)[-1]}."
            )

    def refuse_headless(self) -> None:
        if not self.has_head:
            raise InputError(
                f"{self.source} has no classifier. It can teach as an online or a replay teacher, or be init_from "
                "with new_head=true."
            )


def _hashable(value: Any) -> Any:
    return tuple(value) if isinstance(value, list) else value
