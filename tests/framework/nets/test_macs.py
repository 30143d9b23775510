import keras
import pytest
import tensorflow as tf

import framework
from framework import Network
from tests.known_teachers import arrays
from tests.support import refused, tiny

layers = keras.layers


@pytest.mark.parametrize(
    ("layer", "expected"),
    [
        (lambda: layers.Conv2D(5, 3, 2, "same"), 5 * 4 * 5 * 9 * 4),
        (lambda: layers.Conv2D(5, 3, dilation_rate=2), 5 * 3 * 5 * 9 * 4),
        (lambda: layers.Conv2D(5, 3, padding="same", dilation_rate=4), 9 * 7 * 5 * 9 * 4),
        (lambda: layers.Conv2D(6, 3, groups=2), 7 * 5 * 6 * 9 * 2),
        (lambda: layers.Conv2D(5, 3, data_format="channels_first"), 5 * 2 * 5 * 9 * 9),
        (lambda: layers.DepthwiseConv2D(3, depth_multiplier=2), 7 * 5 * 8 * 9),
        (lambda: layers.DepthwiseConv2D(3, padding="same", dilation_rate=4), 9 * 7 * 4 * 9),
        (lambda: layers.SeparableConv2D(5, 3), 7 * 5 * (4 * 9 + 4 * 5)),
        (lambda: layers.Conv2DTranspose(5, 3, 2), 9 * 7 * 4 * 9 * 5),
        (lambda: layers.Dense(5), 9 * 7 * 4 * 5),
        (lambda: layers.EinsumDense("abcd,cde->abe", (None, 5)), 9 * 7 * 4 * 5),
    ],
)
def test_each_kind_of_layer_against_a_count_by_hand(layer, expected):
    model = keras.Sequential([keras.Input((9, 7, 4)), layer(), layers.Flatten()])
    assert Network(model).count_macs((9, 7, 4)) == expected


@pytest.mark.slow
def test_hidden_multiplications_give_no_figure_and_no_search():
    rows = [layers.Rescaling(1 / 255), layers.Conv2D(8, 1), layers.Reshape((8, 64))]
    model = keras.Sequential([keras.Input((8, 8, 3)), *rows, layers.SimpleRNN(4), layers.Dense(12)])
    model.save("looped.keras")
    config = tiny(dataset=arrays(), model="pretrained", init_from="looped.keras", epochs=1, batch_size=192)
    with refused("cannot be counted"):
        framework.prune(config | {"pruner": "l1"}, "search")
    assert framework.train(config, "run")["macs"] is None
    spectrum = layers.Lambda(lambda x: tf.abs(tf.signal.rfft(x)), output_shape=(8, 8, 2))
    with refused("cannot be counted"):
        Network(keras.Sequential([keras.Input((8, 8, 3)), spectrum])).count_macs((8, 8, 3))
