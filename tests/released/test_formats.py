"""What users stored with a release must open in every later one. Never regenerate these files: add a folder."""

import json
import shutil
from pathlib import Path

import pytest

import framework
from tests.support import REFERENCE, ROOT, assert_has, logged
from tools.reports.arms import collect_arms

RELEASES = sorted((ROOT / "tests" / "released").glob("format-*"))


@pytest.fixture(params=RELEASES, ids=lambda path: path.name)
def config(request):
    """A finished run, the same run stopped at step 6, and the bank that they learn from."""
    shutil.copytree(request.param, ".", dirs_exist_ok=True)
    shutil.copy(REFERENCE / "data.npz", ".")
    return framework.load_config("finished/config.json")


@pytest.mark.slow
def test_a_finished_run_opens_whole(config):
    summary = json.loads(Path("finished/summary.json").read_text())
    assert_has(framework.evaluate(config, "finished") | {"step": 8}, summary["final"], 1e-5)
    for which in ("final", "last", "best", "ema"):
        assert framework.Network(framework.load_network("finished", which)).parameters == summary["parameters"]
    started_from = framework.evaluate(config.to_dict() | {"init_from": "finished"})
    assert started_from["loss"] == pytest.approx(summary["final"]["loss"], abs=1e-5)
    (arm,) = collect_arms([Path()])
    assert len(arm.finished) == 1 and arm.others == ["stopped"]
    assert framework.train(config, "finished", accept_code_change=True).items() > summary.items()


@pytest.mark.slow
def test_a_stopped_run_resumes_from_its_bank_to_the_same_result(config):
    framework.train(config, "stopped", accept_code_change=True)
    for split in ("train", "eval"):
        assert logged("stopped", split) == pytest.approx(logged("finished", split), abs=1e-4)


@pytest.mark.slow
def test_the_same_command_finds_the_same_default_folder(config):
    shutil.copytree("stopped", workdir := Path("default_workdir").read_text().strip())
    assert framework.check(config, accept_code_change=True)["plan"]["workdir"] == workdir
