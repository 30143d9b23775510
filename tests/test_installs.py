"""What `make setup` asks pip for. No GPU has run any of it."""

import os
import subprocess
import tomllib

import pytest

from tests.support import ROOT, put_file

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def test_no_extra_brings_pytorch_beside_tensorflow():
    required = [
        *PROJECT["dependencies"],
        *(each for extra in PROJECT["optional-dependencies"].values() for each in extra),
    ]
    assert not [each for each in required if each.startswith(("torch", "timm"))]


@pytest.mark.parametrize(("cards", "extra"), [("7.0", "old-gpu"), ("9.0 6.0", "old-gpu"), ("7.5 10.0", "gpu")])
def test_an_old_card_gets_a_cudnn_with_kernels_for_it(cards, extra, tmp_path):
    put_file("nvidia-smi", f"#!/bin/sh\nprintf '%s\\n' {cards}\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    variables = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    planned = subprocess.check_output(["make", "-nB", "setup"], cwd=ROOT, env=variables, text=True)
    assert f"'.[dev,{extra}]'" in planned
    assert ("nvidia-cudnn-cu12<9.11" in PROJECT["optional-dependencies"][extra]) == (extra == "old-gpu")
