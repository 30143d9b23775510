"""The linear warm-up of a loss's own term."""

from dataclasses import dataclass

import tensorflow as tf

from framework import Plan

# The papers' own, in runs of 240 epochs.
USUAL_EPOCHS, LARGEST_SHARE_BY_DEFAULT = 20.0, 0.2


@dataclass(frozen=True)
class WarmUp:
    plan: Plan
    # None for the default, which a short run shortens.
    stated_epochs: float | None

    @property
    def epochs(self) -> float:
        by_default = min(USUAL_EPOCHS, LARGEST_SHARE_BY_DEFAULT * self.plan.epochs)
        return by_default if self.stated_epochs is None else self.stated_epochs

    @property
    def objections(self) -> list[str]:
        if self.epochs <= self.plan.epochs:
            return []
        return [
            f"the loss's warmup_epochs is {self.epochs:g}, but the run has {self.plan.epochs} epochs, so its term "
            "would never reach its weight. Lower it, or set it to none for a fifth of the run."
        ]

    def __call__(self, epoch: tf.Tensor) -> tf.Tensor | float:
        return tf.minimum((tf.floor(epoch) + 1) / self.epochs, 1.0) if self.epochs else 1.0
