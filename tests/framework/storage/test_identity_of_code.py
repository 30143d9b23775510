"""Whatever in the code can change a result counts, and nothing else does."""

import contextlib
import importlib
import json
import shutil
import sys
from pathlib import Path
from unittest import mock

import pytest

import framework
from framework.config import registry
from framework.config.sources import syntax_digest
from tests.known_teachers import folders
from tests.support import BANK, REFERENCE, ROOT, command, config_flag, logged, refused, spawned, tiny

PLUGIN = """
from framework import register
{top}

@register("schedule")
def mine():
    {late}
    return lambda step: {rate}
"""


def write(**files):
    for name, text in files.items():
        file = Path(name.replace("__init__", "*").replace("__", "/").replace("*", "__init__") + ".py")
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)


def experiment(**changes):
    return framework.Experiment(tiny(plugins=["mine/my_plugin.py"], schedule="mine") | changes)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("top", "late", "rate", "helper"),
    [
        ("import my_near", "", "my_near.RATE", "mine__my_near"),
        ("", "import my_near", "my_near.RATE", "mine__my_near"),
        ("import importlib", "name = 'my_' + 'near'", "importlib.import_module(name).RATE", "mine__my_near"),
        ("", "import my_chain", "my_chain.RATE", "mine__my_near"),
        ("", "from my_lab.rates import RATE", "RATE", "my_lab__rates"),
        ("", "from my_lab import rates", "rates.RATE", "my_lab__rates"),
        ("", "from my_lab.relative import RATE", "RATE", "my_lab__rates"),
        ("import my_lab.empty", "", "my_lab.RATE", "my_lab____init__"),
        ("", "from my_namespace.rates import RATE", "RATE", "my_namespace__rates"),
        ("import importlib", "", "importlib.import_module('my_near').RATE", "mine__my_near"),
    ],
)
def test_a_helper_counts_however_it_is_imported(top, late, rate, helper):
    sys.path.append(str(Path.cwd()))
    write(mine__my_plugin=PLUGIN.format(top=top, late=late, rate=rate), mine__my_chain="from my_near import RATE")
    write(my_lab____init__="", my_lab__empty="", my_lab__relative="from .rates import RATE")
    write(**{helper: "RATE = 0.25"})
    first = experiment()
    before = first.identity.digest
    assert first.schedule(0) == 0.25 and experiment().identity.digest == before
    framework.train(first, "run", stop_at_step=0)
    assert "RATE = 0.25" in [file.read_text() for file in Path("run/source").rglob("*.py")]
    write(**{helper: "RATE = 0.125"})
    assert experiment().identity.digest != before and experiment().schedule(0) == 0.125


BASE = PLUGIN.format(top="import math\nRATE = 0.1", late="", rate="RATE * math.e")
OTHER = """
import os
SCALE = 2

def helper():
    return SCALE

@register('schedule')
def other():
    return helper
"""


@pytest.mark.parametrize(
    ("text", "counts"),
    [
        (f'"""A docstring."""\n# A comment.\n{BASE}', False),
        (BASE.replace("def mine():", 'def mine(\n):\n    """Why."""').replace('"schedule"', "'schedule'"), False),
        (BASE.replace("\n", "\r\n").replace("0.1", "(1e-1)"), False),
        (BASE + OTHER, False),
        (BASE + "\nif __name__ == '__main__':\n    RATE = 3", False),
        (BASE.replace("RATE", "LEARNING_RATE"), False),
        (BASE.replace("0.1", "0.2"), True),
        (BASE + "\nRATE *= 2", True),
        (BASE + "\ndef double():\n    global RATE\n    RATE = 2\n\ndouble()", True),
    ],
)
def test_an_edit_counts_if_it_changes_a_number(text, counts):
    write(mine__my_plugin=BASE)
    before = experiment().identity.digest
    write(mine__my_plugin=text)
    assert (experiment().identity.digest != before) == counts


@pytest.mark.parametrize("use", ["SCALE", "other()()", "globals()['SCALE']"])
def test_what_it_shares_with_another_plugin_counts(use):
    digests = set()
    for scale in ("2", "3"):
        write(mine__my_plugin=BASE.replace("math.e", use) + OTHER.replace("2", scale))
        digests.add(experiment().identity.digest)
    assert len(digests) == 2


def test_two_helpers_cannot_change_places():
    digests = set()
    for first, second in ((1, 2), (2, 1)):
        write(mine__my_a=f"X = {first}", mine__my_b=f"X = {second}")
        write(mine__my_plugin=PLUGIN.format(top="import my_a, my_b", late="", rate="my_a.X / my_b.X"))
        digests.add(experiment().identity.digest)
    assert len(digests) == 2


