"""What users stored with a release opens in every later one. Never change what is frozen here: add a folder."""

import json
import runpy
import shutil
from pathlib import Path

import keras
import numpy as np
import pytest

import framework
from framework import RunFolder
from tests.support import DATA, REFERENCE, assert_has, command, logged, refused, snapshot, tiny
from tools.reports.arms import collect_arms, collect_searches

HERE = Path(__file__).parent
FIRST, SECOND, THIRD = "7c12a8b", "d8edbb0", "3df626d"
FROZEN = {release: json.loads((HERE / release / "runs.json").read_text()) for release in (FIRST, SECOND, THIRD)}
TRAINED = [(release, name) for release in (SECOND, THIRD) for name in FROZEN[release] if name != "search"]


def unpack(release):
    shutil.copytree(HERE / release / "project", ".", dirs_exist_ok=True)
    shutil.copy(REFERENCE / "data.npz", ".")


def case(name, **changes):
    return framework.load_config(f"cases.py:{name}").to_dict() | changes


def resume(name, **options):
    return framework.train(case(name), source="cases.py", accept_code_change=True, **options)


def folders():
    return {*Path().glob("runs/*"), *Path().glob("cache/teachers/*")}


def losses(workdir):
    return [line["loss"] for line in RunFolder(Path(workdir)).metrics()]


@pytest.mark.parametrize(
    ("release", "name"),
    [(FIRST, name) for name in FROZEN[FIRST]] + [each for each in TRAINED if each[1] != "old_options"],
)
@pytest.mark.slow
def test_a_stopped_run_is_evaluated_and_resumes_to_the_releases_result(release, name, notes):
    unpack(release)
    frozen, before = FROZEN[release][name], folders()
    assert np.isfinite(framework.evaluate(case(name), source="cases.py")["loss"])
    with refused("the release of Stillhouse", "--accept_code_change"):
        framework.train(case(name), frozen["workdir"])
    resume(name, stop_at_step=5)
    summary = framework.train(case(name), source="cases.py")  # Once accepted, the change needs no flag again.
    assert "Resuming from step 3" in notes() and "Resuming from step 5" in notes()
    assert folders() == before and "Training the teacher" not in notes()
    # Half precision rounds differently from one CPU's kernels to another's.
    expected = frozen.get("losses") or losses(f"finished/{name}")
    assert losses(frozen["workdir"]) == pytest.approx(expected, abs=5e-3 if name == "float16" else 1e-4)
    assert [change["step"] for change in summary["accepted_code_changes"]] == [3]


@pytest.mark.slow
def test_the_command_resumes_a_released_run():
    unpack(SECOND)
    done = command("--config=cases.py:cached_teacher", "--accept_code_change")
    assert "Resuming from step 3" in done.stderr and "Training the teacher" not in done.stderr
    assert_has(json.loads(done.stdout)["final"], RunFolder(Path("finished/cached_teacher")).summary()["final"], 1e-5)


