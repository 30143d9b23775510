import json
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import framework
from tests.support import DATA, REFERENCE, command, refused, small, tiny
from tools.exports.saved_model import write_saved_model

LOADER = """
import json, sys
sys.modules["framework"] = sys.modules["plugins"] = None
import keras, numpy, tensorflow
images = numpy.load(sys.argv[1])["x_test"].astype("float32")
saved = tensorflow.saved_model.load("saved")
numpy.savez("logits", best=keras.saving.load_model("best.keras")(images), last=saved.serve(images),
            ema=keras.saving.load_model("run/model.keras")(images), names=saved.class_names().numpy().astype(str))
"""


@pytest.mark.slow
def test_exports_load_without_the_package_and_score_as_reported():
    # The last epoch climbs the loss, so it is not the best on any CPU.
    framework.register("schedule", "turning")(lambda: lambda step: 0.05 if step < 20 else -0.2)
    np.savez("data.npz", **DATA, x_val=DATA["x_train"] ^ 1, y_val=DATA["y_train"])
    changes = {"dataset": {"name": "npz", "path": "data.npz"}, "schedule": "turning", "precision": "bfloat16"}
    summary = framework.train(small(epochs=6, ema_decay=0.5, **changes), "run")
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


@pytest.mark.slow
def test_a_subclassed_model_with_layers_in_a_list():
    @keras.saving.register_keras_serializable("tests")
    class Stack(keras.Model):
        def __init__(self, **options):
            super().__init__(**options)
            self.stack = [keras.layers.Flatten(), keras.layers.BatchNormalization(), keras.layers.Dense(10)]

        def call(self, x):
            for layer in self.stack:
                x = layer(x)
            return x

    framework.register("model", "stack")(lambda: Stack())
    framework.train(tiny(model="stack"), "run", stop_at_step=3)
    summary = framework.train(tiny(model="stack"), "run")
    assert summary["weights_sha256"] == framework.train(tiny(model="stack"), "whole")["weights_sha256"]
    write_saved_model(framework.load_stored("run", "last"), Path("saved"))
    saved = tf.saved_model.load("saved")
    losses = tf.nn.sparse_softmax_cross_entropy_with_logits(
        DATA["y_test"], saved.serve(DATA["x_test"].astype("float32"))
    )
    assert np.mean(losses) == pytest.approx(summary["final"]["loss"], abs=1e-4)