def test_the_digest_of_a_text_never_changes():
    """Stored identities depend on it. Python 3.11, 3.12 and 3.13 all give this."""
    text = (
        b"def f(x: int = 1, *, y=None):\n    return f'{x!r:>{y}} {y:.2f}{x:}', [z async for z in y], ..., b'', x[1:, 0]"
    )
    assert syntax_digest(text)[:16] == "9f479606b244c65a"


CELLS = {
    "a global": "R = %s\ndef rate(): return R",
    "a class attribute": "class H:\n  R = %s\ndef rate(): return H.R",
    "a static method": "class H:\n  @staticmethod\n  def r(): return %s\ndef rate(): return H.r()",
    "a property": "class H:\n  @property\n  def r(self): return %s\ndef rate(): return H().r",
    "a dataclass": "import dataclasses\nh = dataclasses.make_dataclass('H', ['r'])(%s)\ndef rate(): return h.r",
    "a ConfigDict": "import ml_collections\nh = ml_collections.ConfigDict({'r': %s})\ndef rate(): return h.r",
    "a tensor": "import tensorflow as tf\nT = tf.constant(%s)\ndef rate(): return float(T)",
    "a variable": "import tensorflow as tf\nT = tf.Variable(%s)\ndef rate(): return float(T)",
    "a tf.function": "import tensorflow as tf\n@tf.function\ndef rate(): return %s",
    "a layer": "import keras\nact = keras.layers.LeakyReLU(%s)\ndef rate(): return act.negative_slope",
    "a Keras loss": "import keras\nhuber = keras.losses.Huber(%s)\ndef rate(): return float(huber([0.0], [9.0]))",
    "a partial": "import functools\nrate = functools.partial(float, %s)",
    "a set": "S = {%s}\ndef rate(): return max(S)",
    "a closure": "rate = (lambda r: lambda: r)(%s)",
}


def run_cell(cell):
    plugin = "\nfrom framework import register\n@register('schedule')\ndef mine():\n  return lambda step: rate()"
    exec(cell + plugin, {"__name__": "my_notebook"})
    return framework.Experiment(tiny(schedule="mine"))


@pytest.mark.slow
@pytest.mark.parametrize("cell", CELLS.values(), ids=CELLS)
def test_whatever_a_notebook_cell_reads_counts(cell):
    first, again, other = (run_cell(cell % rate).identity for rate in (0.25, 0.25, 0.5))
    assert first.digest == again.digest != other.digest


def test_a_cells_comments_do_not_count_and_its_modules_do():
    sys.path.append(str(Path.cwd()))
    write(my_utils="RATE = 0.25")
    cell = "def rate():\n  %s\n  from my_utils import RATE\n  return RATE"
    before = run_cell(cell % "").identity.digest
    assert run_cell("\n\n" + cell % "'''Why.'''  # And how.").identity.digest == before
    write(my_utils="RATE = 0.125")
    del sys.modules["my_utils"]
    assert run_cell(cell % "").identity.digest != before


@pytest.mark.slow
def test_a_cell_that_reads_what_cannot_be_copied_resumes():
    cell = "import threading\nh = threading.local()\nh.r = %s\ndef rate(): return h.r"
    framework.train(run_cell(cell % 0.1), "run", stop_at_step=1)
    with refused("the schedule", "--accept_code_change"):
        framework.train(run_cell(cell % 0.2), "run")
    assert framework.train(run_cell(cell % 0.1), "run")["steps"] == 8


READINGS = {
    "a variable": "os.environ['MY_RATE']",
    "a variable by getenv": "os.getenv('MY_' + 'RATE')",
    "a file": "open('rate').read()",
    "a file through a library": "np.loadtxt(Path('rate').absolute())",
    "a file that compiled code opens": "__import__('tensorflow').io.read_file('rate').numpy()",
}
PLACES = {
    "import": ("RATE = float(%s)", "", "RATE"),
    "factory": ("", "rate = float(%s)", "rate"),
    "late step": ("", "", "float(%s) if step > 5 else 0.1"),
}


