"""From an experiment file's config and the overriding flags to one checked config with every default filled in."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ml_collections import ConfigDict

from ..base.console import log
from ..base.errors import InputError, UnknownOptionError, suggest
from .discovery import load_plugins
from .experiment_files import load_config
from .options import REQUIRED, FlagText, Incidental, NestedExperiment, Option, Section, Sections, options_of, scheme_of
from .registry import Plugin, find, plugins_of
from .settings import INHERITED, Settings
from .switching import carry_over

Config = dict[str, Any]

ENGINE_OPTIONS = options_of(Settings)
NESTED_OPTIONS = {name: option for name, option in ENGINE_OPTIONS.items() if name not in INHERITED}


class Resolved(dict[str, Any]):
    """A resolved config or section. `unstated` has the defaults that were filled in, and stays so if resolved again."""

    unstated: Mapping[str, Any] = {}

    def __or__(self, changes: Any) -> Any:
        merged = type(self)({**self, **changes})
        merged.unstated = {name: value for name, value in self.unstated.items() if name not in changes}
        return merged


class ConfigOfTrained(Resolved):
    """A config for using a trained run, which needs few of the plugins that trained it."""


class Unresolved(dict[str, Any]):
    """A section of such a config as it was written, since its plugin is gone or has other options now."""

    def __init__(self, written: Config, cause: InputError) -> None:
        super().__init__(written)
        self.cause = cause


class Key(NamedTuple):
    """One dotted key of a resolved config."""

    key: str
    value: Any
    # A section's name comes with its plugin. An unresolved section has only its name, and no schema.
    schema: Option | Plugin | None
    # The plugin whose option it is.
    owner: Plugin | None = None
    is_stated: bool = True

    @property
    def paths(self) -> list[Path]:
        return [
            each for each in (self.value if isinstance(self.value, tuple) else [self.value]) if isinstance(each, Path)
        ]


def resolve_config(
    config: ConfigDict | Mapping[str, Any], overrides: Mapping[str, Any] | None = None, *, for_training: bool = True
) -> Config:
    """Checks `config` with `overrides` such as {"optimizer.name": "sam"}. Resolving it again changes nothing.

    A config that is not `for_training` may name plugins that are gone. That is an error only where one is needed.
    """
    strict = for_training and not isinstance(config, ConfigOfTrained)
    written, flags = _as_dict(config, "the config"), _nest(overrides or {})
    entries = ENGINE_OPTIONS["plugins"].convert(_as_text(flags.get("plugins", written.get("plugins", ()))), "plugins")
    flags["plugins"] = load_plugins(entries, required=strict)
    return _resolve_experiment(ENGINE_OPTIONS, written, flags, "", strict)


def walk(config: Config, options: Mapping[str, Option], prefix: str = "", owner: Plugin | None = None) -> Iterator[Key]:
    """Every key of a resolved config, without those of the sections that are marked `Incidental`."""
    for name, option in options.items():
        key, value, section = prefix + name, config[name], option.mark(Section)
        if not section and not option.mark(NestedExperiment):
            yield Key(key, value, option, owner, name not in getattr(config, "unstated", ()))
        elif value is None or option.mark(Incidental):
            continue
        elif isinstance(value, Unresolved):
            yield Key(f"{key}.name", value.get("name"), None)
        elif section:
            plugin = find(section.kind, value["name"])
            yield Key(f"{key}.name", plugin.name, plugin)
            yield from walk(value, plugin.options, f"{key}.", plugin)
        else:
            yield from walk(value, NESTED_OPTIONS, f"{key}.")


def plugins_in(config: Config, options: Mapping[str, Option] = ENGINE_OPTIONS) -> list[Plugin]:
    return [key.schema for key in walk(config, options) if isinstance(key.schema, Plugin)]


def teacher_user(config: Config, options: Mapping[str, Option]) -> Plugin | None:
    """A plugin that trains with the config's teacher, however deeply it is wrapped. A nested experiment has its own."""
    for name, option in options.items():
        if (section := option.mark(Section)) and config[name] and not isinstance(config[name], Unresolved):
            plugin = find(section.kind, config[name]["name"])
            if user := plugin if "teacher" in plugin.needs else teacher_user(config[name], plugin.options):
                return user
    return None


