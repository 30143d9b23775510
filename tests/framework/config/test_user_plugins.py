import re
import sys
from pathlib import Path

import numpy as np
import pytest

import framework
from framework.config import discovery
from tests.support import ROOT, command, config_flag, logged, put_file, refused, tiny

LOSS = """
import tensorflow as tf
from framework import Loss, register
from my_constants import SCALE

@register("loss")
def scaled(*, extra=1.0):
    entropy = tf.nn.softmax_cross_entropy_with_logits
    return Loss(lambda batch: {"loss": SCALE * entropy(batch.labels, batch.logits[:, 0])})
"""


def write_plugin(folder="mine", scale=2):
    Path(folder).mkdir(exist_ok=True)
    Path(folder, "my_loss.py").write_text(LOSS)
    Path(folder, "my_constants.py").write_text(f"SCALE = {scale}\n")


@pytest.mark.parametrize("entry", ["mine", "mine/my_loss.py", "my_loss"])
def test_a_folder_a_file_or_a_module(entry):
    write_plugin()
    sys.path += [str(Path("mine").absolute())] if entry == "my_loss" else []
    framework.train(tiny(plugins=[entry], loss="scaled"), "run", stop_at_step=1)
    assert logged("run") == pytest.approx([2 * 2.302585])
    copies = {path.name: path.read_text() for path in Path("run/source").iterdir()}
    assert copies["my_loss.py"] == LOSS and copies["my_constants.py"] == "SCALE = 2\n"


def test_an_entry_point():
    write_plugin("site")
    Path("site/mine-1.dist-info").mkdir()
    Path("site/mine-1.dist-info/METADATA").write_text("Name: mine\nVersion: 1\n")
    Path("site/mine-1.dist-info/entry_points.txt").write_text("[stillhouse.plugins]\nmine = my_loss\n")
    sys.path.append(str(Path("site").absolute()))
    discovery._load_installed.__wrapped__()
    assert framework.resolve_config(tiny(loss="scaled"))["loss"] == {"name": "scaled", "extra": 1.0}


@pytest.mark.slow
def test_an_edited_helper_never_returns_the_old_number():
    write_plugin()
    framework.train(tiny(plugins=["mine"], loss="scaled"), "run")
    write_plugin(scale=30)
    done = command(config_flag(tiny(plugins=["mine"], loss="scaled")), "--workdir=run", status=2)
    assert "changed: the loss" in done.stderr
    framework.train(tiny(plugins=["mine"], loss="scaled"), "in this process", stop_at_step=1)
    assert logged("in this process") == pytest.approx([30 * 2.302585])


@pytest.mark.parametrize(
    "helper",
    [
        "import my_helper as h",
        "from my_package import inner as h",
        "import my_chain as h",
        "from my_space import inner as h",
    ],
)
@pytest.mark.parametrize("late", [False, True])
def test_a_plugin_never_gets_another_folders_helper(helper, late):
    for name, rate in (("a", 0.25), ("b", 0.5)):
        Path(name, "my_package").mkdir(parents=True)
        files = {"my_helper": f"RATE = {rate}", "my_chain": "from my_helper import RATE", "my_package/__init__": ""}
        Path(name, "my_space").mkdir()
        files["my_package/inner"] = files["my_space/inner"] = files["my_chain"]
        files["plugin"] = (
            f"from framework import register\n{'' if late else helper}\n"
            f"@register('schedule')\ndef {name}():\n    {helper if late else 'pass'}\n    return lambda step: h.RATE"
        )
        for file, text in files.items():
            Path(name, f"{file}.py").write_text(text)
    with refused("b/plugin.py imports my_", "Rename"):
        framework.Experiment(tiny(plugins=["a/plugin.py", "b/plugin.py"], schedule="b"))


def test_two_packages_each_get_their_own_helper():
    for name, rate in (("a", 0.25), ("b", 0.5)):
        plugin = "from framework import register\nfrom .helper import RATE\n"
        plugin += f"register('schedule', '{name}')(lambda: lambda step: RATE)"
        for file, text in {"__init__": "", "helper": f"RATE = {rate}", "plugin": plugin}.items():
            put_file(f"{name}/{file}.py", text)
    assert [framework.Experiment(tiny(plugins=["a", "b"], schedule=name)).schedule(0) for name in "ab"] == [0.25, 0.5]


@pytest.mark.parametrize(
    ("source", "fragments"),
    [
        ("def f():\n    return {}['x']\nf()", ["line 2", "KeyError"]),
        ("def f(:", ["SyntaxError"]),
        ("@register('loss')\ndef kd(): ...", ["registered twice", "losses/kd.py"]),
        ("@register('los')\ndef f(): ...", ["Did you mean 'loss'"]),
        ("@register('loss')\ndef f(scale=1): ...", ["scale", "after a '*'"]),
        ("@register('loss')\ndef f(*, table: dict): ...", ["table", "Annotate"]),
    ],
)
def test_a_broken_plugin_file_is_named(source, fragments):
    Path("broken.py").write_text(f"from framework import register; 0\n{source}" if "@" in source else source)
    with refused("broken.py", *fragments):
        framework.resolve_config(tiny(plugins=["broken.py"]))


@pytest.fixture
def manual():
    page = (ROOT / "docs" / "plugins.md").read_text()
    Path("my_plugins").mkdir()
    for name, source in re.findall(r"```python\n# (my_plugins/\w+\.py)\n(.*?)```", page, re.DOTALL):
        Path(name).write_text(source)
    return page


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["focal", "smooth"])
def test_the_manuals_loss_optimizer_and_dataset_learn(manual, loss):
    methods = {"loss": loss, "optimizer": "lion", "schedule": {"name": "cosine", "learning_rate": 0.003}}
    config = tiny(plugins=["my_plugins"], dataset="stripes", **methods)
    assert framework.train(config, "run")["final"]["accuracy"] > 0.9


@pytest.mark.slow
def test_the_manuals_other_examples_train(manual):
    common = {"plugins": ["my_plugins"], "dataset": "digits", "epochs": 3, "batch_size": 64, "log_every_steps": 11}
    methods = {
        "model": {"name": "resnet", "depth": 8, "width": 0.5},
        "teacher": "lagging",
        "loss": {"name": "sum", "first": "persistent", "second": {"name": "kd", "kd_weight": 0.1}},
        "optimizer": "late_sam",
        "evaluators": ["worst_class"],
        "trackers": ["latest"],
    }
    final = framework.train(common | methods, "teacher")["final"]
    assert 0.3 < final["worst_accuracy"] < final["accuracy"] and "'step': 66" in Path("teacher/latest.txt").read_text()
    small_things = {"augmentation": "noise", "mix": "halves", "schedule": "inverse", "sampler": "undersampled"}
    student = {"model": "borrowing", "loss": "projected", "teacher": {"name": "online", "sources": ["teacher"]}}
    framework.train(common | student | small_things, "student")
    assert logged("student", key="distance")[-1] < logged("student", key="distance")[0]
    kernels = [framework.load_network(run).get_layer("conv").kernel.numpy() for run in ("teacher", "student")]
    np.testing.assert_array_equal(*kernels)
    pruned = framework.prune(common | {"model": "pretrained", "init_from": "teacher", "pruner": "median"}, "search")
    assert 0.4 < pruned["after"]["macs"] / pruned["before"]["macs"] <= 0.5
    np.savetxt("weights.txt", np.eye(64, 10))
    assert framework.load_network("weights.txt")(np.ones((1, 8, 8, 1))).numpy().tolist() == [[1] * 10]