@pytest.mark.slow
@pytest.mark.parametrize("reading", READINGS.values(), ids=READINGS)
@pytest.mark.parametrize("place", PLACES)
def test_what_a_plugin_reads_counts_whenever_it_reads_it(reading, place, monkeypatch):
    top, late, rate = (text.replace("%s", reading) for text in PLACES[place])
    top = f"import os\nimport numpy as np\nfrom pathlib import Path\n{top}"
    write(mine__my_plugin=PLUGIN.format(top=top, late=late, rate=rate))

    def train(value, workdir=None):
        monkeypatch.setenv("MY_RATE", value)
        Path("rate").write_text(value)
        for module in [each for each in sys.modules if each.startswith("_stillhouse_user")]:
            del sys.modules[module]  # As a new process would.
        return framework.train(experiment(), workdir)

    first = train("0.1")
    (workdir,) = Path("runs").iterdir()
    with refused("the schedule"):
        train("0.2", workdir)
    assert train("0.2")["weights_sha256"] != first["weights_sha256"]
    assert train("0.1") == first and len(list(Path("runs").iterdir())) == 2


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["augmentation", "mix", "optimizer", "teacher"])
def test_what_is_read_while_the_step_is_traced_counts(kind, monkeypatch):
    gain = "float(os.environ['MY_GAIN'])"
    made = {
        "augmentation": f"Augmentation(lambda x, draws: tf.cast(x, 'float32') * {gain})",
        "mix": f"lambda x, partners, draws: (x * {gain}, tf.ones(x.shape[0]))",
        "optimizer": f"Optimizer(lambda w: [], lambda w, g, state, now: ([a - {gain} * b for a, b in zip(w, g)], []))",
        "teacher": "type('T', (Teacher,), {'fingerprint': '', 'count': 1, 'predict': lambda self, w, v, s, f: "
        f"TeacherOutputs({gain} * tf.ones([*v.shape[:2], 10, 1]))}})()",
    }
    header = "import os\nimport tensorflow as tf\nfrom framework import *\n"
    write(my_plugin=f"{header}@register('{kind}')\ndef mine():\n    return {made[kind]}")
    config = tiny(plugins=["my_plugin.py"], loss="kd" if kind == "teacher" else "cross_entropy", **{kind: "mine"})
    monkeypatch.setenv("MY_GAIN", "0.1")
    framework.train(config, "run", stop_at_step=1)
    framework.train(config, "run", stop_at_step=2)
    monkeypatch.setenv("MY_GAIN", "0.2")
    with refused(f"What has changed: the {kind}."):
        framework.train(config, "run")


def test_what_only_libraries_a_dataset_or_a_tracker_read_does_not_count_nor_where_the_project_lies(monkeypatch):
    more = """
import os, tempfile
from pathlib import Path
import numpy as np
from framework import ArraySplit, Dataset, Tracker
HERE = Path(__file__).parent

@register("dataset")
def from_scratch():
    data = np.load(os.environ["MY_DATA"])
    return Dataset.from_arrays(*(ArraySplit(data[f"x_{name}"], data[f"y_{name}"]) for name in ("train", "test")))

@register("tracker")
class Quiet(Tracker):
    def __init__(self): self.job = os.environ["MY_JOB"]
    def start(self, run): pass
    def write(self, line): pass
"""
    late = "rate = float((HERE / 'rate').read_text()); tempfile.TemporaryFile().close(); Path('log').write_text('')"
    write(first__mine__my_plugin=PLUGIN.format(top=more, late=late, rate="rate"))
    Path("first/mine/rate").write_text("0.1")
    for step, place in enumerate(("first", "second"), 1):
        shutil.copy(REFERENCE / "data.npz", f"{place}.npz")
        for name in ("MY_DATA", "MY_JOB", "TMPDIR"):
            monkeypatch.setenv(name, str(Path(f"{place}.npz").absolute()))
        Path("first").rename(place)
        with contextlib.chdir(place), mock.patch.dict(registry._plugins, {}) as tables:
            tables.update({kind: dict(table) for kind, table in tables.items()})
            framework.train(experiment(dataset="from_scratch", trackers="Quiet"), "run", stop_at_step=step)
            assert logged("run", key="step")[-1] == step


def test_a_global_that_a_script_sets_counts():
    write(mine__my_plugin=PLUGIN.format(top="knobs = {'rate': 0.1}", late="", rate="knobs['rate']"))
    first = experiment()
    framework.train(first, "run")
    first.schedule.__globals__["knobs"]["rate"] = 0.2
    with refused("the schedule"):
        framework.train(experiment(), "run")


def test_a_location_counts_by_its_contents_where_no_fingerprint_covers_it():
    @framework.register("schedule")
    def from_file(*, table: framework.Location):
        return lambda step: float(table.read_text())

    def digest(name, text):
        Path(name).write_text(text)
        return framework.Experiment(tiny(schedule={"name": "from_file", "table": name})).identity.digest

    assert digest("a", "0.1") == digest("moved", "0.1") != digest("a", "0.2")


