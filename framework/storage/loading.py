"""Loading a network from a run, a `.keras` file, or whatever a reader plugin knows."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import keras
import numpy as np

from ..base.errors import InputError
from ..base.files import read_json
from ..base.private_apis import all_layers, fresh_names
from ..base.text import class_name
from ..config.discovery import load_plugins
from ..config.options import options_of, scheme_of
from ..config.registry import Plugin, plugins_of
from ..nets.precision import mark_as_loaded
from .adapting import adapted, with_pooled_features
from .checkpoints import read_checkpoint
from .final_activations import giving_logits
from .keras_files import facts_in, read_keras_file
from .run_folder import RunFolder
from .run_networks import Which, model_at, model_of_run, run_of
from .stored_network import StoredNetwork

KERAS_ENDINGS = (".keras", ".h5", ".hdf5")


@fresh_names()
def load_stored(
    path: str | Path,
    which: Which = "final",
    classifier: str = "",
    options: Mapping[str, Any] | None = None,
    side: int = 0,
) -> StoredNetwork:
    """The network at `path`, or at an address such as hf://OWNER/NAME, with all that is known about it.

    Of a run, "final" is what it evaluates at its latest step: "ema" if it keeps an average, and otherwise "last".
    `classifier` picks one of its loss's, such as "peer", in place of the student. `options` are the flags of
    tools.convert, such as the `mean` and `deviation` that a PyTorch file needs. A reader that has the option
    `image_size` gets `side` for it.
    """
    if not scheme_of(path) and not (path := Path(path)).exists():
        raise InputError(f"there are no weights at {path}. Correct the path.")
    if not scheme_of(path) and _is_pretrained_folder(Path(path)):
        path = Path(path, "config.json")
    reader, options = reader_of(path), dict(options or {})
    if reader:
        _refuse_choices(path, which, classifier)
        options |= {"image_size": side} if side and "image_size" in reader.options else {}
        own = {name: each.convert(options.pop(name), name) for name, each in reader.options.items() if name in options}
        read = reader.build({"path": path}, own)
        stored = read if isinstance(read, StoredNetwork) else StoredNetwork(read)
    else:
        stored = _from_keras_or_run(path, which, classifier)
    stored = stored.with_changes(source=path, class_names=_names_beside(path, stored) or stored.class_names)

    known = options_of(adapted)
    if unknown := options.keys() - known.keys():  # Only now, since a wrong ending is the likelier cause.
        raise InputError(f"{min(unknown)} does not apply to {path}. Leave it out.")
    stored = adapted(stored, **{name: known[name].convert(value, name) for name, value in options.items()})
    stored = with_pooled_features(stored)
    if not all(np.isfinite(array).all() for array in stored.model.get_weights()):
        raise InputError(f"{path} holds weights that are not finite. Give a network that did not diverge.")
    mark_as_loaded([stored.model, *all_layers(stored.model)])
    return stored


def load_network(
    path: str | Path,
    which: Which = "final",
    classifier: str = "",
    options: Mapping[str, Any] | None = None,
    side: int = 0,
) -> keras.Model:
    """The Keras model of what `load_stored` gives, with its `class_names` and its `reading` as attributes.

    As the student or the teacher of an experiment, it is checked as its file would be.
    """
    stored = load_stored(path, which, classifier, options, side)
    model = stored.bare_model()
    model.class_names, model.reading = stored.class_names, {"image_size": stored.image_size} | stored.reading._asdict()
    return model


def reader_of(path: str | Path) -> Plugin | None:
    """The reader plugin for this source. Runs and Keras' files need none."""
    load_plugins()
    if scheme := scheme_of(path):
        return plugins_of("reader").get(scheme)
    path = Path(path)
    if (path / "saved_model.pb").is_file():
        return plugins_of("reader").get("pb")
    if _is_pretrained_folder(path):
        return plugins_of("reader").get("json")
    return None if path.suffix == ".keras" or run_of(path) else plugins_of("reader").get(path.suffix[1:].lower())


def _is_pretrained_folder(path: Path) -> bool:
    """Such as save_pretrained writes. A run has a config.json too."""
    return (path / "config.json").is_file() and not RunFolder(path).identity_file.exists()


def _from_keras_or_run(source: str | Path, which: Which, classifier: str) -> StoredNetwork:
    path = Path(source)
    run = None if scheme_of(source) else run_of(path)
    if run and path.is_dir():
        model = model_of_run(run, which, classifier)
    elif run and path.suffix == ".npz":
        _refuse_choices(path, "best" if which == "best" else "final", "")
        model = model_at(run, read_checkpoint(path), which, classifier)
    elif path.suffix in KERAS_ENDINGS and not scheme_of(source):
        _refuse_choices(path, which, classifier)
        model = read_keras_file(path)
    else:
        known = ", ".join(name if scheme_of(name) else f".{name}" for name in ("keras", "h5", *plugins_of("reader")))
        raise InputError(
            f"{source} is no known kind of weights. Give a run folder, one of its checkpoints, or {known}."
        )
    stored = StoredNetwork.from_facts(model, run.network_facts() if run else facts_in(path), path).with_changes(run=run)
    stored = stored.with_changes(original=None, cut_from="") if classifier else stored  # Those are the student's.
    # Whatever a run's model ends in, its outputs were trained as the logits.
    return stored if run else stored.with_changes(model=giving_logits(model, path))


def _refuse_choices(path: str | Path, which: Which, classifier: str) -> None:
    if choice := classifier or ("" if which == "final" else which):
        raise InputError(
            f"{path} holds one network, so it has no '{choice}'. Give the run's folder, or leave that out."
        )


def names_file(source: str | Path) -> Path:
    """Where a user may list the classes of the network in this file."""
    return Path(source).with_suffix(".classes.json")


def _names_beside(path: str | Path, stored: StoredNetwork) -> tuple[str, ...]:
    files = () if scheme_of(path) or stored.run else (names_file(Path(path).resolve()), names_file(path))
    names = read_json(file) if (file := next(filter(Path.is_file, files), None)) else []
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise InputError(f'{file} must hold a list of class names, like ["cat", "dog"]. Correct or remove it.')
    return tuple(map(class_name, names))
