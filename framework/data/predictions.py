"""What a teacher's top classes on labelled images say about the teacher."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from .subsets import fixed_sample

# Standard deviations that make a difference real, and the gain in accuracy that makes it a large one.
SIGNIFICANT, FAR_BETTER = 4.0, 0.1
# A bank is also judged in stretches of about this many rows. Many are tried, so more deviations must tell one apart.
STRETCH_ROWS, SHORTEST_STRETCH, BELOW_THE_REST = 200, 16, 6.0


@dataclass(frozen=True)
class Predictions:
    top: np.ndarray
    labels: np.ndarray
    classes: int

    @property
    def accuracy(self) -> float:
        return float(np.mean(self.top == self.labels))

    @property
    def chance(self) -> float:
        """The accuracy that the same guesses would have in a random order."""
        guessed, labelled = (np.bincount(each, minlength=self.classes) / len(each) for each in (self.top, self.labels))
        return min(float(guessed @ labelled), 1.0)

    @property
    def is_near_chance(self) -> bool:
        """Hardly above chance, on enough images to tell it from a teacher that is halfway from there to perfect."""
        margin = max(min(self.chance, FAR_BETTER * (1 - self.chance)), SIGNIFICANT * self._noise(self.chance))
        # Where one class is most of the data, even a useful teacher is near chance, but not class by class.
        present, counts = np.unique(self.labels, return_counts=True)
        recall = np.mean([np.mean(self.top[self.labels == label] == label) for label in present])
        blind, halfway = 1 / len(present), (1 + 1 / len(present)) / 2
        noise = math.sqrt(halfway * (1 - halfway) * np.sum(1 / counts)) / len(present)
        is_blind = len(present) > 1 and recall < min(blind + FAR_BETTER, halfway - SIGNIFICANT * noise)
        return bool(is_blind and self.accuracy <= self.chance + margin)

    def misplaced(self, stored_at: np.ndarray) -> str | None:
        """Where these guesses, of rows in stored order, agree with the labels too seldom to be of those images."""
        count = len(self.top)
        # A few rows can prove nothing, so there it is enough that most are right.
        if self.accuracy < (1 + self.chance) / 2 and not self._beats_chance:
            return f"{self.accuracy:.1%} of its rows, where chance is {self.chance:.1%}"
        stretches = np.array_split(np.arange(count), max(count // STRETCH_ROWS, min(4, count // SHORTEST_STRETCH), 1))
        parts = [Predictions(self.top[rows], self.labels[rows], self.classes) for rows in stretches]
        typical = float(np.quantile([part.accuracy for part in parts], 0.75))
        for rows, part in zip(stretches, parts, strict=True):
            # In data sorted by class, a stretch of one or two hard classes may be weak in its own right.
            is_varied = np.bincount(part.labels).max() < len(rows) * max(0.4, 1.3 / self.classes)
            margin = BELOW_THE_REST * math.sqrt(max(typical * (1 - typical), 0.05) / len(rows))
            if is_varied and part.accuracy < min(part.chance + (typical - part.chance) / 3, typical - margin):
                first, last = stored_at[rows[[0, -1]]]
                return f"{part.accuracy:.1%} of rows {first} to {last}, but on {typical:.1%} elsewhere"
        return None

    def is_far_behind(self, other: np.ndarray) -> bool:
        """Whether `other`, which are guesses for the same images, are right far more often."""
        rival = Predictions(other, self.labels, self.classes)
        was_right, is_right = self.top == self.labels, other == self.labels
        gained, lost = int((is_right & ~was_right).sum()), int((was_right & ~is_right).sum())
        gain = gained - lost
        return gain >= max(FAR_BETTER * len(other), SIGNIFICANT * math.sqrt(gained + lost)) and rival._beats_chance

    def order_as_text(self, names: Sequence[str]) -> np.ndarray | None:
        """The teacher's output for each class, if it fits far better with the names sorted as text."""
        label_of = np.array(sorted(range(self.classes), key=names.__getitem__))
        return np.argsort(label_of) if self.is_far_behind(label_of[self.top]) else None

    def better_order(self) -> np.ndarray | None:
        """The teacher's output for each class, if any order fits far better.

        Each half of the images is judged by the order that suits the other half, since some order suits any noise.
        """
        halves, reordered = fixed_sample(np.arange(len(self.top)), len(self.top)) % 2 == 0, np.empty_like(self.top)
        for half in (halves, ~halves):
            reordered[half] = self._best_labels(~half)[self.top[half]]
        return np.argsort(self._best_labels(np.ones_like(halves))) if self.is_far_behind(reordered) else None

    @property
    def _beats_chance(self) -> bool:
        return self.accuracy > self.chance + SIGNIFICANT * self._noise(self.chance)

    def _noise(self, accuracy: float) -> float:
        return math.sqrt(accuracy * (1 - accuracy) / len(self.top))

    def _best_labels(self, rows: np.ndarray) -> np.ndarray:
        """A label of its own for each output, the commonest pairs first. An output keeps its label in a tie."""
        pairs, counts = np.unique(np.stack([self.top[rows], self.labels[rows]], 1), axis=0, return_counts=True)
        ranked = pairs[np.argsort(-2 * counts - (pairs[:, 0] == pairs[:, 1]), kind="stable")].tolist()
        label_of, taken = np.full(self.classes, -1), np.zeros(self.classes, bool)
        for output, label in [*ranked, *((each, each) for each in range(self.classes))]:
            if label_of[output] < 0 and not taken[label]:
                label_of[output], taken[label] = label, True
        label_of[label_of < 0] = np.flatnonzero(~taken)
        return label_of
