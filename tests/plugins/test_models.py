import pickle
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import framework
from framework import ArraySplit, Dataset
from tests.support import logged, refused, tiny


def blank(size=32, classes=10):
    split = ArraySplit(np.zeros((1, size, size, 3), np.uint8), [0])
    return Dataset.from_arrays(split, split, [str(label) for label in range(classes)])


def student(model, dataset=None, **changes):
    return framework.Experiment(tiny(model=model, **changes), dataset or blank()).student


@pytest.mark.parametrize(
    ("model", "size", "classes", "parameters"),
    [
        ({"name": "resnet", "depth": 20}, 32, 10, 272_474),
        ({"name": "resnet", "depth": 56}, 32, 10, 855_770),
        ({"name": "resnet", "depth": 8, "width": 4, "stem_width": 32}, 32, 100, 1_233_540),
        ({"name": "resnet", "depth": 18}, 64, 1000, 11_689_512),
        ({"name": "resnet", "depth": 50}, 64, 1000, 25_557_032),
        ({"name": "wide_resnet", "dropout": 0.3}, 8, 10, 36_479_194),
        ({"name": "vit"}, 224, 1000, 5_717_416),
        ({"name": "vit", "distillation_token": True}, 224, 1000, 5_910_800),
        ({"name": "keras", "application": "mobilenet"}, 32, 1000, 4_231_976),
    ],
)
def test_published_parameter_counts(model, size, classes, parameters):
    assert student(model, blank(size, classes)).parameters == parameters


def test_macs_and_features():
    network = student({"name": "resnet", "depth": 20})
    stem, first = 1024 * 27 * 16, 6 * 1024 * 9 * 16 * 16
    later = 256 * 32 * (9 * 16 + 16 + 5 * 9 * 32) + 64 * 64 * (9 * 32 + 32 + 5 * 9 * 64)
    assert network.count_macs((32, 32, 3)) == stem + first + later + 640
    assert [network.feature_shape(f"stage{n}") for n in (1, 2, 3)] == [(32, 32, 16), (16, 16, 32), (8, 8, 64)]
    with refused("Did you mean 'stage"):
        network.feature_shape("stage4")


def test_the_seed_decides_the_initial_weights():
    first, again, other = (student({"name": "resnet", "depth": 8}, seed=seed).weights() for seed in (3, 3, 4))
    np.testing.assert_equal(first, again)
    assert not np.array_equal(first["conv/kernel"], other["conv/kernel"])
    assert first["BasicBlock2.0_conv2/kernel"].std() == pytest.approx((2 / 9 / 64) ** 0.5, rel=0.03)
    assert not first["BasicBlock2.0_bn2/gamma"].any()


def test_an_unknown_application():
    with refused("Did you mean 'ResNet50"):
        student({"name": "keras", "application": "ResNet-50"})


def ekg_weights(stages=(16, 32, 64), inner=(16, 32, 64)):
    generator, arrays = np.random.default_rng(0), {"__header__": b"MATLAB", "__globals__": []}

    def unit(block, number, size, inputs, outputs):
        arrays[f"{block}conv{number}/kernel:0"] = generator.normal(0, 0.1, (size, size, inputs, outputs))
        for name in ("gamma", "beta", "moving_mean", "moving_variance"):
            arrays[f"{block}bn{number}/{name}:0"] = generator.uniform(0.1, 1, (1, 1, 1, outputs))

    unit("", "", 3, 3, stages[0])
    for stage, inputs in enumerate([stages[0], *stages[:2]]):
        unit(f"BasicBlock{stage}.0/", 1, 3, inputs, inner[stage])
        unit(f"BasicBlock{stage}.0/", 2, 3, inner[stage], stages[stage])
        if stage:
            unit(f"BasicBlock{stage}.0/", 3, 1, inputs, stages[stage])
    return arrays | {
        "fc/kernel:0": generator.normal(size=(stages[2], 10)),
        "fc/biases:0": generator.normal(size=(1, 10)),
    }


def ekg_logits(arrays, images):
    def unit(x, block, number, stride=1):
        x = tf.nn.conv2d(x, arrays[f"{block}conv{number}/kernel:0"], stride, "SAME").numpy()
        gamma, beta, mean, variance = (
            arrays[f"{block}bn{number}/{name}:0"] for name in ("gamma", "beta", "moving_mean", "moving_variance")
        )
        return (x - mean) / np.sqrt(variance + 1e-5) * gamma + beta

    x = unit((images - [113.9, 123.0, 125.3]) / [66.7, 62.1, 63.0], "", "").clip(0)
    for stage in range(3):
        block, stride = f"BasicBlock{stage}.0/", 2 if stage else 1
        x = (unit(unit(x, block, 1, stride).clip(0), block, 2) + (unit(x, block, 3, 2) if stage else x)).clip(0)
    return x.mean((1, 2)) @ arrays["fc/kernel:0"] + arrays["fc/biases:0"]


