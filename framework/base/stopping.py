"""Requests to stop, from signals and the time limit. They only set a flag; work stops at the next safe place."""

import contextlib
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import FrameType

from .errors import Stopped

SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)


@dataclass
class _Requests:
    signal_name: str = ""
    started: float = 0.0
    deadline: float = math.inf
    listening: bool = False
    # In a cluster, this replaces stopping alone.
    on_heartbeat: Callable[[], None] | None = None


_requests = _Requests()


def reason() -> str:
    """Why this process wants to stop, or ""."""
    return _requests.signal_name or ("the time limit" if time.monotonic() >= _requests.deadline else "")


def stopped(cause: str) -> Stopped:
    return Stopped(f"Stopped by {cause}. Nothing is lost: run the same command to resume.")


def heartbeat() -> None:
    """Marks a place where slow work may stop, and tells the other workers that this one is alive."""
    if _requests.on_heartbeat:
        _requests.on_heartbeat()
    elif reason():
        raise stopped(reason())


@contextlib.contextmanager
def heartbeats_to(callback: Callable[[], None]) -> Iterator[None]:
    before, _requests.on_heartbeat = _requests.on_heartbeat, callback
    try:
        yield
    finally:
        _requests.on_heartbeat = before


@contextlib.contextmanager
def listening() -> Iterator[None]:
    """Within this block the signals ask to stop in place of killing, and the time limit's clock runs."""
    if _requests.listening:
        yield
        return
    _requests.listening, _requests.started = True, time.monotonic()
    before = {number: signal.getsignal(number) for number in SIGNALS} if _can_handle_signals() else {}
    _install_handlers()
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        _requests.listening, _requests.signal_name, _requests.deadline = False, "", math.inf


def limit_time(seconds: float) -> None:
    """Asks to stop this long after the listening began."""
    _requests.deadline = _requests.started + seconds


@contextlib.contextmanager
def signals_held() -> Iterator[None]:
    """Delays the signals over code that installs its own handlers, then puts ours back.

    Threads that start within the block never receive them.
    """
    before = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
    try:
        yield
    finally:
        if _requests.listening:
            _install_handlers()
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _can_handle_signals() -> bool:
    return threading.current_thread() is threading.main_thread()


def _install_handlers() -> None:
    def note(number: int, _frame: FrameType | None) -> None:
        _requests.signal_name = signal.Signals(number).name

    for number in SIGNALS if _can_handle_signals() else ():
        signal.signal(number, note)
