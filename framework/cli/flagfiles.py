"""Command-line words: flag files as people save them, and the `--config.KEY=VALUE` flags that absl cannot declare."""

import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from ..base.errors import InputError

MAX_FLAGFILE_BYTES = 1 << 20

_QUOTED = "\"[^\"]*\"|'[^']*'|\u201c[^\u201d]*\u201d|\u2018[^\u2019]*\u2019"
# A quote counts only at the start of a word or a value. One that is left open is caught in the group.
_WORD = re.compile(rf"(?:(?<![^\s=])(?:{_QUOTED}|([\"'\u201c\u2018]))|\S)+")


def expand_flagfiles(words: Sequence[str], parents: tuple[Path, ...] = ()) -> list[str]:
    expanded: list[str] = []
    for word in _join_values(words):
        name, _, value = word.partition("=")
        if name not in ("--flagfile", "-flagfile"):
            expanded.append(word)
            continue
        path = Path(value).expanduser()
        if parents and not path.exists():
            path = parents[-1].parent / path
        if path.resolve() in parents:
            raise InputError(f"the flag file {path} includes itself. Remove the circular --flagfile.")
        expanded += expand_flagfiles(list(_words_of(path)), (*parents, path.resolve()))
    return expanded


def split_overrides(words: Sequence[str]) -> tuple[dict[str, str], list[str]]:
    """The `--config.` flags by key, the last of a key winning, and the other words. A bare flag means true."""
    overrides, others = {}, []
    for word in _join_values(words):
        name, equals, value = word.partition("=")
        if name.startswith("--config."):
            overrides[name.removeprefix("--config.")] = value if equals else "true"
        elif name.startswith("--noconfig.") and not equals:
            overrides[name.removeprefix("--noconfig.")] = "false"
        else:
            others.append(word)
    return overrides, others


def _join_values(words: Sequence[str]) -> list[str]:
    """Turns `--flag value` into `--flag=value` for the flags that are handled here."""
    joined: list[str] = []
    for word in words:
        awaits_value = joined and re.fullmatch(r"--?flagfile|--config\.[^=]+", joined[-1])
        if awaits_value and not word.startswith("--"):
            joined[-1] += f"={word}"
        else:
            joined.append(word)
    return joined


def _words_of(path: Path) -> Iterator[str]:
    for number, line in enumerate(_read_text(path).splitlines(), 1):
        spans: list[list[int]] = []
        line = "" if line.lstrip().startswith("//") else line
        for word in itertools.takewhile(lambda word: not word[0].startswith("#"), _WORD.finditer(line)):
            if word[1]:
                raise InputError(f"line {number} of {path} opens a quote that it does not close: {line!r}.")
            if not spans or re.match(r"--[A-Za-z]", word[0]):
                spans.append([word.start(), word.end()])
            elif word[0] != "\\":  # A shell's way to go on in the next line.
                spans[-1][1] = word.end()
        for flag in (_unquote(line[start:end]) for start, end in spans):
            if not flag.startswith("-"):
                raise InputError(f"line {number} of {path} is not a flag: {line!r}. Write --name=value, or # first.")
            name, *value = re.split(r"\s*=\s*|\s+", flag, maxsplit=1)
            yield f"{name}={_unquote(value[0])}" if value else name


def _unquote(text: str) -> str:
    return text[1:-1] if re.fullmatch(_QUOTED, text) else text


def _read_text(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_FLAGFILE_BYTES:
            raise InputError(f"the flag file {path} is over the limit of 1 MiB. Check the path.")
        return path.read_text("utf-8-sig")
    except OSError as error:
        raise InputError(f"cannot read the flag file {path}: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError:
        raise InputError(f"the flag file {path} is not UTF-8. Save it in that encoding.") from None
