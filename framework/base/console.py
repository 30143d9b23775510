"""Messages and progress: bars on a terminal, plain lines anywhere else. Results go to stdout, these to stderr."""

import contextlib
import logging
import sys
import time
from collections.abc import Callable, Iterator

from tqdm import tqdm

from .stopping import heartbeat

SECONDS_BETWEEN_LINES = 30


class _Console(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        # A closed terminal or a full log disk must not cost the run its checkpoint.
        with contextlib.suppress(OSError):
            tqdm.write(prefix + self.format(record), file=sys.stderr)


log = logging.getLogger("stillhouse")
log.addHandler(_Console())
log.setLevel(logging.INFO)
log.propagate = False


def shows_bars() -> bool:
    return (sys.stderr.isatty() or "ipykernel" in sys.modules) and log.isEnabledFor(logging.INFO)


def bar(title: str, total: int | None, unit: str, done: int = 0) -> tqdm:
    """A progress bar with an ETA, which draws nothing outside a terminal."""
    return tqdm(
        desc=title,
        total=total,
        initial=done,
        unit=unit,
        unit_scale=unit in ("B", "MACs"),
        leave=False,
        dynamic_ncols=True,
        disable=not shows_bars(),
    )


@contextlib.contextmanager
def progress(title: str, total: int | None, unit: str) -> Iterator[Callable[[int], None]]:
    """Yields `advance(amount)` for slow work. Call it often, from the main thread: it is where a signal stops it."""
    done, last_line = 0, time.monotonic()

    def advance(amount: int) -> None:
        nonlocal done, last_line
        done += amount
        shown.update(amount)
        if not shows_bars() and time.monotonic() - last_line > SECONDS_BETWEEN_LINES:
            log.info("%s: %d of %s", title, done, total or "?")
            last_line = time.monotonic()
        heartbeat()

    with bar(title, total, unit) as shown:
        yield advance
