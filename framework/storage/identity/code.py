"""The digests of the code that computes a run: files by what they say, and definitions by what they read."""

import inspect
from collections.abc import Iterable, Sequence

import keras

from ...base.files import digest
from ...config.registry import Plugin
from ...config.sources import INSTALL_ROOT, Source, engine_sources, syntax_digest
from .networks import custom_definitions
from .values import Values


def code_in_files(plugins: Sequence[Plugin], more: Iterable[Source] = ()) -> dict[str, str]:
    """Of the engine, the `plugins` and `more`. It is known before anything is built."""
    code = {str(each.file.relative_to(INSTALL_ROOT)): syntax_digest(each.text) for each in engine_sources()}
    sources = {each.file: each for each in [*(each for plugin in plugins for each in plugin.sources()), *more]}
    for file, source in sources.items():
        name = str(file.relative_to(INSTALL_ROOT)) if source.is_shipped else file.name
        while name in code:
            name += "'"
        # A process that has loaded a file before an edit may import the rest after it, and so run neither version.
        versions = list(dict.fromkeys(map(syntax_digest, (source.text, source.present_text))))
        code[name] = versions[0] if len(versions) == 1 else digest(versions)
    return code


def plugin_digest(plugin: Plugin) -> str:
    return digest([syntax_digest(source.text) for source in plugin.sources()], Values(plugin.factory).digest)


def whole_code(plugins: Sequence[Plugin], models: Sequence[keras.Model]) -> tuple[dict[str, str], list[Source]]:
    """Of `plugins` that have been built, and of the custom layers of `models`. Returns their files too."""
    # A dataset's fingerprint covers whatever it reads, such as a folder that depends on the machine.
    counted = [each for each in plugins if each.kind != "dataset" or not each.sources()]
    values = {f"{each.kind} {each.name}": Values(inspect.unwrap(each.factory)) for each in counted}
    for number, definition in enumerate(each for model in models for each in custom_definitions(model)):
        values[f"custom layer {number} ({definition.__name__})"] = Values(definition)
    met = [source for each in values.values() for source in each.sources]
    code = code_in_files(plugins, met) | {name: each.digest for name, each in values.items()}
    return code, [*(source for plugin in plugins for source in plugin.sources()), *met]
