"""The search, through its command and its plugins."""

import dataclasses
import json
import math
import signal
from pathlib import Path
from types import SimpleNamespace

import keras
import numpy as np
import pytest

import framework
from framework import ArraySplit, Cut, Pruner, RunFolder, Stopped, internal
from framework.data.subsets import per_class
from plugins.pruners.ekg import _to_try
from tests.support import WatchedSplit, command, config_flag, refused, signal_self, start, wait_until

pytestmark = pytest.mark.slow

EKG = {"name": "ekg", "keep": 0.6, "warmup_per_class": 16, "validation_per_class": 8, "batch_size": 48, "teachers": 3}
EKG |= {"multiple": 1}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pruning") / "trained"
    model = {"name": "resnet", "depth": 8, "width": 0.5}
    framework.train({"dataset": "digits", "model": model, "epochs": 6, "batch_size": 32}, folder)
    return folder


@pytest.fixture(scope="module")
def config(trained):
    return {"dataset": {"name": "digits"}, "model": {"name": "pretrained"}, "init_from": str(trained), "pruner": EKG}


@pytest.fixture(scope="module")
def search(trained, config):
    framework.prune(config, trained.parent / "search")
    return RunFolder(trained.parent / "search")


def test_a_search_leaves_a_smaller_stock_network_and_says_what_it_did(trained, config, search):
    summary, lines, whole = search.summary(), search.rounds(), RunFolder(trained).summary()
    before, after, model = summary["before"], summary["after"], keras.saving.load_model(search.model_file)
    assert (before["macs"], before["accuracy"]) == (whole["macs"], whole["final"]["accuracy"])
    assert lines[-2]["macs"] > 0.6 * whole["macs"] >= lines[-1]["macs"] == after["macs"]
    assert [list(line) for line in lines] == [["round", "group", "channels", "loss", "macs"]] * summary["rounds"]
    for group, channels in {line["group"]: line["channels"] for line in lines}.items():
        assert model.get_layer(group).filters == channels == summary["channels"][group]["kept"]
    assert sum(math.prod(each.shape) for each in model.trainable_weights) == after["parameters"] < whole["parameters"]

    test = framework.Experiment(config).dataset.test
    assert np.mean(np.argmax(model(test.images), 1) == test.labels) == after["accuracy"] > 0.8
    assert framework.evaluate(config, search.path)["accuracy"] == after["accuracy"]
    assert framework.prune(config | {"epochs": 7, "optimizer": "sam"}, search.path) == summary


def test_the_saved_statistics_are_those_of_the_cut_network(config, search):
    model, images = keras.saving.load_model(search.model_file), framework.Experiment(config).dataset.train.images
    last = [layer for layer in model.layers if isinstance(layer, keras.layers.BatchNormalization)][-1]
    given = keras.Model(model.input, last.input)(images).numpy()
    assert last.momentum == 0.9
    np.testing.assert_allclose(last.moving_mean.numpy(), given.mean((0, 1, 2)), atol=0.1 * given.std())


def test_the_bank_holds_interim_networks_best_first_and_teaches_any_fine_tuning(config, search):
    teachers, bank = search.summary()["teachers"], np.load(search.bank_file)
    losses = [search.summary()["before"]["judging_loss"], *(line["loss"] for line in search.rounds())]
    assert [each["loss"] for each in teachers] == sorted(losses[each["round"]] for each in teachers)
    assert teachers[0]["loss"] == min(losses[:-1]) and len({each["round"] for each in teachers}) == 3
    images = framework.Experiment(config).dataset.train.images
    for place, each in enumerate(teachers):
        model = keras.saving.load_model(search.snapshots / f"round_{each['round']:04d}.keras")
        np.testing.assert_allclose(bank[..., place], model(images), atol=1e-4)

    flags = {"dataset.name": "digits", "init_from": str(search.path), "teacher.path": str(search.bank_file)}
    flags |= {"epochs": 2, "augmentation.name": "none", "optimizer.name": "sam", "schedule.name": "cosine"}
    flags |= {f"pruner.{key}": value for key, value in EKG.items()}
    tuning = framework.resolve_config(framework.load_config("experiments/ekg_prune.py"), flags)
    summary = framework.train(tuning, "tuned")
    assert summary["macs"] == search.summary()["after"]["macs"] and summary["final"]["accuracy"] > 0.95
    assert framework.train(tuning | {"pruner": "l1"}, "tuned") == summary
    with refused("has not been pruned", "--mode=prune"):
        framework.check(tuning | {"init_from": config["init_from"]})