@pytest.mark.slow
@pytest.mark.parametrize("widths", [{}, {"stages": (9, 9, 20), "inner": (1, 7, 33)}])
def test_ekg_weights_keep_their_widths_and_normalisation_through_training(widths):
    arrays, labels = ekg_weights(**widths), np.arange(20) % 10
    images = np.random.default_rng(0).integers(0, 256, (20, 32, 32, 3), np.uint8)
    Path("ekg.pkl").write_bytes(pickle.dumps(arrays))
    np.savez("data.npz", x_train=images ^ 1, y_train=labels, x_test=images, y_test=labels)
    config = tiny(
        init_from="ekg.pkl", model={"name": "resnet", "depth": 8}, dataset={"name": "npz", "path": "data.npz"}
    )
    expected = ekg_logits(arrays, images)
    np.testing.assert_allclose(framework.Experiment(config).student.model(images), expected, atol=1e-3, rtol=1e-4)
    losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, expected)
    assert framework.evaluate(config)["loss"] == pytest.approx(np.mean(losses), rel=1e-4)

    framework.train(config, "run", stop_at_step=1)
    final = framework.train(config, "run")["final"]
    assert len(logged("run")) == 2
    assert framework.evaluate(config | {"init_from": "run"})["loss"] == final["loss"]


def test_weights_that_do_not_fit_are_refused():
    arrays = ekg_weights()
    Path("ekg.pkl").write_bytes(pickle.dumps(arrays))
    with refused("resnet8", "resnet20", "depth"):
        student({"name": "resnet"}, init_from="ekg.pkl")
    with refused("100 classes"):
        student({"name": "resnet", "depth": 8}, blank(classes=100), init_from="ekg.pkl")
    Path("cut.pkl").write_bytes(pickle.dumps(arrays)[:-99])
    Path("cut.keras").write_bytes(b"PK")
    del arrays["BasicBlock1.0/bn2/beta:0"]
    Path("lacking.pkl").write_bytes(pickle.dumps(arrays))
    for file, cause in (("cut.pkl", "truncated"), ("cut.keras", "truncated"), ("lacking.pkl", "1.0/bn2/beta:0")):
        with refused(file, cause):
            framework.load_network(file)


@pytest.mark.parametrize(("stored", "width"), [({}, 2), ({"width": 0.5}, 1), ({"width": 2}, 4)])
def test_init_from_never_overrules_a_wider_model(stored, width):
    student({"name": "resnet", "depth": 8} | stored).model.save("stored.keras")
    with refused("init_from", "model.name=pretrained"):
        student({"name": "resnet", "depth": 8, "width": width}, init_from="stored.keras")


@pytest.mark.parametrize("width", [1.5, 2])
def test_a_pruned_network_is_not_taken_for_one_of_a_wider_family(width):
    Path("ekg.pkl").write_bytes(pickle.dumps(ekg_weights(stages=(9, 9, 20), inner=(1, 7, 33))))
    with refused("init_from", "model.name=pretrained"):
        student({"name": "resnet", "depth": 8, "width": width}, init_from="ekg.pkl")


def test_a_pruned_network_keeps_its_widths_under_a_new_head():
    Path("ekg.pkl").write_bytes(pickle.dumps(ekg_weights(stages=(9, 9, 20), inner=(1, 7, 33))))
    tuned = student({"name": "resnet", "depth": 8}, blank(classes=3), init_from="ekg.pkl", new_head=True)
    assert tuned.model.get_layer("fc").kernel.shape == (20, 3)


def test_init_from_never_overrules_a_wider_stem():
    student({"name": "resnet", "depth": 8, "stem_width": 4}).model.save("stored.keras")
    with refused("conv/kernel of shape (3, 3, 3, 4)"):
        student({"name": "resnet", "depth": 8, "stem_width": 8}, init_from="stored.keras")


def test_stochastic_depth_drops_whole_examples_at_its_rate():
    model = keras.Sequential([keras.Input((3, 2)), keras.layers.Dropout(0.25, (None, 1, 1)), keras.layers.Flatten()])
    kept = framework.Network(model)(
        [], tf.ones([4000, 3, 2]), training=True, seeds=tf.constant([[1, 2]])
    ).logits.numpy()
    assert np.all(kept == kept[:, :1]) and np.unique(kept) == pytest.approx([0, 4 / 3])
    assert np.mean(kept == 0) == pytest.approx(0.25, abs=0.02)


@pytest.mark.slow
def test_a_transformer_has_a_peer_and_muon_spares_both_of_its_heads():
    vit = {"name": "vit", "patch": 3, "width": 8, "depth": 1, "heads": 2, "distillation_token": True}
    framework.check(tiny(model=vit, loss="mutual"))
    experiment = framework.Experiment(tiny(model=vit, optimizer="muon"))
    _, velocities = experiment.optimizer.init(list(map(tf.constant, experiment.student.weights().values())))
    assert len(velocities) == 7 and all(each.shape[-1] != 10 for each in velocities)
