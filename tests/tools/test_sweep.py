import signal
from pathlib import Path
from types import SimpleNamespace

import pytest
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.plugins.hparams import metadata

import framework
from tests.support import ROOT, command, config_flag, finish, put_file, refused, small, start, tiny, tool, wait_until
from tools.sweeps import local, status
from tools.sweeps.arms import list_arms
from tools.sweeps.jobs import Job, jobs_for
from tools.sweeps.manifest import Run
from tools.sweeps.planning import Planner


def validated_runs(spec, arms, seeds, root):
    return Planner(spec, arms, root).all_runs(seeds)


def sweep(*flags, status=0):
    return command(*flags, "--workdir=sweep", module="tools.sweep", status=status)


@pytest.mark.slow
def test_a_sweep_is_stopped_resumed_and_outlives_a_failed_run():
    flags = (config_flag(small(schedule="stalling")), "--vary=weight_decay=0,1e38", "--config.epochs=1")
    stopped = start(*flags, "--workdir=sweep", "--config.schedule.stall_at=2", module="tools.sweep")
    wait_until(Path("stalled").exists, stopped)
    assert [line.split()[3] for line in sweep("--status").stdout.splitlines()] == ["running", "pending"]
    stopped.send_signal(signal.SIGTERM)
    finish(stopped, 75)
    assert "SIGTERM" in Path("sweep/weight_decay=0/seed0.log").read_text()

    done = sweep(*flags, "--parallel=2", status=1)
    assert [line.split()[3] for line in done.stdout.splitlines()] == ["finished", "diverged"]
    assert "Resuming from step" in Path("sweep/weight_decay=0/seed0.log").read_text()
    table = command("sweep", module="tools.report").stdout
    assert "| weight_decay=0 | 1 |" in table and "| weight_decay=1e38 | 0 | - |" in table and "1 diverged" in table

    events = EventAccumulator("sweep/weight_decay=0/seed0")
    events.Reload()
    content = events.PluginTagToContent("hparams")[metadata.SESSION_START_INFO_TAG]
    assert metadata.parse_session_start_info_plugin_data(content).hparams["epochs"].number_value == 1


def test_a_waiting_run_refuses_settings_that_an_edit_has_changed_since_its_sweep_began():
    spec = config_flag(tiny(epochs=1)).removeprefix("--config=")
    run = validated_runs(spec, {"default": {}}, 2, Path("sweep"))[1]
    config_flag(tiny(epochs=1, weight_decay=0.125))
    order = Job((run,)).command()[-1]
    with refused("other settings"):
        tool("tools.sweeps.worker", order)
    assert run.state() == "pending"
    config_flag(tiny(epochs=1, log_every_steps=7))
    tool("tools.sweeps.worker", order)
    assert run.state() == "finished"


def test_the_grid_crosses_named_arms_and_keeps_lists_whole():
    spec = str(ROOT / "experiments" / "cifar_ablation.py")
    arms = list_arms(spec, ["schedule.decay_points=(0.3,0.6),[0.5]"], ["kd_no_mask", "ce"], {"epochs": "1"})
    assert len(arms) == 4
    expected = {"views": "2", "loss.mask": "False", "schedule.decay_points": "(0.3,0.6)", "epochs": "1"}
    assert arms["kd_no_mask schedule.decay_points=(0.3,0.6)"] == expected
    assert list(list_arms(spec, ["init_from=,a"], ["ce"], {})) == ["ce init_from=", "ce init_from=a"]


@pytest.mark.parametrize(
    ("varied", "message"),
    [
        (["optimizer.name=nesterov,sma"], "in the arm optimizer.name=sma"),
        (["batch_size=16,99"], "in the arm batch_size=99"),
        (["epochs=1,2", "epochs=3"], "set twice"),
        (["seed=1,2"], "--seeds"),
        (["epochs"], "distinct values"),
    ],
)
def test_every_arm_is_validated_before_any_starts(varied, message):
    spec = config_flag(tiny()).removeprefix("--config=")
    with refused(message):
        validated_runs(spec, list_arms(spec, varied, [], {}), 2, Path("sweep"))
    assert not Path("sweep").exists()