def assert_same(folder, search):
    other = RunFolder(Path(folder))
    assert other.rounds() == search.rounds()
    assert other.summary()["weights_sha256"] == search.summary()["weights_sha256"]
    assert np.array_equal(np.load(other.bank_file), np.load(search.bank_file))


def test_a_search_that_is_stopped_and_killed_ends_on_the_same_network(config, search):
    flags, folder = (config_flag(config), "--mode=prune", "--workdir=run"), RunFolder(Path("run"))
    assert json.loads(command(*flags, "--stop_at_step=1").stdout) == {"rounds": 1, "workdir": "run"}
    with refused("search", "--mode=prune"):
        framework.load_network("run")
    with internal.locked(Path("run/.bank.npy.lock"), wait=False):  # So it cannot finish, however late the kill.
        process = start(*flags)
        wait_until(lambda: len(folder.rounds()) > 1, process)
        process.send_signal(signal.SIGKILL)
        process.communicate()
    assert not folder.summary_file.exists()
    command("--mode=prune", "--workdir=run", "--config.replicas=2")
    assert_same("run", search)


def test_a_search_stops_on_a_signal_and_never_depends_on_the_test_split(config, search):
    dataset, reads, folder = framework.Experiment(config).dataset, [], RunFolder(Path("run"))

    def on_train(_):
        if folder.search_file.exists() and len(folder.rounds()) == 2 and not reads:
            reads.append("signal")
            signal_self()

    other = dataclasses.replace(
        dataset,
        train=WatchedSplit(dataset.train.images, dataset.train.labels, on_train),
        test=WatchedSplit(
            dataset.test.images[:50], dataset.test.labels[50:100], lambda _: reads.append(folder.bank_file.exists())
        ),
    )
    with pytest.raises(Stopped):
        framework.prune(framework.Experiment(config, other), "run")
    framework.prune(framework.Experiment(config, other), "run")
    assert reads == ["signal", True, True]
    assert_same("run", search)


def test_ekg_goes_on_to_whole_groups_when_the_cut_ones_run_low(config):
    importance = {name: np.full(4, cost) for name, cost in zip("abcde", (1, 1, 5, 6, 9), strict=True)}
    search = SimpleNamespace(groups=importance, cuts=[Cut("a", [0]), Cut("b", [0])])
    assert _to_try(search, importance) == list("abcde")
    summary = framework.prune(config | {"pruner": EKG | {"keep": 0.4, "teachers": 0}}, "run")
    assert summary["after"]["accuracy"] > 0.8


def test_a_pruners_random_numbers_follow_the_seed_and_its_state_holds_arrays(config):
    @framework.register("pruner")
    def blind(*, remembers: bool = False):
        def choose(search):
            search.state["seen"] = [] if remembers else np.zeros(1)
            group = str(search.random.choice(list(search.groups)))
            return Cut(group, search.kept(group)[:1])

        return Pruner(choose)

    def groups(folder, stops, **changes):
        for stop in stops:
            framework.prune(config | {"pruner": "blind"} | changes, folder, stop_at_step=stop)
        return [line["group"] for line in RunFolder(Path(folder)).rounds()]

    assert groups("whole", [6]) == groups("broken", [3, 6]) != groups("other", [6], seed=1)
    with refused("state['seen'] is a list"):
        groups("wrong", [1], pruner={"name": "blind", "remembers": True})


def test_l1_cuts_the_smallest_filters_of_every_group_alike(trained, config):
    summary = framework.prune(config | {"pruner": {"name": "l1", "keep": 0.5, "teachers": 0, "multiple": 1}}, "run")
    assert all(0.6 < each["kept"] / each["whole"] <= 0.75 for each in summary["channels"].values())
    whole, cut = (keras.saving.load_model(Path(each, "model.keras")) for each in (trained, "run"))
    norms = np.abs(whole.get_layer("BasicBlock2.0_conv1").kernel.numpy()).sum((0, 1, 2))
    largest = np.sort(np.argsort(-norms)[: summary["channels"]["BasicBlock2.0_conv1"]["kept"]])
    gammas = [model.get_layer("BasicBlock2.0_bn1").gamma.numpy() for model in (whole, cut)]
    assert gammas[0][largest].tolist() == gammas[1].tolist() and not Path("run/bank.npy").exists()


