"""The Keras side of a conversion, on graphs that tests/torch_models.py has traced. No test here needs PyTorch."""

import json
import re

import keras
import numpy as np
import pytest
import tensorflow as tf

import framework
from framework import internal
from framework.pruning.cutting import with_channels
from framework.pruning.groups import Groups
from plugins.readers._graphs.building import converted
from plugins.readers._layouts import state_dict_of
from tests.known_teachers import draw
from tests.support import REFERENCE, logged, refused, tiny

NAMES = ("mobile", "oddities", "blurred", "swin", "convnext", "dinov2", "standardised")


def traced(name):
    arrays = dict(np.load(REFERENCE / "pytorch" / f"{name}.npz"))
    return json.loads(arrays["graph"].item()), arrays


def stored(name):
    network = converted(*traced(name), name)
    internal.write_keras_file(network.model, network.facts(), f"{name}.keras")
    return f"{name}.keras"


def colours(size=16):
    (images, labels), (test_images, test_labels) = draw(96, range(3), size), draw(24, range(3), size, seed=1)
    np.savez("colours.npz", x_train=images, y_train=labels, x_test=test_images, y_test=test_labels)
    return {"name": "npz", "path": "colours.npz"}


@pytest.mark.parametrize("name", NAMES)
def test_the_saved_model_is_stock_keras_and_computes_what_pytorch_does(name):
    model, arrays = keras.saving.load_model(stored(name), safe_mode=True), traced(name)[1]
    assert all(type(each).__module__.startswith("keras.") for each in model.operations)
    assert not any(isinstance(each, keras.layers.Lambda) for each in model.layers)
    rows = [2, 0, 0, 1, 2]
    np.testing.assert_allclose(model(arrays["pixels"][rows]), arrays["outputs"][rows], atol=2e-5)


@pytest.mark.parametrize("name", NAMES)
def test_in_training_it_has_pytorchs_outputs_gradients_and_statistics(name):
    graph, expected = traced(name)
    network = framework.Network(converted(graph, expected, name).model)
    weights, statistics = (list(map(tf.constant, each.values())) for each in (network.weights(), network.statistics()))
    with tf.GradientTape() as tape:
        tape.watch(weights)
        forward = network([*weights, *statistics], tf.constant(expected["pixels"], tf.float32), training=True)
        total = tf.reduce_sum(forward.logits * np.cos(np.arange(np.size(forward.logits))).reshape(3, -1))
    np.testing.assert_allclose(forward.logits, expected["training_outputs"], atol=1e-4)
    norms = np.sort([np.linalg.norm(tf.convert_to_tensor(each)) for each in tape.gradient(total, weights)])
    np.testing.assert_allclose(norms, expected["gradient_norms"], rtol=2e-3, atol=1e-4)
    means = [each for key, each in zip(network.statistics(), forward.statistics, strict=True) if "moving_mean" in key]
    np.testing.assert_allclose(np.sort(np.concatenate([[], *means])), expected["moving_means"], atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mobile", "swin", "convnext", "standardised"])
def test_ten_steps_of_sgd_follow_pytorchs(name):
    expected = traced(name)[1]
    split = framework.ArraySplit(expected["pixels"].astype(np.uint8), np.arange(3))
    others = framework.ArraySplit(255 - split.read(np.arange(3)), np.arange(3))
    data = framework.Dataset.from_arrays(split, others, class_names=tuple("01234"))
    method = {"optimizer": {"name": "sgd", "momentum": 0.9}, "schedule": {"name": "constant", "learning_rate": 0.01}}
    config = tiny(**method, model="pretrained", init_from=stored(name), epochs=10, batch_size=3, weight_decay=0)
    framework.train(config, "run", dataset=data)
    np.testing.assert_allclose(logged("run"), expected["sgd_losses"], atol=1e-3)


def test_dropout_and_stochastic_depth_are_kept():
    model = framework.load_network(stored("noisy"))
    found = [(each.rate, each.noise_shape) for each in model.layers if isinstance(each, keras.layers.Dropout)]
    whole_images, whole_channels = (None, 1, 1, 1), (None, 1, 1, None)
    assert [rate for rate, _ in found] == pytest.approx([0.1, 0.2, 0.3, 0.4, 0.5, 0.6])
    assert [shape and tuple(shape) for _, shape in found] == [*[whole_images] * 3, whole_channels, None, None]


@pytest.mark.slow
def test_a_model_with_other_randomness_can_teach_but_is_not_fine_tuned():
    with refused("would not train as it does in PyTorch", "Use it as a teacher"):
        framework.check(tiny(model="pretrained", init_from=stored("jittery"), new_head=True, dataset=colours()))
    teacher = {"name": "online", "sources": ["jittery.keras"], "classes": [0, 1, 2], "scan": False}
    assert framework.check(tiny(dataset=colours(), loss="kd", teacher=teacher))["plan"]["steps"] == 12


def test_another_gradient_than_pytorchs_rules_fine_tuning_out():
    graph, arrays = traced("mobile")
    graph["gradient_norms"]["wrapped.fc.weight"] *= 1.2
    assert "fc.weight" in converted(graph, arrays, "mobile").untrainable


@pytest.mark.parametrize("name", [*NAMES, "noisy"])
def test_every_weight_goes_back_to_its_place_in_the_state_dict(name):
    network, arrays = framework.load_stored(stored(name)), traced(name)[1]
    original = {key[6:].removeprefix("wrapped."): each for key, each in arrays.items() if key.startswith("state:")}
    state = state_dict_of(network.model, network.original["places"], name)
    assert {key for key in original.keys() - state.keys() if not key.endswith("num_batches_tracked")} <= {"blur"}
    for key, array in state.items():
        np.testing.assert_array_equal(array, original[key], key)


def test_a_pruned_network_cannot_go_back():
    network = framework.load_stored(stored("mobile"))
    groups = Groups(network.model, (16, 16, 3))
    cut = with_channels(groups, {key: np.arange(len(mask)) % 2 == 0 for key, mask in groups.whole().items()})
    with refused("cannot go back to PyTorch"):
        state_dict_of(cut, network.original["places"], "cut")


@pytest.mark.parametrize(
    ("name", "expected", "block"),
    [
        ("mobile", {"stem": (16, 16, 8), "stage1": (8, 8, 8), "stage2": (4, 4, 12), "pool": (12,)}, "blocks.1"),
        ("swin", {"stem": (8, 8, 8), "stage1": (8, 8, 8), "stage2": (4, 4, 16), "pool": (16,)}, "layers.1.blocks.0"),
        ("dinov2", {"stem": (17, 8), **{f"stage{n}": (17, 8) for n in (1, 2, 3)}, "pool": (8,)}, "encoder.layer.1"),
    ],
)
def test_features_have_the_usual_names_and_their_channels_last(name, expected, block):
    stored = converted(*traced(name), name)
    model = stored.model
    usual = [each for each in model.layers if re.fullmatch(r"stem|stage\d|pool", each.name)]
    assert {each.name: each.output.shape[1:] for each in usual} == expected
    assert model.get_layer(block).output.shape[1:] == expected["stage2"]
    assert stored.has_head == (name != "dinov2")


def test_free_weights_are_vectors_and_so_are_spared_the_weight_decay():
    weights = framework.Network(converted(*traced("dinov2"), "dinov2").model).weights()
    assert all((array.ndim > 1) == name.endswith("/kernel") for name, array in weights.items())
    assert any("cls_token" in name for name in weights)


def test_an_unknown_operation_is_refused_by_name():
    with refused("spectral uses the operation cumsum", "make_bank"):
        converted(*traced("spectral"), "spectral")
    graph, arrays = traced("oddities")
    next(node for node in graph["nodes"] if node["op"] == "convolution")["arguments"]["transposed"] = True
    with refused("convolution, in first", "transposed"):
        converted(graph, arrays, "oddities")


@pytest.mark.parametrize("wrong", [1.001, np.nan])
def test_other_outputs_than_pytorchs_are_refused(wrong):
    graph, arrays = traced("mobile")
    arrays["outputs"][-1] *= wrong
    with refused("differ from PyTorch's"):
        converted(graph, arrays, "mobile")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "size", "changes"),
    [
        ("mobile", 24, {}),
        ("oddities", 16, {}),
        ("swin", 16, {"precision": "bfloat16", "epochs": 24}),
        ("dinov2", 16, {"xla": "on", "optimizer": "sam", "micro_batch_size": 8}),
    ],
)
def test_it_is_fine_tuned_with_a_new_head(name, size, changes):
    start = {"model": "pretrained", "init_from": stored(name), "new_head": True, "dataset": colours(size)}
    rate = {"optimizer": "adamw", "schedule": {"name": "cosine", "learning_rate": 0.01}}
    summary = framework.train(tiny(**start, epochs=8) | rate | changes, "run")
    assert summary["final"]["accuracy"] == 1
    test = np.load("colours.npz")
    assert (np.argmax(keras.saving.load_model("run/model.keras")(test["x_test"]), 1) == test["y_test"]).all()


