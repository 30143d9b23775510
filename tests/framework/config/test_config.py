import dataclasses
import json
import shutil
from pathlib import Path
from typing import Annotated

import numpy as np
import pytest

import framework
from framework import resolve_config
from framework.cli.flagfiles import expand_flagfiles, split_overrides
from tests.support import BANK, DATA, REFERENCE, ROOT, logged, refused, tiny
from tools.sweeps.arms import list_arms


def at(config, key):
    for part in key.split("."):
        config = config[part]
    return config


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("schedule.learning_rate", "1", 1.0),
        ("weight_decay", "5e-4", 5e-4),
        ("epochs", "1e1", 10),
        ("xla", "true", "on"),
        ("xla", "False", "off"),
        ("shuffle", "no", False),
        ("schedule.decay_points", "(0.5, 80)", (0.5, 80)),
        ("schedule.decay_points", ".3 .6", (0.3, 0.6)),
        ("schedule.decay_points", "0.5", (0.5,)),
        ("schedule.decay_points", "[]", ()),
        ("loss.temperature", "2", 2.0),
        ("loss.temperature", "None", None),
        ("optimizer", "adamw", {"name": "adamw", "beta1": 0.9, "beta2": 0.999, "epsilon": 1e-8}),
        ("mix", "none", None),
    ],
)
def test_flags_mean_what_they_plainly_say(key, text, value):
    config = tiny(schedule="step", loss="multi_view_kd", teacher=BANK, mix={"name": "mixup", "alpha": 1})
    resolved = at(resolve_config(config, {key: text}), key)
    assert resolved == value and (isinstance(value, dict) or type(resolved) is type(value))


@pytest.mark.parametrize(
    ("overrides", "fragments"),
    [
        ({"epoch": "3"}, ["epoch", "Did you mean 'epochs'"]),
        ({"learning_rate": "1"}, ["belongs at schedule.learning_rate"]),
        ({"optimizer.learning_rate": "1"}, ["belongs at schedule.learning_rate"]),
        ({"optimizer.weight_decay": "1"}, ["belongs at weight_decay"]),
        ({"model.image_size": "8"}, ["belongs at dataset.image_size"]),
        ({"optimizer.name": "nestrov"}, ["optimizer.name", "Did you mean 'nesterov'"]),
        ({"optimizer.momentun": "1"}, ["optimizer.momentun", "'momentum'"]),
        ({"optimizer.name": "sam", "optimizer.momentum": "0.5"}, ["optimizer.base.momentum"]),
        ({"optimizer.rho": "0.1"}, ["optimizer.rho", "nesterov"]),
        ({"optimizer.momentum": "1"}, ["optimizer.momentum", "below 1"]),
        ({"epochs": "2.5"}, ["epochs", "whole number"]),
        ({"epochs": "true"}, ["epochs", "whole number"]),
        ({"epochs.x": "1"}, ["epochs"]),
        ({"batch_size": "0"}, ["batch_size", "at least 1"]),
        ({"weight_decay": "nan"}, ["weight_decay", "finite"]),
        ({"weight_decay": "0,1"}, ["weight_decay"]),
        ({"precision": "bf16"}, ["precision", "bfloat16"]),
        ({"teacher.path": "x.npy"}, ["teacher.name is not set"]),
        ({"teacher.name": "bank"}, ["teacher.path is required"]),
        ({"loss.name": "kd"}, ["kd needs a teacher"]),
        ({"micro_batch_size": "5"}, ["micro_batch_size 5", "batch_size 16"]),
        ({"replicas": "3"}, ["batch_size 16", "3 replicas"]),
        ({"batch_size": "65"}, ["64 training examples"]),
        ({"model.name": "resnet", "model.depth": "21"}, ["model.depth", "6n+2"]),
        ({"init_from": "absent.pkl"}, ["absent.pkl"]),
        ({"plugins": "absent.py"}, ["absent.py"]),
        ({"dataset.path": "absent.npz"}, ["absent.npz"]),
    ],
)
def test_bad_settings_are_refused_before_anything_is_written(overrides, fragments):
    with refused(*fragments):
        framework.train(resolve_config(tiny(), overrides), "run")
    assert not Path("run").exists()


def test_a_switch_keeps_the_recipe_and_drops_the_old_methods_options(notes):
    config = tiny(optimizer={"name": "nesterov", "momentum": 0.5}, loss={"name": "kd", "temperature": 2}, teacher=BANK)
    sam = resolve_config(config, {"optimizer.rho": "0.1", "optimizer.name": "sam"})
    assert sam["optimizer"] == {"name": "sam", "rho": 0.1, "base": config["optimizer"]}
    assert resolve_config(sam, {"optimizer.name": "nesterov"})["optimizer"] == config["optimizer"]
    smoothed = config | {"loss": config["loss"] | {"label_smoothing": 0.1}}
    for name, temperature in (("dkd", 4), ("crd", 0.07), ("kd", 2)):
        loss = resolve_config(smoothed, {"loss.name": name})["loss"]
        assert (loss["temperature"], loss["label_smoothing"]) == (temperature, 0.1)
    for name in ("asam", "gsam", "look_sam"):
        own = resolve_config(config, {"optimizer.name": name})["optimizer"]
        assert resolve_config(sam, {"optimizer.name": name})["optimizer"] == own and own["base"] == config["optimizer"]
    slow = resolve_config(config, {"schedule.name": "cosine"})
    assert slow["schedule"]["learning_rate"] == config["schedule"]["learning_rate"]
    plain = resolve_config(config, {"loss.name": "cross_entropy"})
    assert plain["teacher"] is None and "temperature" not in plain["loss"]
    assert "drops the file's temperature" in notes() and "teacher is skipped" in notes()
    with refused("loss.temprature"):
        resolve_config(config | {"loss": {"name": "kd", "temprature": 2}}, {"loss.name": "cross_entropy"})


