"""A real one-node Slurm on loopback."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.support import (
    ROOT,
    config_flag,
    environment,
    finish,
    kd_sam,
    spawned,
    start,
    tf_configs,
    tiny,
    wait_until,
)

needs_slurm = pytest.mark.skipif(
    os.geteuid() != 0 or not all(map(shutil.which, ["slurmctld", "slurmd", "munged"])), reason="needs Slurm, and root"
)
pytestmark = [pytest.mark.slow, needs_slurm]

CONFIGURATION = """
ClusterName=local
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=root
AuthInfo=socket={home}/munge.sock,cred_expire=10
StateSaveLocation={home}
SlurmdSpoolDir={home}
SlurmctldPidFile={home}/ctld.pid
SlurmdPidFile={home}/d.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
ReturnToService=2
NodeName=localhost NodeAddr=127.0.0.1 CPUs=2
PartitionName=main Nodes=localhost Default=YES State=UP
"""


def slurm(*words, **variables):
    return subprocess.check_output(list(map(str, words)), text=True, env=environment(**variables)).strip()


@pytest.fixture
def cluster(monkeypatch):
    with contextlib.ExitStack() as stack:
        home = Path(stack.enter_context(tempfile.TemporaryDirectory()))  # A socket's path must be short.
        home.chmod(0o755)
        with socket.create_server(("127.0.0.1", 0)) as one, socket.create_server(("127.0.0.1", 0)) as two:
            ports = [one.getsockname()[1], two.getsockname()[1]]
        (home / "slurm.conf").write_text(CONFIGURATION.format(home=home, ports=ports))
        monkeypatch.setenv("SLURM_CONF", str(home / "slurm.conf"))
        output = stack.enter_context(Path("daemons.log").open("w"))

        def serve(*words):
            daemon = stack.enter_context(subprocess.Popen(words, stdout=output, stderr=output))
            stack.callback(daemon.kill)

        slurm("mungekey", "-c", "-k", home / "munge.key")
        files = [f"--{kind}-file={home}/munge.{kind}" for kind in ("key", "pid", "seed")]
        serve("munged", "--foreground", "--force", f"--socket={home}/munge.sock", *files)
        wait_until((home / "munge.sock").exists)
        serve("slurmctld", "-D")
        serve("slurmd", "-D", "-N", "localhost")
        wait_until(lambda: slurm("sinfo", "-h", "-o", "%t") == "idle", seconds=60)
        yield
        # A job's processes would wait for ever for daemons that ended before them.
        slurm("scancel", "--partition=main", "--quiet")
        wait_until(lambda: not slurm("squeue", "-h"))


def test_a_two_task_job_is_signalled_requeued_and_ends_with_the_same_weights(cluster):
    flag = config_flag(kd_sam(schedule="stalling"))
    run = [sys.executable, "-m", "framework.main", flag, "--workdir=run"]
    job = slurm(
        "sbatch",
        "--parsable",
        "-n2",
        "-o",
        "job.log",
        ROOT / "tools/requeue.sbatch",
        *run,
        "--config.schedule.stall_at=5",
    )
    wait_until(Path("stalled").exists)
    slurm("scancel", "--signal=USR1", job)
    unbroken = [start(flag, "--workdir=whole", TF_CONFIG=config) for config in tf_configs(2)]
    expected = json.loads(next(iter([finish(process).stdout for process in unbroken])))
    wait_until(Path("run/summary.json").exists)
    wait_until(lambda: not slurm("squeue", "-h"))
    assert "JobState=COMPLETED" in slurm("scontrol", "show", "job", job)
    assert "Restarts=1" in slurm("scontrol", "show", "job", job)
    assert "Stopped by SIGUSR1" in Path("job.log").read_text() and "Resuming from step" in Path("job.log").read_text()
    assert json.loads(Path("run/summary.json").read_text())["weights_sha256"] == expected["weights_sha256"]


def test_a_task_gets_the_cpus_that_sbatch_asked_for(cluster):
    report = ["sh", "-c", "scontrol show step $SLURM_JOB_ID.$SLURM_STEP_ID"]
    # With --exact, the step holds only the CPUs that its tasks were given.
    slurm("sbatch", "--wait", "-n1", "-c2", "-o", "job.log", ROOT / "tools/requeue.sbatch", "--exact", *report)
    assert " CPUs=2 " in Path("job.log").read_text()


def test_a_sweep_as_a_job_array(cluster):
    flags = [config_flag(tiny()), "--workdir=a sweep", "--vary=schedule.learning_rate=0.1,1e38", "--slurm"]
    assert "Submitted 2 run(s)" in spawned(*flags, "--sbatch=--time=10", module="tools.sweep").stdout
    wait_until(lambda: not slurm("squeue", "-h"))
    states = spawned("--workdir=a sweep", "--status", module="tools.sweep").stdout.splitlines()
    assert "finished" in states[0] and "diverged" in states[1]


def test_a_search_submits_its_own_next_stages(cluster):
    flags = [config_flag(tiny(holdout=16, epochs=3)), "--workdir=a search", "--tune=schedule.learning_rate=log:0.001:1"]
    flags += ["--trials=5", "--seeds=2", "--together=4", "--slurm"]
    assert "Submitted 4 run(s)" in spawned(*flags, module="tools.sweep").stdout
    wait_until(lambda: not slurm("squeue", "-h"))
    states = spawned("--workdir=a search", "--status", module="tools.sweep").stdout.splitlines()
    assert len(states) == 6 and all("finished" in line or "stopped early" in line for line in states)
    assert "Submitted" not in (again := spawned(*flags, module="tools.sweep").stdout) and "| 5 | 2 |" in again
