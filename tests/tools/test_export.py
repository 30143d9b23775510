import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import framework
from tests.support import DATA, REFERENCE, command, refused, small

LOADER = """
import json, sys
sys.modules["framework"] = sys.modules["plugins"] = None
import keras, numpy, tensorflow
images = numpy.load(sys.argv[1])["x_test"].astype("float32")
saved = tensorflow.saved_model.load("saved")
numpy.savez("logits", best=keras.saving.load_model("best.keras")(images), last=saved.serve(images),
            ema=keras.saving.load_model("run/model.keras")(images), names=saved.class_names().numpy().astype(str))
"""


def test_exports_load_without_the_package_and_score_as_reported():
    schedule = {"name": "constant", "learning_rate": 0.3}
    summary = framework.train(small(epochs=12, ema_decay=0.5, schedule=schedule, precision="bfloat16"), "run")
    assert summary["best"]["step"] < summary["steps"]
    command("--workdir=run", "--output=best.keras", "--weights=best", module="tools.export")
    command("--workdir=run", "--output=saved", "--weights=last", module="tools.export")
    assert "exists" in command("--workdir=run", "--output=run", "--overwrite", module="tools.export", status=2).stderr
    subprocess.run([sys.executable, "-c", LOADER, REFERENCE / "data.npz"], check=True, capture_output=True)

    loaded = np.load("logits.npz")
    losses = {"best": summary["best"]["loss"], "last": summary["final"]["raw_loss"], "ema": summary["final"]["loss"]}
    for which, loss in losses.items():
        expected = framework.load_network("run", which)(DATA["x_test"].astype("float32"))
        np.testing.assert_allclose(loaded[which], expected, atol=1e-4)
        measured = tf.nn.sparse_softmax_cross_entropy_with_logits(DATA["y_test"], loaded[which])
        assert np.mean(measured) == pytest.approx(loss, abs=1e-4)
    assert loaded["names"].tolist() == json.loads(Path("best.classes.json").read_text()) == list("0123456789")


def test_weights_that_a_run_does_not_have():
    framework.train(small(), "run", stop_at_step=1)
    for which, message in (("ema", "ema_decay"), ("best", "not been evaluated")):
        with refused(message):
            framework.load_network("run", which)