@pytest.mark.slow
def test_a_run_with_options_that_are_gone_resumes_without_them():
    unpack(THIRD)
    folder = RunFolder(FROZEN[THIRD]["old_options"]["workdir"])
    with refused("round_to_zero"):
        framework.resolve_config(tiny(schedule=runpy.run_path("cases.py")["CASES"]["old_options"]["schedule"]))
    flags = f"--config={folder.config_file}", f"--workdir={folder.path}", "--config.plugins=my_network.py"
    assert json.loads(command(*flags, "--mode=eval").stdout)["examples"] == 37
    assert json.loads(command(*flags, "--accept_code_change").stdout)["accepted_code_changes"][0]["step"] == 3
    assert losses(folder.path) == pytest.approx(losses("finished/old_options"), rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(("release", "name"), TRAINED)
def test_a_finished_run_is_evaluated_loaded_and_taught_from_as_it_is(release, name):
    unpack(release)
    folder, before = RunFolder(Path("finished", name)), snapshot("finished")
    final = folder.summary()["final"]
    for config in ([] if name == "old_options" else [case(name)]) + [framework.load_config(folder.config_file)]:
        assert_has(framework.evaluate(config, folder.path) | {"step": 8}, final, 1e-5)
    logits = framework.load_network(folder.path)(DATA["x_test"].astype("float32"))
    assert np.mean(np.argmax(logits, 1) == DATA["y_test"]) == final["accuracy"]
    framework.check(case("bank", teacher={"name": "online", "sources": [folder.path], "scan": False}))
    framework.check(case("bank", model="pretrained", init_from=folder.path))
    assert snapshot("finished") == before


@pytest.mark.slow
@pytest.mark.parametrize(
    ("release", "workdir"),
    [
        (FIRST, FROZEN[FIRST]["user_plugins"]["workdir"]),
        (SECOND, "finished/crd_look_sam"),
        (SECOND, "finished/search"),
        (THIRD, "finished/subset"),
    ],
)
def test_a_released_run_is_exported(release, workdir):
    unpack(release)
    command(f"--workdir={workdir}", "--output=out.keras", module="tools.export")
    np.testing.assert_equal(
        keras.saving.load_model("out.keras").get_weights(), framework.load_network(workdir).get_weights()
    )


@pytest.mark.slow
def test_released_runs_are_reported_and_those_of_other_code_stay_apart():
    unpack(SECOND)
    assert (
        sorted((len(arm.finished), len(arm.others)) for arm in collect_arms([Path("finished"), Path("runs")]))
        == [(1, 1)] * 5
    )
    assert len(collect_searches([Path()])) == 2
    shutil.copytree("finished/crd_look_sam", "arm/old")
    as_then = case("crd_look_sam", seed=1, estimate_statistics="off", ema_warmup=False, tf32=False)
    framework.train(as_then | {"dataset": as_then["dataset"] | {"joined_labels": True}}, "arm/new")
    assert [arm.differences[-1][:6] for arm in collect_arms([Path("arm")])] == ["code=#"] * 2
    framework.train(case("crd_look_sam"), "arm/old", accept_code_change=True)
    assert "| all runs (1 code changed) | 2 |" in command("arm", module="tools.report").stdout


def test_runs_of_the_third_release_are_reported():
    unpack(THIRD)
    assert [(len(arm.finished), len(arm.others)) for arm in collect_arms([Path("finished"), Path("runs")])] == [
        (1, 1)
    ] * 6


@pytest.mark.slow
@pytest.mark.parametrize("release", [SECOND, THIRD])
def test_a_search_is_evaluated_and_resumes_to_the_releases_network(release):
    unpack(release)
    finished, stopped = RunFolder(Path("finished/search")), RunFolder(Path(FROZEN[release]["search"]["workdir"]))
    after = finished.summary()["after"]
    assert framework.evaluate(case("search"), finished.path)["loss"] == pytest.approx(after["loss"], abs=1e-5)
    with refused("--accept_code_change"):
        framework.prune(case("search"), stopped.path)
    summary = framework.prune(case("search"), source="cases.py", accept_code_change=True)
    assert_has(summary["after"], after, 1e-4)
    assert summary["accepted_code_changes"][0]["step"] == 1
    assert [line["group"] for line in stopped.rounds()] == [line["group"] for line in finished.rounds()]
    np.testing.assert_allclose(np.load(stopped.bank_file), np.load(finished.bank_file), atol=1e-4)


def test_without_the_flag_a_new_run_starts_and_names_the_released_one(notes):
    unpack(SECOND)
    before = snapshot(workdir := FROZEN[SECOND]["subset"]["workdir"])
    assert "accepted_code_changes" not in framework.train(case("subset"), source="cases.py")
    assert f"--workdir={workdir} --accept_code_change" in notes() and snapshot(workdir) == before


@pytest.mark.slow
@pytest.mark.parametrize("release", [FIRST, SECOND])
def test_a_begun_student_keeps_its_cached_teacher_beside_a_newer_one(release, notes):
    unpack(release)
    (old,) = (
        each
        for each in Path().glob("cache/teachers/*")
        if RunFolder(each / "run").config()["model"]["name"] == "linear"
    )
    framework.train(case("cached_teacher", seed=1), "new", stop_at_step=0)
    assert notes().count("Training the teacher") == 1
    resume("cached_teacher", stop_at_step=4)
    framework.train(case("cached_teacher"), source="cases.py")
    assert notes().count(f"logits are in {old.absolute()}") == 2


def test_a_new_student_takes_a_released_teacher_only_if_asked_and_is_then_marked(notes):
    unpack(SECOND)
    summary = framework.train(case("cached_teacher", seed=1), "new", accept_code_change=True)
    assert "Training the teacher" not in notes() and summary["accepted_code_changes"] == [
        {"step": 0, "changed": ["the release of Stillhouse"]}
    ]


@pytest.mark.slow
@pytest.mark.parametrize(("release", "name"), [(FIRST, "loss_with_weights"), (SECOND, "fitnet")])
def test_a_begun_run_keeps_an_option_whose_default_has_changed(release, name):
    unpack(release)
    frozen = FROZEN[release][name]
    with refused("loss.adapter: linear in the run, mdistiller now"):
        framework.train(framework.resolve_config(case(name), {"loss.adapter": "mdistiller"}), frozen["workdir"])
    resume(name, stop_at_step=4)
    framework.train(case(name), source="cases.py", stop_at_step=6)
    framework.train(framework.load_config(f"{frozen['workdir']}/config.json"), frozen["workdir"])
    assert losses(frozen["workdir"]) == pytest.approx(frozen.get("losses") or losses(f"finished/{name}"), abs=1e-4)


def test_a_begun_run_keeps_its_rows_when_their_rule_has_changed():
    unpack(SECOND)
    resume("subset", stop_at_step=5)
    framework.train(case("subset"), source="cases.py")
    for key in ("loss", "validation_loss"):
        ours, theirs = (logged(each, "eval", key) for each in (FROZEN[SECOND]["subset"]["workdir"], "finished/subset"))
        assert ours == pytest.approx(theirs, abs=1e-4)


@pytest.mark.parametrize("name", ["init_from", "online_teacher"])
def test_a_network_that_cannot_be_compared_must_keep_its_path(name):
    unpack(FIRST)
    shutil.copy("trained.keras", "other.keras")
    config = case(name)
    (config if name == "init_from" else config["teacher"]).update(
        {"init_from": "other.keras"} if name == "init_from" else {"sources": ["other.keras"]}
    )
    with refused("trained.keras", "other.keras"):
        framework.train(config, FROZEN[FIRST][name]["workdir"], accept_code_change=True)


@pytest.mark.slow
def test_a_run_that_began_without_its_datasets_validation_split_goes_on_without():
    unpack(FIRST)
    np.savez("data.npz", **DATA, x_val=DATA["x_train"][:9], y_val=DATA["y_train"][:9])
    resume("adamw", stop_at_step=4)
    assert "validation_loss" not in framework.train(case("adamw"), FROZEN[FIRST]["adamw"]["workdir"])["final"]


@pytest.mark.slow
def test_a_run_that_began_by_reporting_val_beside_test_goes_on_reporting_it():
    unpack(SECOND)
    splits = {"x_val": DATA["x_test"], "y_val": DATA["y_test"], "x_test": DATA["x_test"][:9] // 2}
    np.savez("data.npz", **DATA | splits | {"y_test": DATA["y_test"][:9]})
    summary = resume("crd_look_sam")
    assert summary["accepted_code_changes"] and summary["splits"].keys() == {"test"}
    assert summary["splits"]["test"]["name"] == "val" and summary["final"]["examples"] == 37


@pytest.mark.parametrize(("release", "name"), [(FIRST, "adamw"), (SECOND, "fitnet"), (SECOND, "bank")])
def test_accepting_other_code_accepts_no_other_input(release, name):
    unpack(release)
    if name == "adamw":
        np.savez("data.npz", **DATA | {"x_train": DATA["x_train"] ^ 1})
    elif name == "bank":
        np.save("bank.npy", 2 * np.load("bank.npy"))
    else:
        model = keras.saving.load_model("trained.keras")
        model.set_weights([2 * array for array in model.get_weights()])
        model.save("trained.keras")
    with refused("training_data: changed" if name == "adamw" else "teacher: changed"):
        framework.train(case(name), FROZEN[release][name]["workdir"], accept_code_change=True)


@pytest.mark.slow
@pytest.mark.parametrize("flaw", ["wrong order", "taken for logits"])
def test_a_run_that_misread_its_teacher_opens_and_is_marked_but_does_not_train_on(flaw):
    """That release read neither of these, so it began the same run with them as without."""
    unpack(FIRST)
    workdir = FROZEN[FIRST]["online_teacher"]["workdir"]
    if flaw == "wrong order":
        Path("trained.classes.json").write_text(json.dumps([str(label) for label in (1, 0, *range(2, 10))]))
    else:
        model = keras.saving.load_model("trained.keras")
        model.layers[-1].activation = keras.activations.sigmoid
        model.save("trained.keras")
    for place in (workdir, None):
        with refused("trained wrongly", "trained.keras", flaw):
            resume("online_teacher", workdir=place)
    assert framework.evaluate(case("online_teacher"), workdir)["examples"] == 37
    assert "(1 trained wrongly)" in command(workdir, module="tools.report").stdout
