"""Handing a run's metrics to the tracker plugins, which can neither slow it down nor stop it."""

import copy
import queue
import threading
import time
import uuid
from collections.abc import Mapping
from typing import Any

from ..base.console import log
from ..base.files import atomic
from ..base.secrets import without_secrets
from ..contracts import TrackedRun, Tracker
from .run_folder import RunFolder

SECONDS_TO_FINISH = 60


class Tracking:
    """Each tracker has a thread, and gets its calls there in order."""

    def __init__(self, trackers: Mapping[str, Tracker], folder: RunFolder, settings: Mapping[str, Any]) -> None:
        self._calls: dict[str, queue.SimpleQueue[tuple[str, Any]]] = {name: queue.SimpleQueue() for name in trackers}
        self._threads = {
            name: threading.Thread(target=_serve, args=(name, tracker, self._calls[name]), daemon=True)
            for name, tracker in trackers.items()
        }
        if trackers:
            self._send("start", TrackedRun(_id_of(folder), folder.path.absolute(), settings))
        for thread in self._threads.values():
            thread.start()

    def write(self, line: Mapping[str, Any]) -> None:
        self._send("write", line)

    def finish(self, summary: Mapping[str, Any] | None) -> None:
        self._send("finish", summary)
        deadline = time.monotonic() + SECONDS_TO_FINISH
        for name, thread in self._threads.items():
            thread.join(max(deadline - time.monotonic(), 0))
            if thread.is_alive():
                log.warning("The tracker %s is still busy, and may lack the last lines of metrics.jsonl.", name)

    def _send(self, method: str, argument: Any) -> None:
        for calls in self._calls.values():
            calls.put((method, copy.deepcopy(argument)))


def _serve(name: str, tracker: Tracker, calls: queue.SimpleQueue[tuple[str, Any]]) -> None:
    method, has_failed = "", False
    while method != "finish":
        method, argument = calls.get()
        try:
            getattr(tracker, method)(argument)
        except Exception as error:  # A client may fail in any way.
            if not has_failed:
                log.warning(
                    "The tracker %s failed in %s, and the run goes on: %s", name, method, without_secrets(repr(error))
                )
            if method == "start":
                return
            has_failed = True


def _id_of(folder: RunFolder) -> str:
    file = folder.tracking_file
    if not file.is_file():
        with atomic(file) as partial:
            partial.write_text(uuid.uuid4().hex, encoding="utf-8")
    return file.read_text(encoding="utf-8").strip()
