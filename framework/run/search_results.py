"""What a search leaves behind: the cut network, the interim ones with their bank, and the summary."""

import contextlib
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from ..base.console import log, progress
from ..base.files import Arrays, atomic, digest
from ..base.private_apis import all_layers
from ..contracts import Pruner
from ..data.subsets import spread
from ..nets.building import building
from ..nets.groups import Groups
from ..nets.network import Network
from ..storage.model_files import save_network
from ..storage.rebuilding import with_channels
from ..storage.run_folder import RunFolder
from .experiment import Experiment
from .search import Rounds
from .teaching import make_bank, spaced_by_loss

BATCHES_FOR_STATISTICS = 16


def write_results(
    experiment: Experiment,
    pruner: Pruner,
    groups: Groups,
    search: Rounds,
    folder: RunFolder,
    original: Arrays,
    seconds: float,
) -> dict[str, Any]:
    """Returns the summary. `original` has the arrays before the warm-up."""
    last = len(search.cuts)
    interim = spaced_by_loss(search.losses[:last], min(pruner.teachers, last), to_the_worst=False)
    if len(interim) < pruner.teachers:
        log.warning("The search met only %d network(s) before its last, so the bank has no more.", len(interim))
    paths = {number: folder.snapshots / f"round_{number:04d}.keras" for number in interim}
    for number, path in (paths | {last: folder.model_file}).items():
        if number == last or not path.is_file():
            with building(experiment.settings.seed):
                network = Network(with_channels(groups, search.kept_after(number), pruner.rescale))
            _estimate_statistics(experiment, network, pruner.batch_size)
            save_network(network, network.arrays(), path)
    with atomic(folder.architecture_file) as partial:
        partial.write_text(network.model.to_json(), encoding="utf-8")
    if paths and not folder.bank_file.is_file():
        make_bank(experiment, list(paths.values()), folder.bank_file, scan="off")
    kept = search.kept_after(last)
    return {
        "rounds": last,
        "before": _measured(experiment, experiment.student, original) | {"judging_loss": search.losses[0]},
        "after": _measured(experiment, network, network.arrays()) | {"judging_loss": search.losses[-1]},
        "teachers": [{"round": number, "loss": search.losses[number]} for number in interim],
        "channels": {name: {"kept": int(mask.sum()), "whole": len(mask)} for name, mask in kept.items()},
        "uncut_layers": groups.uncut_layers,
        "search_seconds": seconds,
        "weights_sha256": digest(*network.arrays().values()),
    }


def _estimate_statistics(experiment: Experiment, network: Network, batch_size: int) -> None:
    """Batch norm's moving statistics are those of the whole network. They become means over training batches."""
    norms = [each for each in all_layers(network.model) if isinstance(each, keras.layers.BatchNormalization)]
    if not norms:
        return
    batch_size = min(batch_size, len(experiment.rows.train))
    rows = spread(experiment.rows.train, BATCHES_FOR_STATISTICS * batch_size)
    batches = rows[: len(rows) // batch_size * batch_size].reshape(-1, batch_size)
    arrays = [tf.constant(array) for array in network.arrays().values()]
    forward = tf.function(lambda *given: network(*given, training=True).statistics, autograph=False)
    totals = [np.zeros(array.shape) for array in network.statistics().values()]
    with contextlib.ExitStack() as undo, progress("estimating statistics", len(batches), "batches") as advance:
        for layer in norms:
            undo.callback(setattr, layer, "momentum", layer.momentum)
            layer.momentum = 0.0
        for batch in batches:
            statistics = forward(arrays, experiment.inference.images(experiment.dataset.train, batch))
            totals = [total + each.numpy() for total, each in zip(totals, statistics, strict=True)]
            advance(1)
    means = {name: total / len(batches) for name, total in zip(network.statistics(), totals, strict=True)}
    network.assign(network.weights() | means)


def _measured(experiment: Experiment, network: Network, arrays: Arrays) -> dict[str, Any]:
    test, inference = experiment.dataset.test, experiment.inference
    metrics = inference.evaluate(inference.classifier(network, arrays), test)
    return {"macs": network.count_macs(experiment.dataset.image_shape), "parameters": network.parameters} | metrics
