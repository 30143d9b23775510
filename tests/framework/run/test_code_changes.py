"""What becomes of a run when the code that computed it changes."""

import json
from pathlib import Path

import pytest

import framework
from framework import RunFolder
from tests.known_teachers import NAMES, folders, nearest_colour, stored
from tests.support import command, config_flag, logged, refused, snapshot, tiny

PLUGINS = """
import keras
from framework import register

@register("schedule")
def mine(*, scale=1.0):
    return lambda step: 0.25 * scale

@register("model")
def own(dataset):
    layers = [keras.layers.Rescaling(1 / 255), keras.layers.Flatten(), keras.layers.Dense(5), keras.layers.Dense(10)]
    return keras.Sequential([keras.Input(dataset.image_shape), *layers])
"""
CONFIG = tiny(plugins=["my_plugins.py"], schedule="mine")


@pytest.fixture(autouse=True)
def plugins():
    Path("my_plugins.py").write_text(PLUGINS)


def edit(old="0.25", new="0.125"):
    Path("my_plugins.py").write_text(PLUGINS.replace(old, new))


@pytest.mark.slow
def test_the_default_workdir_starts_afresh_names_the_earlier_run_and_returns_to_it(notes):
    first = framework.train(CONFIG)
    (earlier,) = Path("runs").iterdir()
    before = snapshot(earlier)
    edit()
    assert framework.train(CONFIG)["weights_sha256"] == framework.train(CONFIG, "fresh")["weights_sha256"]
    assert f"changed: the schedule. To resume that run, pass --workdir={earlier} " in notes()
    assert framework.evaluate(CONFIG) | {"step": 8} == RunFolder(Path("fresh")).summary()["final"]
    edit("0.25", "0.5")
    with refused("all have this config", "--workdir"):
        framework.evaluate(CONFIG)
    edit("0.25 * scale", "(0.250*scale)  # As it was.")
    assert framework.train(CONFIG) == first and snapshot(earlier) == before


@pytest.mark.slow
@pytest.mark.parametrize("workdir", [None, "runs/run"])
def test_an_accepted_change_goes_on_and_is_recorded(workdir):
    framework.train(CONFIG, workdir, stop_at_step=3)
    (folder,) = Path("runs").iterdir()
    edit()
    before = snapshot(folder)
    for mode in (framework.train, framework.check):
        with refused("the schedule", "another --workdir", "--accept_code_change"):
            mode(CONFIG, folder)
    assert framework.check(CONFIG, workdir, accept_code_change=True)["plan"]["workdir"] == str(folder)
    assert snapshot(folder) == before
    framework.train(CONFIG, workdir, accept_code_change=True, stop_at_step=5)
    summary = framework.train(CONFIG, workdir)
    assert logged(folder, key="learning_rate") == [0.25] * 3 + [0.125] * 5
    assert summary["accepted_code_changes"] == [{"step": 3, "changed": ["the schedule"]}]
    assert summary == RunFolder(folder).summary() == framework.train(CONFIG, workdir, accept_code_change=True)
    assert sum("def mine" in file.read_text() for file in (folder / "source").iterdir()) == 2
    assert "(1 code changed)" in command("runs", module="tools.report").stdout
    edit("0.25", "0.25")  # The folder has this code's name, but is no longer its run.
    assert "accepted_code_changes" not in framework.train(CONFIG)


def test_a_finished_run_can_be_accepted_and_keeps_its_numbers():
    first = framework.train(CONFIG, "run")
    edit()
    accepted = framework.train(CONFIG, "run", accept_code_change=True)
    assert accepted.pop("accepted_code_changes")[0]["step"] == 8 and accepted == first


def test_a_change_that_the_checkpoint_does_not_fit_leaves_the_run_as_it_was():
    config = CONFIG | {"model": "own"}
    framework.train(config, "run", stop_at_step=3)
    before = snapshot("run")
    edit("Dense(5)", "Dense(6)")
    with refused("in the checkpoint"):
        framework.train(config, "run", accept_code_change=True)
    assert snapshot("run") == before