def test_an_incidental_section_does_not_count():
    text = BASE.replace("mine()", "mine(*, shown: Annotated[object, Section('schedule', 'cosine'), Incidental()])")
    write(mine__my_plugin="from typing import Annotated\nfrom framework import Incidental, Section" + text)
    sections = ({}, {"name": "step"}, {"learning_rate": 1})
    assert len({experiment(schedule={"name": "mine", "shown": each}).identity.digest for each in sections}) == 1


@pytest.mark.slow
def test_shipped_plugins_and_the_engine_count_as_any_code_and_a_new_file_needs_nothing_else():
    for package in ("framework", "plugins"):
        shutil.copytree(ROOT / package, Path("copy", package))
    config = tiny(schedule={"name": "constant", "warmup_epochs": 1})
    framework.train(config, "run")
    flags, variables = (config_flag(config), "--workdir=run"), {"PYTHONPATH": str(Path("copy").absolute())}
    plugin, engine = Path("copy/plugins/schedules/_warmup.py"), Path("copy/framework/engine/update.py")
    for file in (plugin, engine):
        file.write_text("# A comment.\n" + file.read_text())
    for unused in ("plugins/losses/kd.py", "framework/cli/listing.py"):
        Path("copy", unused).write_text(Path("copy", unused).read_text() + "EDITED = True")
    Path("copy/plugins/schedules/added.py").write_text(BASE)
    assert "already finished" in spawned(*flags, **variables).stderr
    engine.write_text(engine.read_text().replace("total / self", "2 * total / self"))
    assert "changed: the training step." in spawned(*flags, **variables, status=2).stderr
    plugin.write_text(plugin.read_text().replace("(step + 1)", "(step + 2)"))
    assert "changed: the schedule." in spawned(*flags, **variables, status=2).stderr
    spawned(flags[0], "--config.schedule.name=mine", "--workdir=added", "--stop_at_step=0", **variables)
    assert Path("added/source/added.py").read_text() == BASE


