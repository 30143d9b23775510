"""A user's plugins: a network that is quick to trace yet has batch norm and dropout, and a schedule that can stall."""

import os
import time
from pathlib import Path

import keras

from framework import register


@register("model")
def small_net(dataset, *, width: int = 4, dropout: float = 0.3):
    pixels = keras.Input(dataset.image_shape)
    x = keras.layers.Conv2D(width, 3, padding="same", use_bias=False)(keras.layers.Rescaling(1 / 64, -2)(pixels))
    x = keras.layers.Activation("tanh", name="stage1")(keras.layers.BatchNormalization(momentum=0.9)(x))
    x = keras.layers.Flatten()(keras.layers.Dropout(dropout)(x))
    return keras.Model(pixels, keras.layers.Dense(dataset.classes)(x))


@register("schedule")
def stalling(*, drop_at: int = 6):
    """Waits before step STALL_AT while the file `stalled` exists, so that a test can act at a known place."""

    def rate(step):
        if str(step) == os.environ.get("STALL_AT"):
            Path("stalled").touch()
            while Path("stalled").exists():
                time.sleep(0.02)
        return 0.05 if step < drop_at else 0.005

    return rate
