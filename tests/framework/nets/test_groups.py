"""Groups of channels, and cutting them. Stock Keras, running the model that was cut, is the oracle."""

from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import framework
from framework import Network, internal
from framework.pruning.cutting import shapes_digest, with_channels
from framework.pruning.groups import Groups
from framework.pruning.trials import Trials
from tests.support import refused

SHAPE = (8, 8, 3)
IMAGES = np.random.default_rng(0).uniform(0, 255, (6, *SHAPE)).astype(np.float32)


def random_block(x, random):
    def conv(y, filters=None, **options):
        return layers.Conv2D(
            filters or int(random.integers(2, 7)), int(random.choice([1, 3])), padding="same", **options
        )(y)

    def nested(sequential):
        if sequential:
            return keras.Sequential([layers.BatchNormalization(), layers.Conv2D(4, 1), layers.ReLU()])(x)
        given = keras.Input(x.shape[1:])
        return keras.Model(given, layers.Add()([given, conv(given, channels)]))(x)

    def excited():
        pooled = layers.Reshape((1, 1, channels))(layers.GlobalAveragePooling2D()(x))
        return layers.Multiply()([x, conv(conv(pooled, activation="relu"), channels, activation="sigmoid")])

    def shared():
        layer = layers.Conv2D(channels, 1)
        return layer(layer(x))

    channels = x.shape[-1]
    blocks = [
        lambda: layers.ReLU()(layers.BatchNormalization()(conv(x, use_bias=False))),
        lambda: layers.Add()([x, conv(conv(x, activation="gelu"), channels)]),
        lambda: keras.ops.relu(x + 0.5 * conv(x, channels)),
        lambda: layers.Concatenate()([x, conv(x), x]),
        lambda: layers.Add()([layers.Concatenate()([conv(x, 2), conv(x, 3)]), conv(x, 5)]),
        lambda: layers.Add()([layers.Concatenate()([conv(x, 2), conv(x, 3)]) for _ in range(2)]),
        lambda: layers.BatchNormalization()(layers.DepthwiseConv2D(3, 1, "same", int(random.integers(1, 3)))(x)),
        lambda: layers.SeparableConv2D(5, 3, padding="same", depth_multiplier=2)(x),
        lambda: layers.MaxPooling2D(2, 1)(layers.ZeroPadding2D(((0, 1), (0, 1)))(layers.Dropout(0.5)(x))),
        lambda: layers.PReLU(keras.initializers.RandomNormal(), shared_axes=[1, 2])(x),
        lambda: layers.Multiply()([x, conv(x, 1, activation="sigmoid")]),
        lambda: nested(random.random() < 0.5),
        excited,
        lambda: x * keras.ops.mean(x, axis=(1, 2), keepdims=True),
        lambda: conv(x, 3, bias_initializer=keras.initializers.Constant([1.0, 2.0, 3.0])),
        # A cut cannot pass these.
        lambda: layers.LayerNormalization()(x),
        lambda: conv(x, activation="softmax"),
        lambda: conv(conv(x, 4), 4, groups=2),
        lambda: keras.ops.flip(x, -1),
        shared,
    ]
    return blocks[random.integers(len(blocks))]()


def random_model(seed):
    random = np.random.default_rng(seed)
    keras.utils.set_random_seed(seed)
    pixels = keras.Input(SHAPE)
    x = layers.Conv2D(4, 3)(layers.Rescaling(1 / 64, -2)(layers.RandomFlip()(pixels)))
    for _ in range(5):
        x = random_block(x, random)
    x = (layers.Flatten if seed % 2 else layers.GlobalMaxPooling2D)()(layers.Conv2D(5, 1)(x))
    model = keras.Model(pixels, layers.Dense(3)(layers.ReLU()(layers.BatchNormalization()(layers.Dense(6)(x)))))
    for variable in model.weights:
        if len(variable.shape) == 1:
            variable.assign(random.uniform(0.5, 1.5, variable.shape))
    return model


def random_masks(groups, seed):
    random = np.random.default_rng(seed)
    return {
        name: random.permutation(group.channels) < random.integers(1, group.channels + 1)
        for name, group in groups.all.items()
    }


def with_batch_statistics(model):
    """Only batch norm runs as in training."""
    call = layers.BatchNormalization.call

    def learning(self, inputs, training=None, mask=None):
        return call(self, inputs, training=True)

    with mock.patch.object(layers.BatchNormalization, "call", learning):
        return model(IMAGES, training=False)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(24))
