"""What becomes of a file's options when a flag switches their plugin."""

from typing import Any

from ..base.console import log
from ..base.errors import InputError
from .options import NestedExperiment, Section
from .registry import Plugin

# These are methods, whose options are their own however alike their names. Only the recipe's options pass on.
METHODS, OF_THE_RECIPE = ("loss", "optimizer", "mix"), ("label_smoothing",)


def carry_over(old: list[tuple[Plugin, dict[str, Any]]], new: Plugin, key: str) -> dict[str, Any]:
    """The options for `new`. `old` has the file's plugin and those that it wraps, each with its own options."""
    if (slot := new.wrapped_slot) and new.options[slot].mark(Section).adopts:
        wrapped: dict[str, Any] = {}
        for plugin, options in reversed(old):
            if plugin.wrapped_slot and plugin.is_sharpness_aware and new.is_sharpness_aware:
                log.info("%s: %s takes the place of the file's %s, with its own options.", key, new.name, plugin.name)
            else:
                wrapped = {"name": plugin.name, **options} | ({str(plugin.wrapped_slot): wrapped} if wrapped else {})
        if wrapped:
            log.info("%s: the file's %s becomes the %s of %s.", key, wrapped["name"], slot, new.name)
        return {slot: wrapped} if wrapped else {}
    kept = {
        name: value
        for plugin, options in old
        for name, value in options.items()
        if (plugin is new or new.kind not in METHODS or name in OF_THE_RECIPE) and _takes(new, name, value)
    }
    for verb, names in (("keeps", kept.keys()), ("drops", {name for _, own in old for name in own} - kept.keys())):
        if names:
            log.info("%s: %s %s the file's %s.", key, new.name, verb, ", ".join(sorted(names)))
    return kept


def _takes(plugin: Plugin, name: str, value: Any) -> bool:
    option = plugin.options.get(name)
    if option is None or option.mark(Section) or option.mark(NestedExperiment):
        return option is not None
    try:
        option.convert(value, name)
    except InputError:
        return False
    return True
