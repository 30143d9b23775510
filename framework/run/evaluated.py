"""The one way from a training's state to the networks that are evaluated, kept and exported."""

import numpy as np
import tensorflow as tf

from ..base.files import Arrays
from ..engine.statistics import Estimator
from ..nets.network import Network
from ..storage.checkpoints import module_arrays
from .experiment import Experiment


class EvaluatedArrays:
    """Gives each network the batch statistics that belong to its weights. Training goes on with its own."""

    def __init__(self, experiment: Experiment) -> None:
        loss, self._mode, self._student = experiment.loss, experiment.settings.estimate_statistics, experiment.student
        networks = {"": self._student} | {name: Network(loss.modules[name]) for name in loss.classifiers}
        # The weights have learned to expect the statistics of augmented views, which can be far from the images' own.
        self._views = experiment.batches.first_views
        self._estimators = {name: Estimator(network) for name, network in networks.items()}
        self._step, self._latest = 0, dict[str, Arrays]()

    def __call__(self, groups: dict[str, Arrays], step: int) -> dict[str, Arrays]:
        """The further groups of this step's checkpoint: see `Checkpoint.evaluated`."""
        if step != self._step:
            of_loss = [self._estimated(name, module_arrays(groups, name), step) for name in self._estimators if name]
            self._latest = {
                "evaluated_model": self._estimated("", groups["model"], step),
                "evaluated_ema": self._for_the_average(groups["ema"]) if "ema" in groups else {},
                "evaluated_loss_statistics": {name: array for each in of_loss for name, array in each.items()},
            }
            self._step = step
        return self._latest

    def _estimated(self, name: str, arrays: Arrays, step: int) -> Arrays:
        estimator = self._estimators[name]
        is_due = self._mode == "on" or (self._mode == "auto" and estimator.are_stale(step))
        return estimator(arrays, self._views()) if is_due else {}

    def _for_the_average(self, arrays: Arrays) -> Arrays:
        names = self._student.weight_names
        constrained = zip(names, self._student.constrained([tf.constant(arrays[name]) for name in names]), strict=True)
        changed = {name: each.numpy() for name, each in constrained if not np.array_equal(each, arrays[name])}
        return changed | (self._estimators[""](arrays | changed, self._views()) if self._mode != "off" else {})