@pytest.mark.parametrize("file", sorted(path.name for path in (ROOT / "experiments").glob("[!_]*.py")))
def test_shipped_experiments_and_their_arms_resolve_and_survive_json(file):
    needs_data = "imagenet" in file or file in ("finetune.py", "foundation.py", "zero_shot.py")
    overrides = {"dataset.data_dir": "shards"} if needs_data else {}
    for flags in [overrides, *list_arms(f"experiments/{file}", [], [], overrides).values()]:
        config = resolve_config(framework.load_config(f"experiments/{file}"), flags)
        assert resolve_config(json.loads(json.dumps(config, default=str))) == config
        assert config["replicas"] == 1 or config["batch_size"] % (4 * config["micro_batch_size"]) == 0


def test_a_nested_experiment_takes_flags_but_not_its_own_data():
    config = framework.load_config("experiments/cifar_kd.py")
    teacher = resolve_config(config, {"teacher.experiment.epochs": "5"})["teacher"]["experiment"]
    assert (teacher["epochs"], teacher["model"]["depth"]) == (5, 56) and "dataset" not in teacher
    with refused("--config.dataset"):
        resolve_config(config, {"teacher.experiment.dataset.data_dir": "x"})


def test_faults_in_an_experiment_file_are_named():
    Path("broken.py").write_text("def get_config():\n    return 1 / 0\n")
    with refused("broken.py", "line 2", "ZeroDivisionError"):
        framework.load_config("broken.py")
    with refused("Did you mean 'cifar_kd.py'"):
        framework.load_config("experiments/cifar-kd.py")


def test_identity_follows_contents_not_places():
    def identity(**changes):
        return framework.Experiment(tiny(loss="kd", teacher=BANK) | changes).identity.digest

    moved = {"dataset": {"name": "npz", "path": "data.npz"}, "teacher": {"name": "bank", "path": "bank.npy"}}
    for name in ("data.npz", "bank.npy"):
        shutil.copy(REFERENCE / name, name)
    original = identity()
    assert (
        identity(
            **moved, replicas=2, micro_batch_size=16, eval_batch_size=3, log_every_steps=9, checkpoint_every_steps=2
        )
        == original
    )
    np.save("bank.npy", 2 * np.load("bank.npy"))
    np.savez("data.npz", **DATA | {"x_test": DATA["x_test"] ^ 1})
    changes = [{"seed": 1}, {"micro_batch_size": 8}, {"precision": "bfloat16"}, *({key: moved[key]} for key in moved)]
    assert len({original, *(identity(**change) for change in changes)}) == 6


FLAGS = "--config.epochs=3\n--config.dataset.path=my data/é.npz\n"


@pytest.mark.parametrize(
    "data",
    [
        FLAGS.encode(),
        FLAGS.encode("utf-8-sig"),
        FLAGS.replace("\n", " \r\n\r\n").encode(),
        FLAGS.replace("\n", " \\\n  ").encode(),
        FLAGS.replace("\n", " ").encode(),
        FLAGS.replace("=", " = ").replace("\n", "  # why\n").encode(),
        FLAGS.replace("=", ' "').replace("\n", '"\n').encode(),
        FLAGS.replace("\n", "  # don't pass --config.seed=7\n").encode(),
        FLAGS.replace("\n", ' # the "paper" has --mode=check\n').encode(),
        FLAGS.replace("=", "=\u201c").replace("\n", "\u201d\n").encode(),
        "# café\n// it's a note\n".encode() + FLAGS.encode(),
    ],
)
def test_flag_files_as_people_save_them(data):
    Path("flags").write_bytes(data)
    words = expand_flagfiles(["--config.epochs=1", "--flagfile", "flags", "--config.seed", "-1", "--mode=eval"])
    assert split_overrides(words) == ({"epochs": "3", "dataset.path": "my data/é.npz", "seed": "-1"}, ["--mode=eval"])