@pytest.mark.parametrize("pruner", [EKG | {"multiple": 8}, {"name": "l1"}])
def test_widths_are_multiples_except_in_narrow_groups(config, pruner):
    summary = framework.prune(config | {"pruner": pruner | {"keep": 0.4, "teachers": 0}}, "run")
    wholes, lines = {name: each["whole"] for name, each in summary["channels"].items()}, RunFolder(Path("run")).rounds()
    wide = [line["channels"] for line in lines if wholes[line["group"]] >= 16]
    narrow = [line["channels"] for line in lines if wholes[line["group"]] < 16]
    assert wide and set(wide) <= {8, 16, 24} and 7 in narrow
    assert lines[-2]["macs"] > 0.4 * summary["before"]["macs"] >= summary["after"]["macs"]


def test_a_cut_is_shortened_to_just_meet_the_target_and_nothing_is_traced_for_it(config):
    traced = []

    @framework.register("pruner")
    def greedy():
        def choose(search):
            group = list(search.groups)[-1]
            search.logits_after([Cut(name, search.kept(name)[:1]) for name in search.groups])
            traced.append(len(calls))
            return Cut(group, search.kept(group))

        return Pruner(choose, keep=0.5, teachers=0)

    experiment, calls, call = framework.Experiment(config | {"pruner": "greedy"}), [], keras.layers.Conv2D.call
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(keras.layers.Conv2D, "call", lambda self, inputs: calls.append(1) or call(self, inputs))
        summary = framework.prune(experiment, "run")
    *earlier, last = RunFolder(Path("run")).rounds()
    assert len(traced) > 1 and len(set(traced)) == 1 and [line["channels"] for line in earlier] == [1] * len(earlier)
    each = (earlier[-1]["macs"] - last["macs"]) / (summary["channels"][last["group"]]["whole"] - last["channels"])
    assert last["macs"] <= 0.5 * summary["before"]["macs"] < last["macs"] + each


@pytest.mark.parametrize(
    ("cut", "cause"),
    [
        (Cut("cnov", [0]), "'conv'"),
        (Cut("conv", []), "one or more"),
        (Cut("conv", [1, 1]), "each once"),
        (None, "Cut("),
    ],
)
def test_a_pruners_mistakes_are_named(config, cut, cause):
    framework.register("pruner", "wrong")(lambda: Pruner(lambda _: cut))
    with refused(cause):
        framework.prune(config | {"pruner": "wrong"}, "run")


def test_what_cannot_be_searched_is_refused_before_anything_is_written(trained, config, search):
    for changes, cause in [
        ({"pruner": EKG | {"keep": 0.001}}, "least width in each of its 6 groups"),
        ({"pruner": EKG | {"keep": 0.05, "multiple": 8}}, "lower pruner.multiple"),
        ({"pruner": None}, "pruner.name"),
        ({"init_from": ""}, "init_from"),
        ({"new_head": True}, "new_head"),
        ({"pruner": EKG | {"batch_size": 1}}, "batches of 2"),
    ]:
        with refused(cause):
            framework.prune(config | changes, "run")
    assert not Path("run").exists()
    with refused("pruner.step: 0.2 in the run, 0.1 now"):
        framework.prune(config | {"pruner": EKG | {"step": 0.1}}, search.path)
    with refused("pruner.step: 0.2 in the run, 0.1 now"):
        framework.evaluate(config | {"pruner": EKG | {"step": 0.1}}, search.path)
    with refused("holds a training run"):
        framework.prune(config, trained)
    with refused("holds a search"):
        framework.train(config, search.path)
    with refused("without a choice of weights"):
        framework.load_network(search.path, "best")


def test_the_report_and_the_export_know_a_search(trained, search):
    summary, page = search.summary(), Path("page.html")
    row = command(search.path, "--format=csv", f"--html={page}", module="tools.report").stdout.splitlines()[1]
    assert row.startswith(f"search,ekg,{summary['rounds']},{summary['before']['macs']},{summary['after']['macs']},")
    assert f"| {trained.name} | 1 |" in command(trained.parent, f"--html={page}", module="tools.report").stdout
    assert all(f">{each['kept']} of {each['whole']}<" in page.read_text() for each in summary["channels"].values())
    assert "millions of MACs" in page.read_text() and "Test accuracy (%)" in page.read_text()
    command(f"--workdir={search.path}", "--output=small.keras", module="tools.export")
    assert framework.Network(framework.load_network("small.keras")).parameters == summary["after"]["parameters"]


def test_the_first_and_the_last_of_each_class():
    split, rows = (
        ArraySplit(np.arange(36, dtype=np.uint8).reshape(9, 2, 2, 1) * 7, np.array([0, 1, 0, 0, 2, 1, 0, 1, 0])),
        np.arange(8),
    )
    assert per_class(split, rows, 2).tolist() == [0, 1, 2, 4, 5]
    assert per_class(split, rows, 2, last=True).tolist() == [3, 4, 5, 6, 7]