def _resolve_experiment(
    options: Mapping[str, Option], written: Config, flags: Config, prefix: str, strict: bool = True
) -> Config:
    config = _resolve_keys(options, written, flags, prefix, "the engine", strict)
    if config["init_from"] and not scheme_of(config["init_from"]):
        config["init_from"] = os.path.abspath(os.path.expanduser(config["init_from"]))  # noqa: PTH100, PTH111
    is_compared = any("teacher" in find("evaluator", name).needs for name in config["evaluators"] or ())
    if config["teacher"] and not (
        isinstance(config["loss"], Unresolved) or is_compared or teacher_user(config, options)
    ):
        log.info("The loss %s uses no teacher, so %steacher is skipped.", config["loss"]["name"], prefix)
        config["teacher"] = None
    return config


def _resolve_keys(
    options: Mapping[str, Option], written: Config, flags: Config, prefix: str, owner: str, strict: bool = True
) -> Resolved:
    for name in [*written, *flags]:
        if name not in options:
            advice = _advice(name, options, prefix)
            raise UnknownOptionError(f"{prefix}{name} is not an option of {owner}. {advice}", prefix + name)
    resolved = Resolved() if strict else ConfigOfTrained()
    for name, option in options.items():
        key = prefix + name
        if option.mark(Section):
            try:
                resolved[name] = _resolve_section(option, written.get(name), flags.get(name), key)
            except InputError as error:
                if strict or name in flags:
                    raise
                resolved[name] = Unresolved(_as_section(written.get(name), key), error)
        elif several := option.mark(Sections):
            resolved[name] = _resolve_sections(several.kind, written.get(name), flags.get(name), key, strict)
        elif option.mark(NestedExperiment):
            resolved[name] = _resolve_nested(written.get(name), flags.get(name), key)
        else:
            value = flags.get(name, written.get(name, option.default))
            if value is REQUIRED:
                raise InputError(f"{key} is required by {owner}. Set it in the file or with --config.{key}=...")
            resolved[name] = option.convert(value, key)
            if name not in flags and name not in written:
                resolved.unstated = {**resolved.unstated, name: resolved[name]}
    return resolved


def _advice(name: str, options: Mapping[str, Option], prefix: str) -> str:
    """Points to the places that have this very option, the sections below first, or else to the nearest name."""

    def within(sections: Mapping[str, Option], start: str) -> list[str]:
        kinds = {key: mark.kind for key, option in sections.items() if (mark := option.mark(Section))}
        owners = (key for key in kinds if any(name in each.options for each in plugins_of(kinds[key]).values()))
        return [f"{start}{key}.{name}" for key in owners if f"{start}{key}." != prefix]

    top = "".join(prefix.rpartition("experiment.")[:2])
    places = within(options, prefix) or [top + name] * (name in ENGINE_OPTIONS) or within(ENGINE_OPTIONS, top)
    return f"It belongs at {' or '.join(places)}." if places else suggest(name, options)


def _resolve_section(option: Option, written: Any, flags: Any, key: str) -> Config | None:
    section: Section = option.mark(Section)
    written, flags = _as_section(written, key), _as_section(flags, key)
    is_written, old_name = bool(written), written.pop("name", section.default)
    name = flags.pop("name", old_name)
    if option.default is None and name in ("", "none"):
        written = {}
    if option.default is None and name in (None, "", "none") and not written and not flags:
        return None
    if not name:
        raise InputError(f"{key}.name is not set. {suggest('', plugins_of(section.kind))}")
    plugin = _find(section.kind, name, key)
    if (
        is_written
        and old_name != name
        and old_name not in (None, "")
        and (option.default is not None or old_name != "none")
    ):
        written = carry_over(_wrapped_within(section.kind, written | {"name": old_name}, key), plugin, key)
    options = _resolve_keys(plugin.options, written, flags, f"{key}.", plugin.name)
    resolved = Resolved(name=plugin.name, **options)
    resolved.unstated = options.unstated
    return resolved


def _resolve_sections(kind: str, written: Any, flags: Any, key: str, strict: bool) -> Config | None:
    """Options by plugin. A flag that lists names replaces the file's list, and a flag for an option adds to it."""
    listed, flagged = _by_name(written, key), _as_section(flags, key) if isinstance(flags, Mapping) else {"name": flags}
    names = flagged.pop("name", None)
    if names is not None:
        listed = {name: listed.get(name, {}) | own for name, own in _by_name(names, key).items()}
    elif not strict:
        listed = {name: own for name, own in listed.items() if name in plugins_of(kind)}
    resolved = {}
    for name in listed | flagged:
        place = f"{key}.{name}"
        if name not in plugins_of(kind):
            raise InputError(f"{key}: there is no {kind} called '{name}'. {suggest(name, plugins_of(kind))}")
        own_flags = _as_dict(flagged.get(name, {}), place)
        resolved[name] = _resolve_keys(find(kind, name).options, listed.get(name, {}), own_flags, f"{place}.", name)
    return resolved or None