@pytest.mark.slow
def test_a_begun_run_keeps_a_default_but_not_in_place_of_a_stated_value():
    framework.train(CONFIG, stop_at_step=3)
    (folder,) = Path("runs").iterdir()
    edit("scale=1.0", "scale=2.0")
    with refused("schedule.scale: 1.0 in the run, 2.0 now"):
        framework.train(CONFIG | {"schedule": {"name": "mine", "scale": 2}}, folder, accept_code_change=True)
    framework.train(CONFIG, accept_code_change=True, stop_at_step=5)
    framework.train(CONFIG)
    assert logged(folder, key="learning_rate") == [0.25] * 8


@pytest.mark.slow
def test_a_cached_teacher_is_trained_again_for_a_change_of_its_own_code_only(notes):
    Path("my_loss.py").write_text(
        "from framework import register\nregister('schedule', 'other')(lambda: lambda step: 0.1)"
    )
    teacher = {
        "name": "snapshots",
        "count": 1,
        "experiment": {"model": "own", "batch_size": 16, "epochs": 1},
        "scan": False,
    }
    config = tiny(plugins=["my_plugins.py", "my_loss.py"], schedule="other", loss="kd", teacher=teacher)

    def teachers_trained(workdir, **options):
        framework.train(config, workdir, stop_at_step=1, **options)
        return notes().count("Training the teacher")

    assert teachers_trained("first") == 1
    Path("my_loss.py").write_text(Path("my_loss.py").read_text().replace("0.1", "0.05"))
    assert teachers_trained("second") == 1
    edit("255", "128")
    assert teachers_trained("accepted", accept_code_change=True) == 1
    assert teachers_trained("third") == 2
    framework.train(config, "accepted")
    banks = [line.rpartition(" ")[2] for line in notes().splitlines() if "logits are in" in line]
    assert banks[-1] == banks[0] != banks[-2] and RunFolder(Path("accepted")).summary()["accepted_code_changes"]


@pytest.mark.slow
def test_a_derived_micro_batch_size_counts_and_a_begun_run_keeps_its_own():
    one, two = (framework.Experiment(tiny(replicas=count)) for count in (1, 2))
    assert one.identity.digest != two.identity.digest == one.replace(micro_batch_size=8).identity.digest
    framework.train(two, stop_at_step=1)
    (folder,) = Path("runs").iterdir()
    assert framework.check(one)["plan"].items() >= {"workdir": str(folder), "micro_batch_size": 8}.items()
    framework.train(tiny(seed=1, micro_batch_size=4), stop_at_step=1)
    assert framework.check(tiny(seed=1))["plan"]["micro_batch_size"] == 16


def test_the_classes_names_count():
    config = tiny(dataset=folders(range(4)), batch_size=8)
    framework.train(config, "run", stop_at_step=0)
    for split in ("train", "val"):
        Path("images", split, "zebra").rename(Path("images", split, "zebu"))
    with refused("class_names: changed"):
        framework.train(config, "run")


def test_a_workdir_without_a_run_is_never_evaluated_as_init_from():
    config = tiny(dataset=folders(), model="pretrained", init_from=stored(nearest_colour(), names=NAMES))
    Path("empty").mkdir()
    for workdir in ("absent", "empty"):
        with refused(workdir, "no run"):
            framework.evaluate(config, workdir)
    assert framework.evaluate(config)["accuracy"] == 1


def test_a_run_that_another_process_finishes_before_the_lock_is_not_trained_again(monkeypatch):
    from framework.run import lifecycle

    lock, others = lifecycle.locked, []

    def late(path, wait):
        monkeypatch.setattr(lifecycle, "locked", lock)
        others.append(framework.train(CONFIG, "run"))
        return lock(path, wait)

    monkeypatch.setattr(lifecycle, "locked", late)
    assert [framework.train(CONFIG, "run")] == others and len(logged("run")) == 8


@pytest.mark.slow
def test_a_sweep_is_refused_after_a_change_and_goes_on_with_the_flag():
    flags = (config_flag(CONFIG), "--workdir=sweep")
    command(*flags, module="tools.sweep")
    edit()
    assert "--accept_code_change" in command(*flags, "--seeds=2", module="tools.sweep", status=2).stderr
    command(*flags, "--seeds=2", "--accept_code_change", module="tools.sweep")
    summaries = [json.loads(file.read_text()) for file in sorted(Path().glob("sweep/*/*/summary.json"))]
    assert ["accepted_code_changes" in each for each in summaries] == [True, False]
    assert "| default (1 code changed) | 2 |" in command("sweep", module="tools.report").stdout
