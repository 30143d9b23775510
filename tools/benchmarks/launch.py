"""Timing the real command, and watching its memory. Memory is read from /proc, so on Linux only."""

import contextlib
import json
import re
import subprocess
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from framework import RunFolder


@dataclass
class Launch:
    seconds_to_first_step: float = 0.0
    # Of the first step, which traces and compiles.
    first_step_seconds: float = 0.0
    # In GB, without pages of files, which the kernel can drop. Sampled from the start, and from the first step on.
    memory: list[float] = field(default_factory=list)
    memory_in_training: list[float] = field(default_factory=list)
    # The kernel's own peak, files' pages included.
    peak_resident: float = 0.0


def launch(config: dict[str, Any], workdir: Path, stop_at_step: int) -> Launch:
    config_file, folder = workdir.with_suffix(".json"), RunFolder(workdir)
    config_file.write_text(json.dumps(config | {"log_every_steps": 1}))
    flags = [f"--config={config_file}", f"--workdir={workdir}", f"--stop_at_step={stop_at_step}"]
    result, lines_before, started = Launch(), len(folder.metrics()), time.perf_counter()
    with workdir.with_suffix(".log").open("w+") as output:
        process = subprocess.Popen([sys.executable, "-m", "framework.main", *flags], stdout=output, stderr=output)
        while process.poll() is None:
            if not result.seconds_to_first_step and (lines := folder.metrics()[lines_before:]):
                result.seconds_to_first_step = time.perf_counter() - started
                result.first_step_seconds = config.get("batch_size", 128) / lines[0]["examples_per_second"]
            _sample(process.pid, result)
            time.sleep(0.03)
        if process.returncode:
            output.seek(0)
            raise RuntimeError(f"the run failed:\n{output.read()}")
    return result


def _sample(pid: int, result: Launch) -> None:
    with contextlib.suppress(OSError, KeyError):  # The process may just have ended.
        sizes = dict(re.findall(r"(\w+):\s+(\d+) kB", Path(f"/proc/{pid}/status").read_text()))
        result.memory.append(int(sizes["RssAnon"]) * 1024 / 1e9)
        result.memory_in_training += result.memory[-1:] if result.seconds_to_first_step else []
        result.peak_resident = int(sizes["VmHWM"]) * 1024 / 1e9