def _by_name(value: Any, key: str) -> dict[str, Config]:
    """From `"a,b"`, `["a", {"name": "b", "option": 1}]` or `{"a": {}, "b": {"option": 1}}`."""
    if isinstance(value, str):
        value = [name for name in Option(tuple[str, ...], ()).convert(FlagText(value), key) if name.lower() != "none"]
    if not isinstance(value, list | tuple):
        return {name: _as_dict(own or {}, f"{key}.{name}") for name, own in _as_dict(value or {}, key).items()}
    sections = [_as_section(item, key) for item in value]
    by_name = {str(section.pop("name", "")): section for section in sections}
    if len(by_name) < len(sections):
        raise InputError(f"{key} lists a plugin twice. List each once.")
    return by_name


def _find(kind: str, name: Any, key: str) -> Plugin:
    try:
        return find(kind, str(name))
    except InputError as error:
        raise InputError(f"{key}.name: {error}") from None


def _wrapped_within(kind: str, written: Config, key: str) -> list[tuple[Plugin, Config]]:
    """A section's plugin and those that it wraps, outermost first, each with its own options as they are written."""
    plugin = _find(kind, written.pop("name"), key)
    for name in written.keys() - plugin.options.keys():
        raise InputError(f"{key}.{name} is not an option of {plugin.name}. {suggest(name, plugin.options)}")
    slot = plugin.wrapped_slot
    if not slot or not (inner := _as_section(written.pop(slot, None), f"{key}.{slot}")):
        return [(plugin, written)]
    default = {"name": plugin.options[slot].mark(Section).default}
    return [(plugin, written), *_wrapped_within(kind, default | inner, f"{key}.{slot}")]


def _resolve_nested(written: Any, flags: Any, key: str) -> Config:
    """A nested experiment is a config, or the name of an experiment file. Keys beside that name override the file's."""
    written, flags = _as_section(written, key), _as_section(flags, key)
    if written.get("name"):
        cleared = {name: "none" for name, value in written.items() if value is None and name in NESTED_OPTIONS}
        flags = _overridden(written | cleared, flags, key)
    if file := flags.pop("name", None):
        written = load_config(file).to_dict()
    for name in INHERITED:
        written.pop(name, None)
        if name in flags:
            raise InputError(f"{key}.{name} is taken from the enclosing experiment. Set --config.{name} instead.")
    return _resolve_experiment(NESTED_OPTIONS, written, flags, f"{key}.")


def _overridden(written: Config, flags: Any, key: str) -> Config:
    merged = dict(written)
    for name, value in _as_section(flags, key).items():
        if not any(isinstance(each, Mapping | ConfigDict) for each in (value, written.get(name))):
            merged[name] = value
        else:
            merged[name] = _overridden(_as_section(written.get(name), f"{key}.{name}"), value, f"{key}.{name}")
    return merged


def _as_text(entries: Any) -> Any:
    return [str(entry) for entry in entries] if isinstance(entries, list | tuple) else entries


def _as_dict(value: Any, key: str) -> Config:
    if isinstance(value, ConfigDict):
        return value.to_dict()
    if not isinstance(value, Mapping):
        raise InputError(f"{key} is {value!r}, but must be a ConfigDict or a dict.")
    unstated = getattr(value, "unstated", {})
    return {name: own for name, own in value.items() if name not in unstated or own is not unstated[name]}


def _as_section(value: Any, key: str) -> Config:
    """`optimizer=sam` is short for `optimizer.name=sam`."""
    if value is None:
        return {}
    return {"name": value} if isinstance(value, str) else _as_dict(value, key)


def _nest(overrides: Mapping[str, Any]) -> Config:
    tree: Config = {}
    for key, value in overrides.items():
        *sections, name = key.split(".")
        branch = tree
        for section in sections:
            branch[section] = _as_section(branch.get(section), section)
            branch = branch[section]
        if isinstance(branch.get(name), dict):
            branch, name = branch[name], "name"
        branch[name] = FlagText(value) if isinstance(value, str) else value
    return tree
