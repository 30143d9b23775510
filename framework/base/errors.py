"""The ways in which a run ends early."""

import contextlib
import difflib
from collections.abc import Iterable, Iterator


class StillhouseError(Exception):
    """A failure whose message says everything, so commands print it without a traceback."""

    exit_status = 1


class InputError(StillhouseError):
    """A bad config or file. The message names the key or file, the cause and the remedy."""

    exit_status = 2


class UnknownOptionError(InputError):
    """A dotted `key` that neither the engine nor the section's plugin has."""

    def __init__(self, message: str, key: str = "") -> None:
        super().__init__(message)
        self.key = key


class DivergedError(StillhouseError):
    """The loss or the weights are no longer finite."""


class Stopped(StillhouseError):
    """A signal or the time limit ended the run. The same call resumes it."""

    exit_status = 75


@contextlib.contextmanager
def within(place: str) -> Iterator[None]:
    """Puts `place` before the message of an InputError."""
    try:
        yield
    except InputError as error:
        raise InputError(f"in {place}: {error}") from None


def suggest(word: str, valid: Iterable[str]) -> str:
    """A sentence that gives the valid name nearest to `word`, then all of them."""
    names = sorted(valid)
    if not names:
        return "There are none to choose from."
    nearest = difflib.get_close_matches(word.lower(), names, n=1, cutoff=0.4)
    guess = f"Did you mean '{nearest[0]}'? " if nearest else ""
    return f"{guess}Valid: {', '.join(names)}."
