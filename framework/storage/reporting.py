"""Where a run's metrics go: metrics.jsonl, TensorBoard, train.log and the console."""

import contextlib
import json
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tensorboard.compat.proto import event_pb2, summary_pb2
from tensorboard.plugins.hparams import summary_v2 as hparams
from tensorboard.summary.writer.record_writer import RecordWriter

from ..base.console import bar, log, shows_bars
from ..base.files import writing
from .checkpoints import Progress
from .run_folder import RunFolder

Line = dict[str, Any]
_EVENTS = "events.out.tfevents"


class Reporter:
    """The chief's. On a resume it first drops what was logged after the checkpoint, so no step appears twice."""

    def __init__(
        self, folder: RunFolder, progress: Progress, total_steps: int, settings: Mapping[str, Any], title: str = ""
    ) -> None:
        """A `title` tells its lines on the console from those of other runs."""
        self._folder, self._total_steps, self._title = folder, total_steps, title
        last = {"train": progress.step, "eval": progress.latest["step"] if progress.latest else -1}
        _, size = folder.last_metrics(lambda line: line["step"] <= last.get(line["split"], -1))
        with writing(folder.metrics_file), folder.metrics_file.open("ab") as file:
            file.truncate(size)

        self._events_file = _next_events_file(folder.path)
        self._add_event(file_version="brain.Event:2")
        # TensorBoard discards what it has seen from this step on.
        self._add_event(step=progress.step + 1, session_log={"status": event_pb2.SessionLog.START})
        plain = {key: value if isinstance(value, int | float | str) else str(value) for key, value in settings.items()}
        self._add_event(step=progress.step, summary=hparams.hparams_pb(plain))
        self._bar = bar(title or "training", total_steps, "step", progress.step)

    def advance(self) -> None:
        self._bar.update()

    def write(self, line: Line) -> None:
        _append(self._folder.metrics_file, json.dumps(line).encode() + b"\n")
        values = [
            summary_pb2.Summary.Value(tag=f"{line['split']}/{name}", simple_value=value)
            for name, value in line.items()
            if name not in ("step", "split")
        ]
        self._add_event(step=line["step"], summary=summary_pb2.Summary(value=values))

        text = self._describe(line)
        _append(self._folder.log_file, f"{time.strftime('%Y-%m-%d %H:%M:%S')} {text}\n".encode())
        if line["split"] == "train" and shows_bars():
            self._bar.set_postfix_str(f"epoch {line['epoch']:.1f}, loss {line['loss']:.4f}")
        else:
            log.info("%s", f"{self._title}: {text}" if self._title else text)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._bar.close()

    def _describe(self, line: Line) -> str:
        hidden = ("step", "epoch", "split", "replicas", "examples")
        values = "  ".join(
            f"{name} {value:.2%}" if name.endswith(("accuracy", "agreement")) else f"{name} {value:.5g}"
            for name, value in line.items()
            if name not in hidden
        )
        return f"{line['split']:5} step {line['step']}/{self._total_steps}  epoch {line['epoch']:.4g}  {values}"

    def _add_event(self, **fields: Any) -> None:
        with writing(self._events_file), self._events_file.open("ab") as file:
            RecordWriter(file).write(event_pb2.Event(wall_time=time.time(), **fields).SerializeToString())


def _next_events_file(folder: Path) -> Path:
    """TensorBoard reads the files in the order of their names, and a resumed job's node may have a slower clock."""
    earlier = folder.glob(f"{_EVENTS}.{'[0-9]' * 10}.{'[0-9]' * 9}")
    stamp = max([time.time_ns(), *(int("".join(file.name.split(".")[-2:])) + 1 for file in earlier)])
    return folder / f"{_EVENTS}.{stamp // 10**9:010d}.{stamp % 10**9:09d}"


def _append(path: Path, data: bytes) -> None:
    with writing(path), path.open("ab") as file:
        file.write(data)