@pytest.mark.parametrize("name", ["blurred", "dinov2"])
def test_what_would_compute_something_else_at_another_size_is_refused_there(name):
    with refused("(16, 16, 3)", "dataset.image_size"):
        _ = framework.Experiment(tiny(init_from=stored(name), new_head=True, dataset=colours(28))).initial
    with refused("train_size"):
        start = {"model": "pretrained", "init_from": f"{name}.keras", "new_head": name == "dinov2"}
        _ = framework.Experiment(tiny(**start, dataset=colours() | {"classes": 5}, train_size=28)).student


def test_a_batch_norm_of_the_logits_is_no_sign_of_a_missing_head():
    assert converted(*traced("blurred"), "blurred").has_head


@pytest.mark.slow
def test_a_feature_loss_reads_a_converted_teacher_and_a_converted_student():
    teacher = {"name": "online", "sources": [stored("dinov2")]}
    start = {"model": "pretrained", "init_from": stored("convnext"), "new_head": True, "dataset": colours()}
    framework.train(tiny(**start, teacher=teacher, loss={"name": "rkd", "group_size": 8}, optimizer="adamw"), "run")
    assert len(logged("run")) == 12 and min(logged("run", key="distance")) > 0


@pytest.mark.parametrize(("name", "share"), [("mobile", 0.5), ("convnext", 0.7)])
def test_a_convolutional_family_is_cut_to_what_its_masked_weights_compute(name, share):
    model, pixels = framework.load_network(stored(name)), traced(name)[1]["pixels"]
    groups = Groups(model, (16, 16, 3))
    kept = {key: np.arange(len(mask)) % 2 == 0 for key, mask in groups.whole().items()}
    cut = with_channels(groups, kept)
    assert framework.Network(cut).count_macs((16, 16, 3)) == groups.macs(kept) < share * groups.macs(groups.whole())
    model.set_weights([groups.masked(place, array, kept, False) for place, array in enumerate(model.get_weights())])
    np.testing.assert_allclose(cut(pixels), model(pixels), atol=1e-5)
