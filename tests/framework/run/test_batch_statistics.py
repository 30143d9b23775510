"""Whatever leaves a run has the batch statistics of its own weights."""

from pathlib import Path

import keras
import numpy as np
import pytest

import framework
from tests.known_teachers import arrays, nearest_colour
from tests.support import DATA, saved, tiny

layers = keras.layers


def register(momentum, dropout=0.0):
    def normalised(dataset):
        front = [keras.Input(dataset.image_shape), layers.Rescaling(1 / 64), *[layers.Dropout(dropout)] * bool(dropout)]
        back = [layers.BatchNormalization(momentum=momentum, name="bn"), layers.Flatten(), layers.Dense(10)]
        return keras.Sequential([*front, layers.Conv2D(4, 3, name="conv"), *back])

    framework.register("model")(normalised)
    return tiny(model="normalised", batch_size=64, epochs=3)


def error_of_statistics(model, images=DATA["x_train"]):
    """Against the moments, over all training images, of what reaches the batch norm."""
    maps = keras.Model(model.inputs[0], model.get_layer("conv").output)(images.astype("float32"), training=False)
    stored = model.get_layer("bn").get_weights()[2:]
    return np.abs(np.subtract(stored, [np.mean(maps, (0, 1, 2)), np.var(maps, (0, 1, 2))])).max()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("momentum", "dropout", "changes"),
    [(0.99, 0, {}), (0.0, 0.5, {}), (0.0, 0, {"ema_decay": 0.5}), (0.0, 0, {"estimate_statistics": "on"})],
)
def test_every_way_out_of_a_run(momentum, dropout, changes):
    config = register(momentum, dropout) | changes | {"keep_every_epochs": 1}
    summary = framework.train(config, "run")
    files = [*Path("run/snapshots").iterdir(), *sorted(Path("run/checkpoints").iterdir())[-2:], "run/model.keras"]
    models = [*map(framework.load_network, files), framework.load_network("run", "best")]
    assert len(models) == 7 and max(map(error_of_statistics, models)) < 1e-3
    losses = keras.losses.sparse_categorical_crossentropy(DATA["y_test"], models[-1](DATA["x_test"]), from_logits=True)
    assert summary["final"]["loss"] == pytest.approx(np.mean(losses), abs=1e-4)
    assert framework.evaluate(config, "run")["loss"] == pytest.approx(np.mean(losses), abs=1e-4)

    plain = framework.train(config | {"estimate_statistics": "off"}, "plain")
    assert plain["weights_sha256"] == summary["weights_sha256"]
    assert error_of_statistics(framework.load_network("plain")) > 1e-2


@pytest.mark.slow
def test_moving_averages_serve_once_they_have_caught_up():
    config = register(momentum=0.1) | {"epochs": 4}
    for step, is_estimated in ((2, True), (4, False)):
        framework.train(config, "run", stop_at_step=step)
        assert any(name.startswith("evaluated_") for name in saved("run")) == is_estimated


@pytest.mark.slow
def test_a_frozen_batch_norm_is_estimated_again_after_a_cut_and_not_in_training():
    data, known = arrays(), nearest_colour(features=8)
    pixels = keras.Input((8, 8, 3))
    maps = layers.Conv2D(8, 1, name="conv")(layers.Conv2D(8, 1)(known.get_layer("stage1")(pixels)))
    maps = layers.BatchNormalization(name="bn", trainable=False)(maps)
    keras.Model(pixels, layers.Dense(12)(layers.GlobalAveragePooling2D()(maps))).save("start.keras")
    schedule = {"name": "constant", "learning_rate": 1e-7}
    config = tiny(dataset=data, model="pretrained", init_from="start.keras", schedule=schedule, epochs=1)
    framework.train(config, "tuned")
    assert np.all(framework.load_network("tuned").get_layer("bn").moving_variance.numpy() == 1)
    framework.prune(config | {"pruner": {"name": "l1", "keep": 0.5, "teachers": 0}}, "search")
    cut = framework.load_network("search")
    scale = np.max(cut.get_layer("bn").moving_variance)
    assert scale > 10 and error_of_statistics(cut, np.load(data["path"])["x_train"]) < 1e-3 * scale


@pytest.mark.slow
def test_the_estimate_is_of_the_views_that_the_weights_were_trained_on_under_any_split():
    framework.register("augmentation", "dark")(lambda: framework.Augmentation(lambda images, _: images // 2))
    config = register(momentum=0.99) | {"augmentation": "dark", "micro_batch_size": 32, "epochs": 1}
    for replicas in (1, 2):
        framework.train(config | {"replicas": replicas}, f"run{replicas}")
    one, two = map(framework.load_network, ("run1", "run2"))
    assert error_of_statistics(one, DATA["x_train"] // 2) < 1e-2 < 0.1 < error_of_statistics(one)
    np.testing.assert_allclose(one.get_layer("bn").get_weights(), two.get_layer("bn").get_weights(), atol=1e-6)