@pytest.mark.parametrize(
    ("text", "message"),
    [("--flagfile=flags", "includes itself"), ("\nepochs=3", "line 2"), ("--a='b --c", "does not close")],
)
def test_bad_flag_files(text, message):
    Path("flags").write_text(text)
    with refused(message):
        expand_flagfiles(["--flagfile=flags"])


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_a_flag_file_in_another_encoding_is_refused_as_that(encoding):
    Path("flags").write_text(FLAGS, encoding)
    with refused("flags is not UTF-8"):
        expand_flagfiles(["--flagfile=flags"])


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ('--sbatch="--gpus=1 --time=4:00:00" --slurm', ["--sbatch=--gpus=1 --time=4:00:00", "--slurm"]),
        ("--sbatch '--gpus=1 --mem=4G' # why", ["--sbatch=--gpus=1 --mem=4G"]),
        ('"--workdir=a --b"', ["--workdir=a --b"]),
        ("--workdir=#1\\a\\\n--config=b\\ --mode=eval \\", ["--workdir=#1\\a\\", "--config=b\\", "--mode=eval"]),
        ("--workdir=bob's#1  # isn't new", ["--workdir=bob's#1"]),
        ('--workdir="a # b" --vary=loss.mask=true,false', ["--workdir=a # b", "--vary=loss.mask=true,false"]),
        ("--config.features=['a', 'b'] --workdir=C:\\runs", ["--config.features=['a', 'b']", "--workdir=C:\\runs"]),
    ],
)
def test_quotes_and_comments_in_a_flag_file(line, words):
    Path("flags").write_text(line)
    assert expand_flagfiles(["--flagfile=flags"]) == words


@pytest.fixture
def wrapper():
    @framework.register("loss")
    def doubled(*, inner: Annotated[framework.Loss, framework.Section("loss", "kd")]):
        return dataclasses.replace(inner, terms=lambda batch: {"loss": 2 * inner.terms(batch)["loss"]})


def test_a_wrapped_loss_keeps_its_teacher(wrapper):
    framework.train(tiny(loss="kd", teacher=BANK), "plain", stop_at_step=1)
    framework.train(tiny(loss={"name": "doubled", "inner": "doubled"}, teacher=BANK), "wrapped", stop_at_step=1)
    assert logged("wrapped") == pytest.approx([4 * logged("plain")[0]])
    with refused("kd needs a teacher"):
        framework.check(tiny(loss="doubled"))
    assert resolve_config(tiny(loss={"name": "doubled", "inner": "cross_entropy"}, teacher=BANK))["teacher"] is None


def test_a_wrapper_keeps_its_own_default_unless_the_file_names_a_plugin(wrapper):
    def inner(**written):
        return resolve_config(tiny(teacher=BANK, **written), {"loss.name": "doubled"})["loss"]["inner"]["name"]

    assert (inner(), inner(loss="dkd"), inner(loss={"label_smoothing": 0.1})) == ("kd", "dkd", "cross_entropy")


def test_keys_beside_a_nested_experiments_file_override_it():
    def nested(keys, **overrides):
        teacher = {"name": "snapshots", "experiment": {"name": "experiments/cifar_ce.py"} | keys}
        flags = {f"teacher.experiment.{key}": value for key, value in overrides.items()}
        return resolve_config(tiny(loss="kd", teacher=teacher), flags)["teacher"]["experiment"]

    config = nested({"epochs": 3, "seed": 1, "model": {"depth": 8}}, seed="2", **{"model.width": "2"})
    assert (config["epochs"], config["seed"], config["weight_decay"]) == (3, 2, 5e-4)
    assert (config["model"]["name"], config["model"]["depth"], config["model"]["width"]) == ("resnet", 8, 2)
    Path("mixed.py").write_text("def get_config(): return {'model': 'linear', 'mix': 'mixup'}")
    assert nested({"name": "mixed.py"})["mix"] and nested({"name": "mixed.py", "mix": None})["mix"] is None
    for keys, message in (
        ({"epocs": 3}, "'epochs'"),
        ({"model": {"dept": 8}}, "'depth'"),
        ({"holdout": 9}, "enclosing"),
    ):
        with refused(message):
            nested(keys)


@pytest.mark.slow
@pytest.mark.parametrize(
    "overrides",
    [
        {"model.name": "resnet", "model.depth": "100004"},
        {"model.name": "resnet", "model.depth": "8", "model.width": "10000"},
        {"model.name": "wide_resnet", "model.width": "100000"},
        {"views": "1e7"},
        {"replicas": "1e6"},
        {"epochs": "1e30"},
        {"augmentation.name": "crop_flip", "augmentation.padding": "1e9"},
    ],
)
def test_absurd_sizes_are_refused(overrides):
    with pytest.raises(framework.InputError, match=r"limit|at most"):
        framework.check(resolve_config(tiny(), overrides))


def test_a_path_that_cannot_be_used_is_named():
    Path("loop").symlink_to("loop")
    for workdir in ("a" * 300, "loop/run"):
        with pytest.raises(framework.StillhouseError, match=workdir[:4]):
            framework.train(tiny(), workdir)


def test_a_mix_and_muon_start_from_their_own_defaults_too():
    written = tiny(mix={"name": "mixup", "alpha": 0.2}, optimizer={"name": "sam", "rho": 0.2})
    config = framework.resolve_config(written, {"mix.name": "cutmix", "optimizer.name": "muon"})
    assert (config["mix"]["alpha"], config["optimizer"]["base"]["name"]) == (1, "nesterov")
