"""Running a sweep on this machine."""

import math
import subprocess
import time

from framework import log
from framework.internal import heartbeat

from .jobs import Job
from .status import Status


def run_all(jobs: list[Job], finished: int, parallel: int | None, environment: dict[str, str]) -> list[int]:
    """The jobs' exit statuses. A signal is passed on, and each run saves before this returns.

    `finished` counts the sweep's runs that need no start.
    """
    gpus = _list_gpus(environment)
    free = [environment | share for share in _gpu_shares(gpus, parallel or len(gpus) or 1)]
    waiting, statuses, status = list(jobs), [], Status([run for job in jobs for run in job.runs], finished)
    active: dict[subprocess.Popen[bytes], tuple[Job, dict[str, str]]] = {}
    try:
        while waiting or active:
            heartbeat()
            while waiting and free:
                job, slot = waiting.pop(0), free.pop(0)
                active[_start(job, slot)] = job, slot
            for process in [process for process in active if process.poll() is not None]:
                job, slot = active.pop(process)
                free.append(slot)
                statuses.append(process.returncode)
                if process.returncode not in (0, 75):
                    _note_failure(job, process.returncode)
            running = [run for job, _ in active.values() for run in job.runs]
            status.show(running, [run for job in waiting for run in job.runs])
            time.sleep(0.1)
    finally:
        for process in active:
            process.terminate()
        for process in active:
            process.wait()
    return statuses


def _start(job: Job, environment: dict[str, str]) -> subprocess.Popen[bytes]:
    for run in job.runs:
        run.failure_file.unlink(missing_ok=True)
    with job.prepare_log().open("ab") as output:
        return subprocess.Popen(job.command(), stdin=subprocess.DEVNULL, stdout=output, stderr=output, env=environment)


def _note_failure(job: Job, status: int) -> None:
    for run in job.runs:
        if run.state() != "finished":
            run.failure_file.write_text(f"{status}\n")
            log.warning("%s, seed %d, failed with status %d.", run.title, run.seed, status)


def _list_gpus(environment: dict[str, str]) -> list[str]:
    if "CUDA_VISIBLE_DEVICES" in environment:
        return [gpu for gpu in environment["CUDA_VISIBLE_DEVICES"].split(",") if gpu not in ("", "-1")]
    try:
        query = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
        return subprocess.run(query, capture_output=True, text=True, check=True, timeout=30).stdout.split()
    except (OSError, subprocess.SubprocessError):
        return []


def _gpu_shares(gpus: list[str], slots: int) -> list[dict[str, str]]:
    """Each slot gets an equal number of GPUs, or shares one when there are more slots than GPUs."""
    if not gpus:
        return [{}] * slots
    each = max(len(gpus) // slots, 1)
    starts = (slot * each % len(gpus) for slot in range(slots))
    shared = {"STILLHOUSE_RUNS_PER_GPU": str(math.ceil(slots / len(gpus)))} if slots > len(gpus) else {}
    return [{"CUDA_VISIBLE_DEVICES": ",".join(gpus[start : start + each])} | shared for start in starts]
