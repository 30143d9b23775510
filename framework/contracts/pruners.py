"""The pruner contract: a criterion for the next channels to cut. The engine finds the groups and cuts them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np


class Group(NamedTuple):
    """Channels that can only be cut together. `uses` layers make them, and the first gives the group its name."""

    name: str
    channels: int
    uses: int

    def widths(self, multiple: int, below: int) -> range:
        step = multiple if self.channels >= 2 * multiple else 1
        return range((below - 1) // step * step, 0, -step)


class Cut(NamedTuple):
    """Kept channels to remove from a group, by their numbers in the whole network, the first to go first.

    The engine shortens a cut that would pass the target, or leave the group at none of its `Search.widths`.
    """

    group: str
    channels: Sequence[int] | np.ndarray


class Search(Protocol):
    """The network at the start of a round. Batch norm uses each batch's statistics throughout."""

    # The cuts that were made so far, one a round.
    cuts: list[Cut]
    # Of the judging rows: class numbers, and the logits [rows, classes].
    labels: np.ndarray
    logits: np.ndarray
    # The pruner's own arrays, empty at first. Only what is kept here survives a resume.
    state: dict[str, np.ndarray]
    # Seeded by the run's seed and the round.
    random: np.random.RandomState

    @property
    def groups(self) -> Mapping[str, Group]:
        """By name, those that still have a channel to lose."""

    def kept(self, group: str) -> np.ndarray:
        """The numbers of the group's channels that are still there."""

    def widths(self, group: str) -> range:
        """The widths that a cut may leave the group at, the widest first."""

    def filters(self, group: str) -> np.ndarray:
        """For each channel of the whole group, the kernels' weights that make it, as one row."""

    def logits_after(self, cuts: Sequence[Cut]) -> np.ndarray:
        """The logits [cuts, rows, classes] that each cut would give on its own."""

    def importance(self, slopes: np.ndarray) -> dict[str, np.ndarray]:
        """For each channel y, |sum(y * dScore/dy)|, added over batches and over the places that read it.

        `slopes` is the score's gradient with respect to `logits`.
        """


@dataclass(frozen=True)
class Pruner:
    """`choose` gives one cut a round, until the network has at most `keep` of its MACs."""

    choose: Callable[[Search], Cut]
    keep: float = 0.45
    # The judging rows are the last of each class among the training examples.
    validation_per_class: int = 32
    batch_size: int = 256
    # How many interim networks make the bank.
    teachers: int = 5
    # Whether a kernel that loses weights is scaled back to the L2 norm that it had whole.
    rescale: bool = False
    # Before the search, one epoch of training on the first of each class, with these config keys.
    warmup_per_class: int = 0
    warmup: Mapping[str, Any] = field(default_factory=dict)
    # Widths stay multiples of this, except in a group that is narrower than two of them.
    multiple: int = 1
