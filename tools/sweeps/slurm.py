"""Running a sweep as a Slurm job array, whose tasks requeue themselves."""

import shlex
import subprocess
from collections.abc import Sequence
from pathlib import Path

from framework import InputError, digest
from framework.internal import atomic

from .jobs import Job

REQUEUE_SCRIPT = Path(__file__).parent.parent / "requeue.sbatch"
OF_A_JOB = ("SLURM_MEM_PER_", "SLURM_CPU_BIND", "SLURM_CPUS_PER_TASK", "SLURM_TRES_PER_TASK")


def submit(jobs: list[Job], root: Path, options: str, parallel: int | None, environment: dict[str, str]) -> str:
    """Returns the array's id."""
    cases = "".join(_case(number, job) for number, job in enumerate(jobs))
    script = _script(root, f'case "$SLURM_ARRAY_TASK_ID" in\n{cases}esac')
    array = f"--array=0-{len(jobs) - 1}" + (f"%{parallel}" if parallel else "")
    own = [array, _output(script, "%A_%a")]
    array_id = _sbatch(own, options, [str(REQUEUE_SCRIPT), "bash", str(script)], environment)
    print(f"Submitted {sum(len(job.runs) for job in jobs)} run(s) as job {array_id}. Follow them with --status.")
    return array_id


def submit_after(array_id: str, command: Sequence[str], root: Path, options: str, environment: dict[str, str]) -> None:
    """The command runs once every task of the array has succeeded. If one fails or is cancelled, it is cancelled."""
    script = _script(root, f"exec {shlex.join(command)}")
    own = [f"--dependency=afterok:{array_id}", "--kill-on-invalid-dep=yes", "--job-name=stillhouse-tuning"]
    job_id = _sbatch([*own, _output(script, "%j")], options, [str(script)], environment)
    print(f"Job {job_id} will then submit the search's next runs.")


def _script(root: Path, body: str) -> Path:
    """Named by its contents, so that a later submission never changes what a queued task will run."""
    script = root / "slurm" / f"job-{digest(body)[:8]}.sh"
    with atomic(script) as partial:
        partial.touch(0o600)  # Its flags may hold a password.
        partial.write_text(f"#!/bin/bash\n{body}\n", errors="surrogateescape")
    return script


def _output(script: Path, pattern: str) -> str:
    return f"--output={str(script.parent).replace('%', '%%')}/{pattern}.out"


def _sbatch(own: list[str], options: str, script: list[str], environment: dict[str, str]) -> str:
    # Within a job, these would make the new job's tasks take that one's shape.
    variables = {name: value for name, value in environment.items() if not name.startswith(OF_A_JOB)}
    try:
        command = ["sbatch", "--parsable", *own, *shlex.split(options), *script]
        printed = subprocess.run(command, capture_output=True, text=True, check=True, env=variables).stdout
    except (OSError, ValueError, subprocess.CalledProcessError) as error:
        cause = str(getattr(error, "stderr", error)).strip()
        raise InputError(f"sbatch did not take the job: {cause}. Check --sbatch, or leave out --slurm.") from None
    return printed.strip().partition(";")[0]


def _case(number: int, job: Job) -> str:
    failures, log_file = shlex.join(str(run.failure_file) for run in job.runs), shlex.quote(str(job.prepare_log()))
    # Slurm signals every process of the task, so this shell need only outlive the signal.
    return (
        f"{number})\n    trap : TERM USR1; rm -f {failures}\n"
        f"    {shlex.join(job.command())} >> {log_file} 2>&1\n"
        f"    status=$?; [ $status = 0 ] || [ $status = 75 ] || echo $status | tee {failures}; exit $status ;;\n"
    )
