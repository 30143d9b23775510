"""A user's model, with two stages."""

import keras

from framework import register


@register("model")
def small(dataset, *, width=4):
    pixels = keras.Input(dataset.image_shape)
    x = keras.layers.Rescaling(1 / 64, -2)(pixels)
    for stage in (1, 2):
        x = keras.layers.Conv2D(width, 3, padding="same", use_bias=False)(x)
        x = keras.layers.Activation("tanh", name=f"stage{stage}")(keras.layers.BatchNormalization(momentum=0.9)(x))
    return keras.Model(pixels, keras.layers.Dense(dataset.classes)(keras.layers.Flatten()(x)))
