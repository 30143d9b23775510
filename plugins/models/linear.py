import keras

from framework import Dataset, register


@register("model")
def linear(dataset: Dataset) -> keras.Model:
    """Softmax regression on pixels / 255, starting from zero."""
    pixels = keras.Input(dataset.image_shape, name="pixels")
    flat = keras.layers.Flatten(name="flat")(keras.layers.Rescaling(1 / 255, name="normalise")(pixels))
    return keras.Model(
        pixels, keras.layers.Dense(dataset.classes, kernel_initializer="zeros", name="fc")(flat), name="linear"
    )
