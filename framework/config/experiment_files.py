"""Reading experiment files."""

import inspect
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from ..base import migrate
from ..base.console import log
from ..base.errors import InputError, suggest
from ..base.quiet import load_tensorflow
from .discovery import blamed_on, private_name, run_file
from .sources import INSTALL_ROOT

SHIPPED = INSTALL_ROOT / "experiments"


class StoredText(str):
    """A value of a config.json, which may be someone else's."""


@dataclass(frozen=True)
class ExperimentFile:
    """`FILE` or `FILE:ARGUMENT`. `experiments/NAME.py` falls back to the shipped experiment of that name."""

    path: Path
    argument: str | None

    @classmethod
    def find(cls, spec: str | Path) -> "ExperimentFile":
        name, colon, argument = str(spec).partition(".py:")
        path = Path(f"{name}.py" if colon else name).expanduser()
        if not path.is_file() and path.parent == Path("experiments") and (SHIPPED / path.name).is_file():
            path = SHIPPED / path.name
        if not path.is_file():
            folders = [path.parent, SHIPPED] if path.parent == Path("experiments") else [path.parent]
            nearby = {file.name for folder in folders for file in folder.glob("[!_]*.py")}
            raise InputError(f"there is no experiment file {path}. {suggest(path.name, nearby)}")
        return cls(path.absolute(), argument if colon else None)

    def arms(self) -> object:
        """What get_arms() returns. If that requires an argument, it gets the file's, or empty text."""
        load_tensorflow()
        with blamed_on(f"the experiment file {self.path}"):
            function: Any = getattr(
                run_file(self.path, private_name("experiment", self.path)), "get_arms", lambda: None
            )
            is_asking = any(
                each.default is each.empty and each.kind is each.POSITIONAL_OR_KEYWORD
                for each in inspect.signature(function).parameters.values()
            )
            return function(self.argument or "") if is_asking else function()

    def call(self, function: str, *arguments: str) -> object:
        """What a function of the file returns, or None if it has no such function."""
        load_tensorflow()  # The file may define plugins, and then imports it.
        with blamed_on(f"the experiment file {self.path}"):
            module = run_file(self.path, private_name("experiment", self.path))
            return getattr(module, function)(*arguments) if hasattr(module, function) else None


def load_config(spec: str | Path) -> ConfigDict:
    """The config of an experiment file, or of a run's config.json, whose `plugins` are left out and never run."""
    if isinstance(spec, StoredText):
        raise InputError(f"a config.json names the experiment file {spec}, and its code is not run. Name it in a flag.")
    file = ExperimentFile.find(spec)
    if file.path.suffix == ".json":
        stored = migrate.read_config(file.path)
        if plugins := stored.pop("plugins", ()):
            listed = ",".join(map(str, plugins))
            log.info("A run's own plugins are loaded only if you name them, as in --config.plugins=%s", listed)
        return ConfigDict(_marked(stored), type_safe=False)
    config = file.call("get_config", *([] if file.argument is None else [file.argument]))
    if not isinstance(config, ConfigDict | dict):
        raise InputError(f"{file.path} has no get_config() that returns a ConfigDict. Define one.")
    return ConfigDict(config.to_dict() if isinstance(config, ConfigDict) else config, type_safe=False)


def _marked(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _marked(each) for key, each in value.items()}
    return StoredText(value) if isinstance(value, str) else value
