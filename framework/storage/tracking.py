"""Handing a run's metrics to the tracker plugins, which can neither slow it down nor stop it."""

import collections
import contextlib
import copy
import queue
import threading
import time
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..base.console import log
from ..base.errors import StillhouseError
from ..base.files import atomic, read_json, write_json
from ..base.secrets import without_secrets
from ..contracts import TrackedRun, Tracker
from .run_folder import RunFolder

SECONDS_TO_FINISH = 60


class Tracking:
    def __init__(self, trackers: Mapping[str, Tracker], folder: RunFolder, settings: Mapping[str, Any]) -> None:
        if trackers and not folder.tracking_file.is_file():
            for name in trackers:
                write_json(_count_file(folder, name), 0)
            with atomic(folder.tracking_file) as partial:
                partial.write_text(uuid.uuid4().hex, encoding="utf-8")
        self._threads = [_TrackerThread(name, tracker, folder, settings) for name, tracker in trackers.items()]

    def send(self, method: str, argument: Any) -> None:
        for thread in self._threads:
            thread.calls.put((method, copy.deepcopy(argument)))

    def end(self, method: str, argument: Any) -> None:
        self.send(method, argument)
        deadline = time.monotonic() + SECONDS_TO_FINISH
        for thread in self._threads:
            thread.join(max(deadline - time.monotonic(), 0))
            if thread.is_alive() or thread.owed:
                log.warning("The tracker %s lacks some lines of metrics.jsonl.", thread.name)


def catch_up(trackers: Mapping[str, Tracker], folder: RunFolder, settings: Mapping[str, Any]) -> None:
    """For a finished run, whose trackers may have been down at its end."""
    if behind := {name: tracker for name, tracker in trackers.items() if _owed(folder, name)}:
        Tracking(behind, folder, settings).end("finish", folder.summary())


def _count_file(folder: RunFolder, name: str) -> Path:
    """It holds how many lines the tracker has got without a gap."""
    return folder.path / f"tracked_by_{name}.json"


def _owed(folder: RunFolder, name: str) -> collections.deque[tuple[int, Any]]:
    file = _count_file(folder, name)
    return collections.deque(list(enumerate(folder.metrics()))[read_json(file) :] if file.is_file() else [])


class _TrackerThread(threading.Thread):
    """Makes one tracker's calls in order. Lines wait behind one that fails, which is passed over only at the end."""

    def __init__(self, name: str, tracker: Tracker, folder: RunFolder, settings: Mapping[str, Any]) -> None:
        super().__init__(name=name, daemon=True)
        self._run = TrackedRun(folder.tracking_file.read_text("utf-8").strip(), folder.path.absolute(), dict(settings))
        self._tracker, self._has_failed = tracker, False
        self._file, self._lines, self.owed = _count_file(folder, name), len(folder.metrics()), _owed(folder, name)
        self.calls = queue.SimpleQueue[tuple[str, Any]]()
        self.start()

    def run(self) -> None:
        has_started = self._succeeds("start", self._run)
        while (call := self.calls.get())[0] == "write":
            # While calls queue up behind a service that is slow to fail, it is not tried again for each.
            is_worth_trying = self.calls.empty() or (has_started and not self.owed)
            has_started = has_started or (is_worth_trying and self._succeeds("start", self._run))
            self.owed.append((self._lines, call[1]))
            while has_started and is_worth_trying and self.owed and self._succeeds("write", self.owed[0][1]):
                self.owed.popleft()
            self._lines += 1
            self._record()
        if has_started or self._succeeds("start", self._run):
            self.owed = collections.deque(each for each in self.owed if not self._succeeds("write", each[1]))
            self._record()
            self._succeeds(*call)

    def _record(self) -> None:
        with contextlib.suppress(StillhouseError):  # At worst some lines come twice.
            write_json(self._file, self.owed[0][0] if self.owed else self._lines)

    def _succeeds(self, method: str, argument: Any) -> bool:
        try:
            getattr(self._tracker, method)(argument)
        except Exception as error:  # A client may fail in any way.
            if not self._has_failed:
                cause = without_secrets(repr(error))
                log.warning("The tracker %s failed in %s, and the run continues: %s", self.name, method, cause)
            self._has_failed = True
            return False
        return True
