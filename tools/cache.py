"""Lists the cache's entries with their sizes and last use, or removes some of them.

python -m tools.cache
python -m tools.cache --remove replays/3f2a9c1e5b7d4a60 compiled

Name an entry as the list shows it, or a whole kind. A run that needs a removed entry makes it again.
"""

import contextlib
import time

from absl import flags
from tqdm import tqdm

from framework import InputError, log
from framework.internal import CacheEntry, cache_root, run_command, torch_environment

FLAGS = flags.FlagValues()
flags.DEFINE_bool("remove", False, "Remove the entries or the kinds that follow.", flag_values=FLAGS)


def main(arguments: list[str], overrides: dict[str, str]) -> None:
    if overrides or bool(arguments) != FLAGS.remove:
        raise InputError("give no argument to list the cache, or --remove with the names of entries.")
    folders = (each for each in sorted(cache_root().glob("[!.]*/[!.]*/")) if each.parent != torch_environment())
    entries = {f"{each.parent.name}/{each.name}": CacheEntry(each.parent.name, each.name) for each in folders}
    if FLAGS.remove:
        _remove(entries, [name.rstrip("/") for name in arguments])
    else:
        _list(entries)


def _list(entries: dict[str, CacheEntry]) -> None:
    sizes = {name: _size(entry) for name, entry in entries.items()}
    width = max(map(len, ["entry", *entries]))
    print(f"{'entry':{width}}  {'size':>7}  last used")
    for name, entry in entries.items():
        used = time.strftime("%Y-%m-%d %H:%M", time.localtime(entry.folder.stat().st_mtime))
        print(f"{name:{width}}  {_in_words(sizes[name]):>7}  {used}")
    print(f"{len(entries)} entries take {_in_words(sum(sizes.values()))} in {cache_root()}.")


def _remove(entries: dict[str, CacheEntry], names: list[str]) -> None:
    """Nothing is removed unless every name is known and no entry is being made."""
    if unknown := set(names) - entries.keys() - {entry.kind for entry in entries.values()}:
        raise InputError(f"the cache has no entry or kind '{min(unknown)}'. python -m tools.cache lists them.")
    chosen = {name: entry for name, entry in entries.items() if name in names or entry.kind in names}
    with contextlib.ExitStack() as held:
        for entry in chosen.values():
            held.enter_context(entry.locked(wait=False))
        for name, entry in chosen.items():
            size = _size(entry)
            entry.remove()
            log.info("Removed %s, which took %s.", name, _in_words(size))


def _size(entry: CacheEntry) -> int:
    size = 0
    for file in entry.folder.rglob("*"):
        with contextlib.suppress(OSError):  # A run may be replacing it.
            size += file.stat().st_size if file.is_file() else 0
    return size


def _in_words(size: int) -> str:
    return f"{tqdm.format_sizeof(size)}B" if size >= 1000 else f"{size}B"


if __name__ == "__main__":
    run_command(main, FLAGS, stoppable=False)
