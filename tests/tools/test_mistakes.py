"""Finding the images that a network gets wrong."""

import base64
import csv
import io
import re
from pathlib import Path

import numpy as np
from PIL import Image

import framework
from tests.known_teachers import NAMES, folders, nearest_colour, stored
from tests.support import tiny, tool


def predictions(*images):
    return list(csv.DictReader(io.StringIO(tool("predict", "teacher.keras", *images, "--top=1"))))


def test_predictions_have_the_label_that_the_folder_gives():
    folders(range(4))
    stored(nearest_colour(range(3)), names=NAMES[:3])
    rows = predictions("images/val")
    assert [row["label"] for row in rows] == [Path(row["file"]).parent.name for row in rows]
    assert {row["label"] for row in rows if row["label"] != row["class_1"]} == {NAMES[3]}
    assert {row["label"] for row in predictions("images/val/owl")} == {"owl"}


def test_predictions_of_loose_images_have_no_label():
    folders(range(3))
    stored(nearest_colour(range(3)), names=NAMES[:3])
    Path("images/val/owl").rename("images/holiday")
    assert "label" not in predictions("images/holiday")[0]


def test_the_page_shows_the_most_confident_mistake_first_and_names_stay_text():
    names = ("<b>zebra", *NAMES[1:])
    data = folders(range(3), names)
    Path("images/val/owl/2.png").rename("images/val/<b>zebra/owl<i>.png")
    start = {"model": "pretrained", "init_from": stored(nearest_colour(range(3)), names=names[:3])}
    still = {"name": "constant", "learning_rate": 0}
    framework.train(tiny(dataset=data, **start, schedule=still, epochs=1, evaluators=["per_class"]), "runs/a")
    tool("report", "runs")
    page = Path("runs/report.html").read_text()
    (picture,) = re.findall(r'src="data:image/png;base64,(.*?)"', page)
    shown, original = Image.open(io.BytesIO(base64.b64decode(picture))), Image.open("images/val/<b>zebra/owl<i>.png")
    np.testing.assert_array_equal(shown, original)
    assert "&lt;b&gt;zebra taken for <b>owl</b>" in page and "<i>" not in page


def test_the_label_is_the_folder_that_training_would_take():
    folders(range(3))
    stored(nearest_colour(range(3)), names=NAMES[:3])
    Path("images/val/owl").rename("images/val/ant/owl")
    Path("images/val/zebra").rename("images/val/unlabelled")
    assert [row["label"] for row in predictions("images/val")] == ["ant"] * 4 + [""] * 2