def test_the_cut_network_computes_what_the_masked_one_does(seed):
    model, rescale = random_model(seed), seed % 3 > 0
    groups = Groups(model, SHAPE)
    kept, whole = random_masks(groups, seed), model.get_weights()
    trials, cut = Trials(groups, rescale, xla=False), with_channels(groups, kept, rescale)
    assert Network(cut).count_macs(SHAPE) == groups.macs(kept) < groups.macs(groups.whole())

    model.set_weights([groups.masked(*each, kept, rescale) for each in enumerate(whole)])
    np.testing.assert_allclose(cut(IMAGES, training=False), model(IMAGES, training=False), atol=1e-4, rtol=1e-4)
    model.set_weights(whole)

    # As a search gets there: one group after another, and the last as a trial.
    *adopted, last = np.random.default_rng(seed).permutation(list(kept)).tolist()
    so_far = groups.whole()
    for name in adopted:
        so_far[name] = kept[name]
        trials.adopt(name, so_far)
    (tried,) = trials.logits(tf.constant(IMAGES), [(last, kept)])
    np.testing.assert_allclose(tried, with_batch_statistics(cut), atol=1e-4, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "count", "uses"),
    [
        ({"name": "resnet", "depth": 14}, 9, {"conv": 3, "BasicBlock1.0_conv3": 3, "BasicBlock2.1_conv1": 1}),
        ({"name": "resnet", "depth": 50, "width": 0.0625, "style": "pytorch", "stem": "7x7"}, 37, {"conv": 1}),
        ({"name": "wide_resnet", "depth": 10, "width": 1, "dropout": 0.3}, 6, {"stem": 2}),
        ({"name": "vgg"}, 5, {"block4.0_conv": 1}),
        ({"name": "mobilenet_v2"}, 26, {"block1.0_project_conv": 2, "block1.0_expand_conv": 1}),
    ],
    ids=lambda value: value["name"] if isinstance(value, dict) and "name" in value else "",
)
def test_every_layer_of_the_shipped_families_can_be_cut_and_a_student_takes_the_widths(model, count, uses):
    config = {"dataset": "digits", "model": model}
    experiment = framework.Experiment(config)
    groups = Groups(experiment.student.model, (8, 8, 1))
    assert len(groups.all) == count and not groups.uncut_layers
    assert {name: groups.all[name].uses for name in uses} == uses
    cut = with_channels(groups, random_masks(groups, 0))
    whole = shapes_digest([each.shape for each in experiment.student.model.weights])
    internal.write_keras_file(cut, framework.StoredNetwork(cut, cut_from=whole).facts(), "cut.keras")
    student = experiment.replace(init_from="cut.keras").student
    assert student.parameters < 0.7 * experiment.student.parameters
    np.testing.assert_array_equal(student.model(IMAGES[..., :1]), cut(IMAGES[..., :1]))


@pytest.mark.slow
def test_a_pruned_network_fills_only_a_model_of_the_width_that_it_had():
    config = {"dataset": "digits", "model": {"name": "mobilenet_v2", "width": 0.25}}
    groups = Groups(framework.Experiment(config).student.model, (8, 8, 1))
    with_channels(groups, random_masks(groups, 0)).save("narrow.keras")
    with refused("init_from", "model.name=pretrained"):
        _ = framework.Experiment(config | {"model": "mobilenet_v2", "init_from": "narrow.keras"}).student


def test_layers_that_a_cut_cannot_pass_are_named_and_their_neighbours_are_still_cut():
    stack = [layers.Conv2D(4, 1, name=name) for name in ("free", "held", "also_free")]
    stack[2:2] = [layers.LayerNormalization(name="norm")]
    model = keras.Sequential(
        [keras.Input(SHAPE), layers.Rescaling([1, 2, 3]), *stack, layers.Flatten(), layers.Dense(3)]
    )
    groups = Groups(model, SHAPE)
    assert list(groups.all) == ["free", "also_free"] and groups.uncut_layers == ["norm (LayerNormalization)"]


def test_importance_is_the_slope_of_the_score_in_a_channels_scale():
    keras.utils.set_random_seed(0)
    reader = layers.Conv2D(3, 3)
    stack = [layers.Conv2D(4, 3, name="maker"), layers.BatchNormalization(), layers.Activation("tanh"), reader]
    model = keras.Sequential([keras.Input(SHAPE), *stack, layers.GlobalAveragePooling2D()])
    slopes, kernel = np.random.default_rng(1).normal(size=(6, 3)), reader.kernel.numpy()
    importance = Trials(Groups(model, SHAPE), False, False).importance(tf.constant(IMAGES), slopes)["maker"]
    # The logits are linear in each channel's scale, so taking it away gives the slope exactly.
    whole, expected = np.sum(with_batch_statistics(model) * slopes), []
    for channel in range(4):
        reader.kernel.assign(kernel * (np.arange(4) != channel)[:, None])
        expected.append(abs(whole - np.sum(with_batch_statistics(model) * slopes)))
    np.testing.assert_allclose(importance, expected, atol=1e-5)
