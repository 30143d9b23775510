"""The table of plugins."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from ..base.errors import InputError, suggest
from ..base.files import digest
from .options import Option, Section, options_of
from .sources import Namespace, Source, bytecode_digest, helpers_of, home_of, source_of, syntax_digest

# What a factory of each kind may ask for, by the names of its ordinary parameters.
PROVIDED: dict[str, tuple[str, ...]] = {
    "dataset": ("given",),
    "sampler": ("dataset", "loss", "plan", "rows"),
    "augmentation": ("dataset", "plan"),
    "mix": ("dataset",),
    "model": ("dataset", "given", "initial", "rows", "teacher"),
    "loss": ("dataset", "plan", "rows", "student", "teacher"),
    "optimizer": ("plan", "schedule", "student", "weight_names"),
    "schedule": ("plan",),
    "teacher": ("dataset", "given", "plan", "rows", "student"),
    "pruner": ("dataset",),
    "evaluator": ("dataset", "rows", "teacher"),
    "tracker": (),
    "reader": ("path",),
}

Factory = TypeVar("Factory", bound=Callable[..., Any])


@dataclass(frozen=True)
class Plugin:
    """A registered factory with its schema."""

    kind: str
    name: str
    factory: Callable[..., Any]
    options: dict[str, Option]
    needs: tuple[str, ...]
    # Where the factory is defined. A module outside any file, such as a notebook, goes by its name.
    origin: str
    # That file as it was then.
    source: Source | None = field(repr=False)
    is_sharpness_aware: bool = False

    @property
    def has_fingerprint(self) -> bool:
        """Whether what it returns has a fingerprint of its own, which covers the files that it reads."""
        return self.kind in ("dataset", "teacher")

    @property
    def home(self) -> Namespace:
        return home_of(inspect.unwrap(self.factory))

    @property
    def wrapped_slot(self) -> str | None:
        """The option through which it wraps another plugin of its own kind."""
        sections = ((name, option.mark(Section)) for name, option in self.options.items())
        return next((name for name, section in sections if section and section.kind == self.kind), None)

    @property
    def source_digest(self) -> str:
        """Of its file and the helpers that the file names, or in a notebook of the factory's own bytecode."""
        if self.source:
            return digest(sorted({syntax_digest(each.text) for each in (self.source, *helpers_of(self.home))}))
        factory = inspect.unwrap(self.factory)
        functions = vars(factory).values() if isinstance(factory, type) else [factory]
        return digest([bytecode_digest(each.__code__) for each in functions if hasattr(each, "__code__")])

    @property
    def summary(self) -> str:
        return (inspect.getdoc(self.factory) or "").partition("\n")[0]

    def build(self, provided: Mapping[str, Any], options: Mapping[str, Any]) -> Any:
        return self.factory(**{name: provided[name] for name in self.needs}, **options)


_plugins: dict[str, dict[str, Plugin]] = {kind: {} for kind in PROVIDED}


def register(kind: str, name: str | None = None, *, sharpness_aware: bool = False) -> Callable[[Factory], Factory]:
    """Registers a function or class as a plugin, by default under its own name.

    Keyword-only parameters are the plugin's options. The other parameters name what it needs from the engine.
    When a flag switches to a `sharpness_aware` optimizer, it replaces another such one, and wraps any other.
    """
    if kind not in PROVIDED:
        raise InputError(f"there is no kind of plugin called '{kind}'. {suggest(str(kind), PROVIDED)}")

    def add(factory: Factory) -> Factory:
        options = options_of(factory)
        needs = tuple(parameter for parameter in inspect.signature(factory).parameters if parameter not in options)
        file = getattr(inspect.getmodule(factory), "__file__", None)
        origin = f"{Path(file).resolve() if file else factory.__module__}:{factory.__qualname__}"
        source = source_of(home_of(inspect.unwrap(factory)))
        plugin = Plugin(kind, name or factory.__name__, factory, options, needs, origin, source, sharpness_aware)
        _check(plugin)
        _plugins[kind][plugin.name] = plugin
        return factory

    return add


def _check(plugin: Plugin) -> None:
    title = f"{plugin.kind} '{plugin.name}'"
    for need in plugin.needs:
        if need not in PROVIDED[plugin.kind]:
            raise InputError(
                f"{title} has a parameter '{need}' that the engine cannot provide (it has: "
                f"{', '.join(PROVIDED[plugin.kind]) or 'nothing'}). If it is an option, put it after a '*'."
            )
    if "name" in plugin.options:
        raise InputError(f"{title} has an option 'name', the key that picks the plugin. Rename the option.")
    # The same definition may come again: a notebook cell run twice, or one file imported under two names.
    taken = _plugins[plugin.kind].get(plugin.name)
    if taken and taken.origin != plugin.origin:
        raise InputError(f"{title} is registered twice, by {taken.origin} and by {plugin.origin}. Rename one.")


def plugins_of(kind: str) -> dict[str, Plugin]:
    return dict(sorted(_plugins[kind].items()))


def all_plugins() -> list[Plugin]:
    return [plugin for table in _plugins.values() for plugin in table.values()]


def find(kind: str, name: str) -> Plugin:
    if name not in _plugins[kind]:
        raise InputError(f"there is no {kind} called '{name}'. {suggest(name, _plugins[kind])}")
    return _plugins[kind][name]
