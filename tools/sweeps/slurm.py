"""Running a sweep as a Slurm job array, whose tasks requeue themselves."""

import shlex
import subprocess
import sys
from pathlib import Path

from framework import InputError, atomic, digest, log

from .manifest import Run

REQUEUE_SCRIPT = Path(__file__).parent.parent / "requeue.sbatch"


def submit(runs: list[Run], root: Path, options: str, parallel: int | None, environment: dict[str, str]) -> None:
    if not runs:
        log.info("No run is left to submit.")
        return
    cases = "".join(_case(number, run) for number, run in enumerate(runs))
    # Named by its contents, so that a later submission never changes what a queued task will run.
    script = root / "slurm" / f"array-{digest(cases)[:8]}.sh"
    with atomic(script) as partial:
        partial.touch(0o600)  # Its flags may hold a password.
        partial.write_text(f'#!/bin/bash\ncase "$SLURM_ARRAY_TASK_ID" in\n{cases}esac\n', errors="surrogateescape")
    array = f"--array=0-{len(runs) - 1}" + (f"%{parallel}" if parallel else "")
    output = f"--output={str(script.parent).replace('%', '%%')}/%A_%a.out"
    try:
        command = [
            "sbatch",
            "--parsable",
            array,
            output,
            *shlex.split(options),
            str(REQUEUE_SCRIPT),
            "bash",
            str(script),
        ]
        job = subprocess.run(command, capture_output=True, text=True, check=True, env=environment).stdout.strip()
    except (OSError, ValueError, subprocess.CalledProcessError) as error:
        cause = str(getattr(error, "stderr", error)).strip()
        raise InputError(f"sbatch did not take the job: {cause}. Check --sbatch, or leave out --slurm.") from None
    print(f"Submitted {len(runs)} run(s) as job {job}. Follow them with --status.")


def _case(number: int, run: Run) -> str:
    run.log_file.parent.mkdir(parents=True, exist_ok=True)
    failure, log_file = (shlex.quote(str(path)) for path in (run.failure_file, run.log_file))
    # Slurm signals every process of the task, so this shell need only outlive the signal.
    return (
        f"{number})\n    trap : TERM USR1; rm -f {failure}\n"
        f"    {shlex.join(run.command(sys.executable))} >> {log_file} 2>&1\n"
        f"    status=$?; [ $status = 0 ] || [ $status = 75 ] || echo $status > {failure}; exit $status ;;\n"
    )
