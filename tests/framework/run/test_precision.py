"""`precision=auto` is decided once, when a run begins."""

import json
from pathlib import Path

import pytest

import framework
from framework.hardware import processor
from tests.released.test_runs import FROZEN, THIRD, case, unpack
from tests.support import logged, refused, tiny

AMPERE = {"gpus": ["A100"], "precisions": ["float32", "bfloat16", "float16"], "onednn": True}
VOLTA = {"gpus": ["V100"], "precisions": ["float32", "float16"], "onednn": True}
CPU = {"gpus": [], "precisions": ["float32", "bfloat16"], "onednn": True}


@pytest.fixture
def move_to(monkeypatch):
    return lambda hardware: monkeypatch.setattr(processor, "describe_processor", lambda: hardware)


def precisions():
    return sorted(json.loads(path.read_text())["precision"] for path in Path("runs").glob("*/config.json"))


@pytest.mark.parametrize(("hardware", "expected"), [(AMPERE, "bfloat16"), (VOLTA, "float32"), (CPU, "float32")])
def test_it_is_bfloat16_on_a_gpu_that_has_it(move_to, hardware, expected):
    move_to(hardware)
    assert framework.check(tiny(precision="auto"))["plan"]["precision"] == expected


@pytest.mark.slow
@pytest.mark.parametrize("workdir", [None, "runs/named"])
@pytest.mark.parametrize(("first", "then", "expected"), [(AMPERE, CPU, "bfloat16"), (CPU, AMPERE, "float32")])
def test_a_run_keeps_it_on_other_hardware(move_to, workdir, first, then, expected):
    move_to(first)
    framework.train(tiny(precision="auto"), workdir, stop_at_step=2)
    move_to(then)
    framework.train(tiny(precision="auto"), workdir, stop_at_step=4)
    summary = framework.train(tiny(precision="auto"), workdir)
    assert precisions() == [expected]
    assert summary["weights_sha256"] == framework.train(tiny(precision=expected), "stated")["weights_sha256"]


@pytest.mark.slow
def test_a_stated_precision_is_never_taken_for_another(move_to):
    move_to(AMPERE)
    framework.train(tiny(precision="float32"))
    framework.train(tiny(precision="auto"))
    assert precisions() == ["bfloat16", "float32"]
    framework.train(tiny(precision="auto"), "run", stop_at_step=1)
    for config in (tiny(), tiny(precision="float32")):
        with refused("precision: bfloat16 in the run, float32 now"):
            framework.train(config, "run")


@pytest.mark.slow
@pytest.mark.parametrize("workdir", [None, FROZEN[THIRD]["cached_teacher"]["workdir"]])
def test_a_run_from_before_auto_resumes_in_float32_with_its_teacher(move_to, workdir, notes):
    unpack(THIRD)
    config = case("cached_teacher", precision="auto")
    config["teacher"]["experiment"]["precision"] = "auto"
    move_to(AMPERE)
    summary = framework.train(config, workdir, source="cases.py", accept_code_change=True)
    assert "Resuming from step 3" in notes() and "Training the teacher" not in notes()
    assert logged(summary["workdir"]) == pytest.approx(logged("finished/cached_teacher"), abs=1e-5)
