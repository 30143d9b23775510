"""The published implementations' trajectories."""

import json

import pytest

import framework
from tests.support import REFERENCE, logged

EXPECTED = json.loads((REFERENCE / "trajectories.json").read_text())
RUNS = [(case, xla, 1) for case in EXPECTED for xla in ("off", "on")] + [
    (case, xla, replicas)
    for case in ("ce_accumulated", "kd_accumulated", "kd_sam_accumulated")
    for xla in ("off", "on")
    for replicas in (2, 4)
]


@pytest.mark.parametrize(
    ("case", "xla", "replicas"),
    [pytest.param(*run, marks=[pytest.mark.slow] * (run[1] == "on" or run[2] == 4)) for run in RUNS],
)
def test_trajectory(case, xla, replicas):
    config = framework.load_config(f"{REFERENCE}/experiment.py:{case}")
    config.xla, config.replicas = xla, replicas
    final, expected = framework.train(config, "run")["final"], EXPECTED[case]
    assert logged("run") == pytest.approx(expected["loss"], abs=1e-4)
    assert final["loss"] == pytest.approx(expected["eval_loss"], abs=1e-4)
    assert final["accuracy"] == pytest.approx(expected["eval_accuracy"], abs=1e-4)
    assert set(logged("run", key="replicas")) == {replicas}
    if "teachers_kept" in expected:
        assert logged("run", key="teachers_kept") == pytest.approx(expected["teachers_kept"])
