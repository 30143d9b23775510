"""The command, as a real process."""

import json
import os
import pty
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import framework
from framework.config import registry
from tests.support import (
    ROOT,
    command,
    config_flag,
    environment,
    finish,
    refused,
    small,
    snapshot,
    spawned,
    start,
    tiny,
    wait_until,
    without_timing,
)


@pytest.mark.slow
def test_train_then_evaluate_in_the_default_workdir():
    flag = config_flag(tiny(), "mine")
    trained = spawned(flag, "--config.schedule.learning_rate", "1", "--config.keep_every_epochs=1")
    (workdir,) = Path("runs").iterdir()
    summary = json.loads(trained.stdout)
    assert re.fullmatch(r"mine-[0-9a-f]{8}", workdir.name)
    assert all(line.startswith(("runs/", "train step", "eval  step")) for line in trained.stderr.splitlines())
    assert summary == json.loads((workdir / "summary.json").read_text()) | {"workdir": str(workdir)}
    assert (summary["steps"], summary["parameters"], summary["macs"]) == (8, 1090, 1080)
    config = json.loads((workdir / "config.json").read_text())
    assert (config["format_version"], config["schedule"]["learning_rate"], config["optimizer"]["momentum"]) == (
        1,
        1,
        0.9,
    )
    assert (workdir / "source" / "mine.py").read_text() == Path("mine.py").read_text()
    assert "--config.schedule.learning_rate 1" in json.loads((workdir / "provenance.json").read_text())["command"]
    assert sorted(path.name for path in (workdir / "snapshots").iterdir()) == ["epoch_0001.keras", "epoch_0002.keras"]

    before = snapshot(workdir)
    assert framework.train(tiny(schedule={"name": "constant", "learning_rate": 1}), source="mine.py") == summary
    assert json.loads(command(f"--workdir={workdir}", "--mode=eval").stdout) | {"step": 8} == summary["final"]
    assert snapshot(workdir) == before


def test_the_git_state_is_recorded_for_the_code_that_ran_and_no_other_file():
    git = ["git", "-c", "user.name=a", "-c", "user.email=a@example.org"]
    plugin = "from framework import register\nregister('schedule', 'mine')(lambda: lambda step: 0.1)\n"
    Path("my_plugin.py").write_text(plugin + "old = 1\n")
    Path("notes").write_text("public\n")
    for words in (["init", "-q"], ["add", "."], ["commit", "-qm", "start"]):
        subprocess.run([*git, *words], check=True)
    Path("my_plugin.py").write_text(plugin + "new = 1\n")
    Path("notes").write_text("confidential\n")
    framework.train(tiny(plugins=["my_plugin.py"], schedule="mine"), "run", stop_at_step=0)
    head = subprocess.check_output(["git", "rev-parse", "HEAD"], text=True).strip()
    assert json.loads(Path("run/provenance.json").read_text())["git_commit"] == head
    assert "-old = 1\n+new = 1\n" in Path("run/git.diff").read_text()
    assert not any(b"confidential" in file.read_bytes() for file in Path("run").rglob("*") if file.is_file())


@pytest.mark.slow
def test_bad_input_is_one_line_and_status_2():
    done = command(config_flag(tiny()), "--config.epocs=1", status=2)
    assert len(done.stderr.splitlines()) == 1 and "'epochs'" in done.stderr
    assert "'workdir'" in command("--work_dir=x", status=2).stderr
    assert not Path("runs").exists()


@pytest.mark.slow
def test_list_needs_no_config():
    listing = command("--mode=list").stdout
    for kind in registry.PROVIDED:
        assert all(f"  {name}: {plugin.summary}" in listing for name, plugin in registry.plugins_of(kind).items())
    assert "rho = 0.05" in listing


@pytest.mark.slow
def test_signals_kills_and_the_lock():
    config = small(schedule="stalling", checkpoint_every_steps=3)
    flags = (config_flag(config), "--workdir=run")

    early = start(*flags, "--config.schedule.stall_at=0")
    wait_until(lambda: "tensorflow" in Path(f"/proc/{early.pid}/maps").read_text(), early)
    early.send_signal(signal.SIGTERM)
    assert "Traceback" not in finish(early, 75).stderr
    Path("stalled").unlink(missing_ok=True)

    killed = start(*flags, "--config.schedule.stall_at=5")
    wait_until(Path("stalled").exists, killed)
    with refused(f"in use by process {killed.pid}"):
        framework.train(config, "run")
    killed.kill()
    finish(killed, -signal.SIGKILL)

    assert framework.train(config, "run")["weights_sha256"] == framework.train(config, "whole")["weights_sha256"]
    assert without_timing("run") == without_timing("whole")


@pytest.mark.slow
def test_a_terminal_gets_a_bar_with_an_eta():
    reader, terminal = pty.openpty()
    subprocess.run(["stty", "cols", "120", "rows", "30"], stdin=terminal, check=True)
    words = [sys.executable, "-m", "framework.main", config_flag(tiny())]
    subprocess.run(words, stdout=subprocess.DEVNULL, stderr=terminal, env=environment(), check=True, timeout=200)
    shown = os.read(reader, 1 << 16).decode(errors="replace")
    assert re.search(r"training: .*\d/8 \[\d\d:\d\d<\d\d:\d\d", shown) and "train step" not in shown


@pytest.mark.slow
def test_the_wheel_works_beside_the_users_own_packages():
    ignored = ("--exclude=.*", "--exclude=build", "--exclude=runs", "--exclude=*.egg-info")
    Path("source").mkdir()
    archive = subprocess.check_output(["tar", "c", *ignored, "-C", ROOT, *(path.name for path in ROOT.iterdir())])
    subprocess.run(["tar", "x", "-C", "source"], input=archive, check=True)
    options = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--target=site"]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, "./source"], check=True, capture_output=True)
    for package in ("plugins", "experiments"):
        Path(package).mkdir()
        Path(package, "__init__.py").write_text("raise RuntimeError('the user\\'s own package')")
    done = spawned("--config=experiments/quickstart.py", "--mode=check", PYTHONPATH=str(Path("site").absolute()))
    plan = json.loads(done.stdout)["plan"]
    assert (plan["steps"], plan["replicas"], plan["accumulation"], plan["parameters"]) == (264, 1, 4, 77754)
    assert not Path("runs").exists() and not Path("cache").exists()
    assert Path("site/tools/requeue.sbatch").is_file() and Path("site/plugins/datasets/digits.LICENSE").is_file()


def test_results_that_cannot_be_written_fail_the_command():
    framework.train(tiny(), "run")
    with Path("/dev/full").open("w") as full:
        words, variables = [sys.executable, "-m", "tools.report", "run"], environment()
        for unbuffered in ("", "1"):
            variables["PYTHONUNBUFFERED"] = unbuffered
            done = subprocess.run(words, stdout=full, stderr=subprocess.PIPE, text=True, env=variables)
            assert done.returncode == 1 and "No space left" in done.stderr and "Traceback" not in done.stderr
