"""The networks in a run's folder: its model, its snapshots and those of its checkpoints."""

import json
from pathlib import Path
from typing import Literal

import keras

from ..base.console import log
from ..base.errors import InputError, suggest
from ..base.files import Arrays, atomic
from ..base.private_apis import fresh_names
from ..nets.network import Network
from .checkpoints import Checkpoint, checkpoint_path, module_arrays, read_checkpoint, read_latest
from .custom_objects import build_stored
from .keras_files import read_keras_file, why_not_loaded, write_keras_file
from .provenance import read_copies
from .run_folder import RunFolder

Which = Literal["final", "last", "best", "ema"]


def run_of(path: Path) -> RunFolder | None:
    """The run whose folder, model, checkpoint or snapshot this is."""
    if path.is_dir():
        return RunFolder(path)
    beside, above = RunFolder(path.parent), RunFolder(path.parent.parent)
    if path == beside.model_file and beside.architecture_file.is_file():
        return beside
    is_inside = path.suffix == ".npz" or path.parent == above.snapshots
    return above if is_inside and above.architecture_file.is_file() else None


def save_network(network: Network, arrays: Arrays, path: Path, run: RunFolder) -> None:
    """Writes `network` with `arrays` as a .keras file, which may be copied out of its run, and leaves it as it was."""
    own = network.arrays()
    network.assign(arrays)
    try:
        with atomic(path) as partial:
            write_keras_file(network.model, run.network_facts(), partial)
    finally:
        network.assign(own)


def last_checkpoint(folder: RunFolder) -> Checkpoint:
    """An earlier one does for a run that will resume, but never stands in for the end of a finished one."""
    checkpoint = read_latest(folder.checkpoints)
    if checkpoint is None:
        raise InputError(f"{folder.path} holds no checkpoint. Give the folder of a run that has trained.")
    if not folder.summary_file.is_file():
        log.info("%s has not finished: it stands at step %d.", folder.path, checkpoint.progress.step)
    elif not folder.is_search and checkpoint.progress.step != folder.summary()["steps"]:
        raise InputError(f"the last checkpoint of {folder.path} is damaged or missing. Use its model.keras.")
    return checkpoint


def model_of_run(folder: RunFolder, which: Which, classifier: str) -> keras.Model:
    if which == "final" and folder.summary_file.is_file() and folder.model_file.is_file() and not classifier:
        return read_keras_file(folder.model_file)
    checkpoint = last_checkpoint(folder)
    if which == "best" and not folder.is_search:
        if checkpoint.progress.best is None:
            raise InputError(f"{folder.path} has not been evaluated, so it has no best weights. Train for an epoch.")
        checkpoint = read_checkpoint(checkpoint_path(folder.checkpoints, checkpoint.progress.best["step"]))
    return model_at(folder, checkpoint, which, classifier)


@fresh_names()
def model_at(folder: RunFolder, checkpoint: Checkpoint, which: Which, classifier: str = "") -> keras.Model:
    if folder.is_search:
        raise InputError(
            f"{folder.path} is a search, whose only network is the one at its end. Finish it with --mode=prune, and "
            "give its folder, without a choice of weights."
        )
    if classifier and classifier not in folder.classifier_names():
        raise InputError(
            f"{folder.path} has no classifier '{classifier}'. {suggest(classifier, folder.classifier_names())}"
        )
    if which == "ema" and ("ema" not in checkpoint.groups or classifier):
        raise InputError(
            f"{folder.path} kept no average of its weights. Train with ema_decay, or choose other weights."
        )
    try:
        config = json.loads(folder.architecture_of(classifier).read_bytes())
        network = Network(build_stored(config, read_copies(folder.path)))
    except Exception as error:  # As for a .keras file.
        raise InputError(f"cannot build the model of {folder.architecture_file}: {why_not_loaded(error)}") from None
    stored = checkpoint.evaluated["model"] if which == "last" else checkpoint.evaluated_arrays
    stored = module_arrays(checkpoint.evaluated, classifier) if classifier else stored
    # By position: Keras does not give a nested model's variables the same names again.
    network.assign(dict(zip(network.arrays(), stored.values(), strict=True)))
    return network.model