def test_any_name_gets_its_own_folder_inside_the_sweep():
    spec = config_flag(tiny(seed=4)).removeprefix("--config=")
    runs = validated_runs(spec, dict.fromkeys(["../x", "..", "a/b", "a_b", "A_b"], {}), 2, Path("sweep"))  # noqa: RUF024
    assert [run.seed for run in runs] == [4] * 5 + [5] * 5
    assert len({str(run.folder.path).lower() for run in runs}) == 10
    assert all(run.folder.path.resolve().parent.parent == Path("sweep").resolve() for run in runs)


@pytest.mark.slow
def test_runs_with_the_same_batches_form_a_job_and_keep_their_company_after_one_has_finished():
    spec = config_flag(tiny(epochs=1)).removeprefix("--config=")
    runs = validated_runs(spec, list_arms(spec, ["batch_size=16,8", "weight_decay=0,1,2"], [], {}), 2, Path("sweep"))

    def groups():
        return ["".join(run.arm[-1] for run in job.runs) for job in jobs_for(runs, together=2)]

    assert groups() == ["01", "2"] * 4
    assert all(len({(run.seed, run.arm[:13]) for run in job.runs}) == 1 for job in jobs_for(runs, together=9))
    tool("tools.sweeps.worker", Job((runs[0],)).command()[-1])
    assert groups() == ["1", "2"] + ["01", "2"] * 3


def test_gpus_are_shared_out():
    def shares(slots):
        return [share["CUDA_VISIBLE_DEVICES"] for share in local._gpu_shares(["4", "5", "6", "7"], slots)]

    assert shares(4) == ["4", "5", "6", "7"] and shares(2) == ["4,5", "6,7"] and shares(5)[-1] == "4"
    assert [local._gpu_shares(["4", "5"], slots)[0].get("STILLHOUSE_RUNS_PER_GPU") for slots in (2, 5)] == [None, "3"]


def test_a_varied_option_crosses_only_with_the_plugins_that_have_it():
    spec = config_flag(tiny()).removeprefix("--config=")
    arms = list_arms(spec, ["optimizer.name=nesterov,sam", "optimizer.rho=0.05,0.1"], [], {})
    assert arms == {
        "optimizer.name=nesterov": {"optimizer.name": "nesterov"},
        "optimizer.name=sam optimizer.rho=0.05": {"optimizer.name": "sam", "optimizer.rho": "0.05"},
        "optimizer.name=sam optimizer.rho=0.1": {"optimizer.name": "sam", "optimizer.rho": "0.1"},
    }
    arms = list_arms(spec, ["optimizer.name=nesterov,sam", "optimizer.momentum=0.5,0.99"], [], {})
    assert len(arms) == 4 and arms["optimizer.name=sam optimizer.momentum=0.5"]["optimizer.base.momentum"] == "0.5"
    arms = list_arms(spec, ["optimizer.name=nesterov,sam", "optimizer.roh=0.05,0.1"], [], {})
    with refused("optimizer.roh is not an option"):
        validated_runs(spec, arms, 1, Path("sweep"))


def test_the_status_counts_runs_and_estimates_the_time_from_their_steps(monkeypatch, notes):
    clock = [1000.0]
    monkeypatch.setattr(status, "time", SimpleNamespace(monotonic=lambda: clock[0]))
    first, second = (Run(arm, 0, framework.RunFolder(Path(arm)), (), steps=100) for arm in "ab")
    shown = status.Status([first, second], finished=3)
    shown.show([first], [second])
    assert "3 done, 1 running, 1 left; a, seed 0, at step 0 of 100." in notes()
    put_file("a/metrics.jsonl", '{"step": 40, "epoch": 1, "split": "train"}\n')
    clock[0] += 80
    shown.show([first], [second])
    assert "3 done, 1 running, 1 left, about 0:05:20 to go; a, seed 0, at step 40 of 100." in notes()
    put_file("a.failed", "1")
    shown.show([second], [])
    assert "3 done, 1 failed, 1 running, 0 left, about 0:03:20 to go" in notes()


def test_a_trial_that_has_diverged_is_company_until_the_others_have_saved_its_epoch():
    runs = [Run(arm, 0, framework.RunFolder(arm), (), is_trial=True, steps=12, steps_per_epoch=4) for arm in "ab"]
    put_file("a/diverged.json", '{"step": 6}')
    for saved, expected in ((7, "ab"), (8, "b")):
        put_file(f"b/checkpoints/step_{saved:09d}.npz", "")
        assert ["".join(run.arm for run in job.runs) for job in jobs_for(runs, together=2)] == [expected]
