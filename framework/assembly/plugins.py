"""Calling the factories that a config names, each with the parts that it asks for."""

import contextlib
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any

import keras

from ..base.errors import InputError
from ..config.options import NestedExperiment, Section
from ..config.registry import find
from ..config.resolve import Config, Unresolved
from ..config.settings import INHERITED, seed_of_labels
from ..nets.building import building, own_seed
from ..storage.fitting import InitialNetwork
from ..storage.stored_network import StoredNetwork

# From the name of a factory's parameter, and the plugin's kind, to the part.
Provider = Callable[[str, str], Any]


class Plugins:
    """`nest` makes the experiment of a nested config."""

    def __init__(self, config: Config, provide: Provider, nest: Callable[[Config], Any]) -> None:
        self._config, self._provide, self._nest = config, provide, nest
        # The networks that model plugins have loaded from files, and the nested experiments.
        self.loaded_networks: list[InitialNetwork] = []
        self.nested: list[Any] = []

    def build(self, kind: str, within: AbstractContextManager[Any] | None = None, **parts: Any) -> Any:
        """The config's plugin of this kind, or None.

        The factory runs `within` a context, such as one that seeds Keras. The parts that it asks for are built before,
        so that they use up none of its random numbers. `parts` are further ones that it may ask for.
        """
        return self._build_section(kind, self._config[kind], within, parts)

    def build_each(self, kind: str) -> dict[str, Any]:
        """For evaluators and trackers, of which a config has several."""
        sections = self._config[f"{kind}s"] or {}
        return {name: self._build_section(kind, own | {"name": name}, None, {}) for name, own in sections.items()}

    def asks_for(self, kind: str, need: str) -> bool:
        return (need, kind) in _needs(kind, self._config[kind])

    def _build_section(
        self, kind: str, section: Config | None, within: AbstractContextManager[Any] | None, parts: Mapping[str, Any]
    ) -> Any:
        needs = _needs(kind, section)
        provided = {need: parts[need[0]] if need[0] in parts else self._provide(*need) for need in needs}
        with within or contextlib.nullcontext():
            return self._call(kind, section, provided, kind)

    def _call(self, kind: str, section: Config | None, provided: Mapping[tuple[str, str], Any], key: str) -> Any:
        if section is None:
            return None
        plugin = find(kind, section["name"])
        options = {name: section[name] for name in plugin.options}
        for name, option in plugin.options.items():
            if inner := option.mark(Section):
                place = f"{key}.{name}"
                # A model within another kind of plugin is a second network, and must not be the student's twin.
                is_second = inner.kind == "model" != kind
                with building(own_seed(self._config["seed"], place)) if is_second else contextlib.nullcontext():
                    options[name] = self._call(inner.kind, options[name], provided, place)
            elif option.mark(NestedExperiment):
                # With labels by its own seed, a teacher would pass on labels that the student must not have.
                inherited = {own: self._config[own] for own in INHERITED} | {"label_seed": seed_of_labels(self._config)}
                options[name] = self._nest(options[name] | inherited)
                self.nested.append(options[name])
        built = plugin.build({need: provided[need, kind] for need in plugin.needs}, options)
        if kind == "model" and isinstance(built, keras.Model) and (stored := StoredNetwork.of(built)):
            with contextlib.suppress(InputError):  # It may be a part of a model, and no classifier.
                loaded = InitialNetwork(stored, provided["dataset", kind], f"the model {stored.source}")
                self.loaded_networks.append(loaded)
                return built if key.startswith("model.") else loaded.model
        return built


def _needs(kind: str, section: Config | None) -> list[tuple[str, str]]:
    """What a section's plugin and those within it ask for, each with the kind that asks."""
    if section is None:
        return []
    if isinstance(section, Unresolved):
        raise section.cause
    plugin = find(kind, section["name"])
    own = ("dataset", *plugin.needs) if kind == "model" else plugin.needs
    inner = ((option.mark(Section), section[name]) for name, option in plugin.options.items())
    return [(need, kind) for need in own] + [need for mark, each in inner if mark for need in _needs(mark.kind, each)]
