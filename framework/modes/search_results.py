"""What a search leaves behind: the cut network, the interim ones with their bank, and the summary."""

from typing import Any

from ..assembly.experiment import Experiment
from ..base.console import log
from ..base.files import Arrays, atomic, digest
from ..base.stopping import heartbeat
from ..contracts import Pruner
from ..data.leaks import describe_splits
from ..data.subsets import fixed_sample
from ..engine.statistics import Estimator
from ..nets.building import building
from ..nets.network import Network
from ..pruning.cutting import with_channels
from ..pruning.groups import Groups
from ..pruning.search import SearchState
from ..storage.loading import load_stored
from ..storage.run_folder import RunFolder
from ..storage.run_networks import save_network
from .teaching import is_at_chance, make_bank, spaced_by_loss


def write_results(
    experiment: Experiment,
    pruner: Pruner,
    groups: Groups,
    search: SearchState,
    folder: RunFolder,
    original: Arrays,
    seconds: float,
) -> dict[str, Any]:
    """Returns the summary. `original` has the arrays before the warm-up."""
    last, rows = len(search.cuts), fixed_sample(experiment.rows.train, len(experiment.rows.train))
    size = min(pruner.batch_size, len(rows))
    batches = rows[: len(rows) // size * size].reshape(-1, size)

    def cut_network(rounds: int) -> Network:
        with building(experiment.settings.seed):
            network = Network(with_channels(groups, search.kept_after(rounds), pruner.rescale))
        heartbeat()
        images = (experiment.inference.images(experiment.dataset.train, batch) for batch in batches)
        network.assign(network.arrays() | Estimator(network, frozen_too=True)(network.arrays(), images))
        return network

    paths = {}
    for number in spaced_by_loss(search.losses[:last], min(pruner.teachers, last), to_the_worst=False):
        path = folder.snapshots / f"round_{number:04d}.keras"
        network = Network(load_stored(path).model) if path.is_file() else cut_network(number)
        if not is_at_chance(experiment, experiment.inference.classifier(network)):
            save_network(network, network.arrays(), path, folder)
            paths[number] = path
    if len(paths) < pruner.teachers:
        log.info("The search met only %d network(s) that can teach, so the bank has no more.", len(paths))
    network = cut_network(last)
    save_network(network, network.arrays(), folder.model_file, folder)
    with atomic(folder.architecture_file) as partial:
        partial.write_text(network.model.to_json(), encoding="utf-8")
    if paths and not folder.bank_file.is_file():
        make_bank(experiment, list(paths.values()), folder.bank_file, scan="off")
    kept = search.kept_after(last)
    return {
        "rounds": last,
        "before": _measured(experiment, experiment.student, original) | {"judging_loss": search.losses[0]},
        "after": _measured(experiment, network, network.arrays()) | {"judging_loss": search.losses[-1]},
        "teachers": [{"round": number, "loss": search.losses[number]} for number in paths],
        "splits": describe_splits(experiment.dataset, None, experiment.rows),
        "channels": {name: {"kept": int(mask.sum()), "whole": len(mask)} for name, mask in kept.items()},
        "uncut_layers": groups.uncut_layers,
        "search_seconds": seconds,
        "weights_sha256": digest(*network.arrays().values()),
    }


def _measured(experiment: Experiment, network: Network, arrays: Arrays) -> dict[str, Any]:
    test, inference = experiment.dataset.test, experiment.inference
    metrics = inference.evaluate(inference.classifier(network, arrays), test)
    return {"macs": network.count_macs(experiment.dataset.image_shape), "parameters": network.parameters} | metrics
