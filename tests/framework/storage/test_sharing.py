"""A run's folder can be given away, and someone else's can be opened."""

import json
import shutil
from pathlib import Path

import keras
import pytest

import framework
from framework.internal import without_secrets
from tests.known_teachers import folders
from tests.support import command, config_flag, refused, snapshot, tiny

QUIET_TRACKER = """
from framework import Tracker, register

@register("tracker", "quiet")
class Quiet(Tracker):
    def __init__(self, *, uri: str = "postgresql://ann:in-plugin@localhost/runs", mirror: str = ""): ...
    def start(self, run): ...
    def write(self, line): ...
"""


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("postgresql://ann:p%40ss@localhost:5432/runs", "postgresql://ann@localhost:5432/runs"),
        ("mysql+pymysql://ann:a:b@c@localhost/runs", "mysql+pymysql://ann@localhost/runs"),
        ("postgresql://ann:ab/c'd+9@localhost/runs", "postgresql://ann@localhost/runs"),
        ("mssql:///?odbc_connect=UID%3Dann%3BPWD%3Dab", "mssql:///?odbc_connect=UID%3Dann%3BPWD%3D"),
        ("http://localhost:80/a@b", "http://localhost:80/a@b"),
        ("--uri=https://TOKEN@localhost/a --x=1", "--uri=https://localhost/a --x=1"),
        ("https://localhost/a?access_token=abc&page=2", "https://localhost/a?access_token=&page=2"),
        ("hf://owner/name@revision", "hf://owner/name@revision"),
        ("sqlite:///runs.db", "sqlite:///runs.db"),
    ],
)
def test_secrets_leave_a_uri_and_the_rest_stays(text, expected):
    assert without_secrets({"key": [text, text.encode()]}) == {"key": [expected, expected.encode()]}


@pytest.mark.slow
def test_no_password_is_stored_from_a_flag_a_file_or_a_plugin():
    Path("my_tracker.py").write_text(QUIET_TRACKER)
    trackers = {"quiet": {"mirror": "https://ann:in-file@localhost"}}
    flags = config_flag(tiny(plugins=["my_tracker.py"], trackers=trackers)), "--workdir=shared"
    command(*flags, "--config.trackers.quiet.uri=postgresql://ann:in-flag@localhost/runs", module="tools.sweep")
    stored = b"".join(snapshot("shared").values())
    assert b"postgresql://ann@localhost/runs" in stored
    assert not [secret for secret in (b"in-flag", b"in-file", b"in-plugin") if secret in stored]


@pytest.mark.slow
def test_opening_a_run_runs_none_of_its_code_unless_a_flag_names_it():
    framework.train(tiny(dataset=folders(range(2)), epochs=1), "run")
    Path("run/theirs.py").write_text("open('ran', 'w').close()\n")
    config = json.loads(Path("run/config.json").read_text())
    Path("run/config.json").write_text(json.dumps(config | {"plugins": [str(Path("run/theirs.py").absolute())]}))
    command("--workdir=run", "--mode=eval")
    command("run", "images/val", module="tools.predict")
    command("--workdir=run", "--output=out.keras", module="tools.export")
    command("--output=bank.npy", "--noscan", "run", module="tools.make_bank")
    command("run", module="tools.report")
    nested = {"loss": {"name": "kd"}, "teacher": {"name": "snapshots", "experiment": "run/theirs.py"}}
    Path("nested.json").write_text(json.dumps(config | nested))
    with refused("its code is not run"):
        framework.check(framework.load_config("nested.json"))
    assert not Path("ran").exists()
    command("--workdir=run", "--mode=eval", "--config.plugins=run/theirs.py")
    assert Path("ran").exists()


@pytest.mark.parametrize("name", ["theirs.keras", "theirs.h5"])
def test_a_lambda_in_a_model_file_is_never_run(name):
    touching = eval("lambda x: (open('ran', 'w').close(), x)[1]", {})  # It is in no file of the user's.
    layers = [keras.layers.Lambda(touching), keras.layers.Flatten(), keras.layers.Dense(2)]
    keras.Sequential([keras.Input((2, 2, 3)), *layers]).save(name)
    shutil.move("ran", "ran-while-it-was-built")
    with refused(name, "never run"):
        framework.load_network(name)
    assert not Path("ran").exists()
