"""The manual's examples, run as its reader would run them."""

import re
import shlex
import subprocess
from pathlib import Path

import keras
import pytest

import framework
from framework import internal
from tests.known_teachers import draw, folders, nearest_colour, stored
from tests.support import ROOT, command, encoded, put_file

pytestmark = pytest.mark.slow


def follow(page, further_flags=()):
    """Saves the page's files and runs its commands. What it shows of their output must be there, with any numbers."""
    printed = ""
    for kind, text in re.findall(r"^```(\w+)\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE):
        if kind == "python":
            put_file(re.match(r"# (\S+\.py)", text)[1], text)
        elif kind == "sh":
            printed = "".join(run(line, further_flags) for line in text.replace("\\\n", "").splitlines())
        elif printed and not further_flags:
            for piece in re.split(r"\s*\.\.\.\s*|\n", text):
                assert outline(piece) in outline(printed), piece
    return printed


def run(line, further_flags):
    words = shlex.split(line, comments=True)
    if words[0] in ("make", "source") or "tools.setup_torch" in words:
        return ""
    if words[0] != "python":
        return subprocess.check_output(words, text=True)
    done = command(*words[3:], *(further_flags if words[2] == "framework.main" else ()), module=words[2])
    return done.stderr + done.stdout


def outline(text):
    return re.sub(r"[\s\d.,+±%-]+|(?<=\d)e[-+]\d+", "", re.sub(r"\S*/(?=runs/)", "", text))


def test_the_readme():
    assert "entropy" in follow("README.md")


def test_distilling_a_network():
    assert "| distilled | 1 |" in follow("docs/tutorial_distil.md")


def test_writing_a_loss():
    assert "Ours & " in follow("docs/tutorial_loss.md") and Path("figures/eval_accuracy.svg").is_file()


def test_from_photos_to_an_export():
    """Two tiny networks stand in for those of the hub."""
    folders(range(3), root="photos", size=16, each=10)
    Path("photos/val").rename("photos/test")
    for number, image in enumerate(draw(34, range(3), 16, seed=3)[0]):
        put_file(f"more_photos/{number}.png", encoded(image))
    whole = nearest_colour(size=16, features=64)
    body = framework.StoredNetwork(keras.Model(whole.input, whole.get_layer("pool").output), has_head=False)
    internal.write_keras_file(body.model, body.facts(), "backbone.keras")
    local = {"init_from": stored(whole, "small.keras"), "teacher.sources": "backbone.keras"}
    local |= {"teacher.image_size": "nearest", "dataset.image_size": 16}
    table = follow("docs/tutorial_photos.md", [f"--config.{key}={value}" for key, value in local.items()])
    assert "| student.onnx |" in table and "| the teacher of runs/student |" in table


def test_the_page_on_python(capsys):
    exec(re.search(r"```python\n(.*?)```", (ROOT / "docs" / "python.md").read_text(), re.DOTALL)[1], {})
    assert float(capsys.readouterr().out) > 0.9