METHOD = """
import keras
import tensorflow as tf
from framework import Loss, register

@register("model")
def my_model(dataset):
    layers = [keras.layers.Rescaling(1 / 255), keras.layers.Flatten(), keras.layers.Dense(dataset.classes)]
    return keras.Sequential([keras.Input(dataset.image_shape), *layers])

@register("loss")
def my_loss(*, scale=1.0):
    entropy = tf.nn.softmax_cross_entropy_with_logits
    return Loss(lambda batch: {"loss": scale * entropy(batch.labels, batch.logits[:, 0])})
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "edited",
    [
        *(METHOD.replace(old, new) for old, new in (("scale *", "scale * 2 *"), ("1.0", "3.0"), ("scale", "weight"))),
        METHOD.partition('@register("loss")')[0],
    ],
    ids=["its body", "a default", "an option's name", "all of it"],
)
def test_a_run_is_evaluated_after_an_edit_to_its_loss_or_its_model(edited):
    write(my_method=METHOD)
    config = tiny(plugins=["my_method.py"], model="my_model", loss="my_loss")
    final = framework.train(config)["final"]
    (workdir,) = Path("runs").iterdir()
    write(my_method=edited)
    for arguments in ((config,), (config, workdir), (framework.load_config(workdir / "config.json"), workdir)):
        assert framework.evaluate(*arguments) | {"step": 8} == final
    with refused("nothing to evaluate"):
        framework.evaluate(config | {"seed": 1})
    write(my_method=METHOD.replace("255", "128"))
    assert framework.evaluate(config, workdir) | {"step": 8} == final


@pytest.mark.slow
def test_a_run_is_evaluated_exported_and_reported_after_its_loss_is_gone():
    write(my_method=METHOD)
    config = tiny(plugins=["my_method.py"], loss={"name": "my_loss", "scale": 2})
    final = framework.train(config, "run")["final"]
    Path("my_method.py").unlink()
    assert json.loads(command("--workdir=run", "--mode=eval").stdout) | {"step": 8} == final
    command("--workdir=run", "--output=out.keras", module="tools.export")
    assert f"{100 * final['accuracy']:.2f}" in command("run", module="tools.report").stdout
    with refused("my_method.py"):
        framework.train(config, "run")


def test_a_global_that_shares_its_name_with_an_attribute_does_not_count():
    cell = "import math\n%s\ndef rate(): return math.e"
    assert run_cell(cell % "").identity.digest == run_cell(cell % "e = 3").identity.digest


def test_a_file_edited_after_its_import_counts_as_the_version_that_runs():
    sys.path.append(str(Path.cwd()))

    def identity(*texts):
        sys.modules.pop("my_schedule", None)
        write(my_schedule=texts[0])
        importlib.import_module("my_schedule")
        write(my_schedule=texts[-1])
        return framework.Experiment(tiny(schedule="mine")).identity

    other = BASE.replace("0.1", "0.125")
    assert identity(BASE, other).digest == identity(BASE).digest != identity(other).digest


def test_a_new_run_builds_its_teacher_once():
    built = []

    @framework.register("teacher")
    def counted(dataset, plan):
        built.append(1)
        return framework.Experiment(tiny(loss="kd", teacher=BANK)).teacher

    framework.train(tiny(loss="kd", teacher="counted"), "run", stop_at_step=0)
    assert len(built) == 1


def afresh(**changes):
    """As in a new process."""
    for module in [each for each in sys.modules if each.startswith("_stillhouse_user")]:
        del sys.modules[module]
    return experiment(**changes)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("top", "rate"),
    [
        ("import functools\n@functools.cache\ndef read(): return float(open('rate').read())", "read()"),
        ("import types\nRATES = types.MappingProxyType({0: float(open('rate').read())})", "RATES[0]"),
        ("choice = {'0.1': lambda: 0.1, '0.2': lambda: 0.2, '0.3': lambda: 0.3}[open('rate').read()]", "choice()"),
    ],
    ids=["a cached function", "a read-only dict", "a choice of functions"],
)
def test_what_was_read_earlier_in_the_process_counts(top, rate):
    write(mine__my_plugin=PLUGIN.format(top=top, late=f"rate = {rate}", rate="rate"))
    results = []
    for value in ("0.1", "0.2", "0.3", "0.2"):
        Path("rate").write_text(value)
        results.append(framework.train(afresh())["weights_sha256"])
    assert len(set(results)) == len(list(Path("runs").iterdir())) == 3 and results[1] == results[3]


def test_a_file_beside_the_images_counts():
    data = folders(root="data")
    text = PLUGIN.format(top="", late="", rate="0.1") + METHOD.replace("my_loss(*,", "my_loss(dataset, *,").replace(
        "    entropy =", "    scale = float(open('data/weights.txt').read())\n    entropy ="
    )
    write(mine__my_plugin=text)
    Path("data/weights.txt").write_text("1")
    before = experiment(dataset=data, loss="my_loss", batch_size=4).identity
    Path("data/weights.txt").write_text("2")
    assert before.code_changes(experiment(dataset=data, loss="my_loss", batch_size=4).identity) == ["the loss"]


def test_a_logger_and_the_environment_as_a_whole_do_not_count(monkeypatch):
    top = "import logging\nfrom os import environ\nlogger = logging.getLogger(environ['MY_JOB'])"
    write(mine__my_plugin=PLUGIN.format(top=top, late="logger.debug('')", rate="float(environ.get('MY_RATE', 0.1))"))
    for job in (1, 2):
        monkeypatch.setenv("MY_JOB", str(job))
        framework.train(afresh(), "run", stop_at_step=job)


@pytest.mark.slow
def test_a_network_may_move_with_its_class_names():
    framework.train(tiny(), "first")
    framework.train(tiny(model={"name": "keras", "path": "first/model.keras"}), "run", stop_at_step=1)
    Path("first").rename("moved")
    for step in (2, 3):
        framework.train(tiny(model={"name": "keras", "path": "moved/model.keras"}), "run", stop_at_step=step)


METRIC = """
import numpy as np
from framework import Evaluator, register

@register("evaluator")
def scaled(*, scale=1.0):
    return Evaluator(lambda classify, images, labels: {"scaled": np.full(len(labels), FACTOR * scale)})
"""


@pytest.mark.slow
def test_an_evaluator_may_come_and_go_but_not_change():
    def train(factor, **evaluators):
        write(mine__my_plugin=BASE, my_metric=METRIC.replace("FACTOR", factor))
        return framework.train(experiment(plugins=["mine/my_plugin.py", "my_metric.py"], evaluators=evaluators))[
            "final"
        ]

    first = train("1", scaled={})
    assert train("1") == train("1", scaled={}, flip={}) == first and first["scaled"] == 1
    assert train("2", scaled={})["scaled"] == 2 and train("2", scaled={"scale": 3})["scaled"] == 6


@pytest.mark.slow
def test_evaluating_a_workdir_refuses_another_init_from():
    for seed in (0, 1):
        framework.train(tiny(seed=seed), f"start{seed}")
    final = framework.train(tiny(init_from="start0"), "run")["final"]
    with refused("init_from: changed"):
        framework.evaluate(tiny(init_from="start1"), "run")
    Path("start0").rename("moved")
    for place in ("start0", "moved"):
        assert framework.evaluate(tiny(init_from=place), "run") | {"step": 8} == final
