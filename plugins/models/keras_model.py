import inspect
from pathlib import Path

import keras

from framework import Dataset, InputError, load_network, register
from framework.internal import suggest

from ._layers import normalised_input


@register("model", "keras")
def keras_model(dataset: Dataset, *, application: str = "", path: Path | None = None) -> keras.Model:
    """An architecture of keras.applications with random weights, or a .keras file with its own.

    The file must take pixels from 0 to 255. Its frozen layers stay frozen, and its regularisation losses count.
    """
    if bool(application) == bool(path):
        raise InputError("the model keras needs one of model.application and model.path. Set exactly one.")
    if path:
        return load_network(path)
    builders = {name: value for name, value in vars(keras.applications).items() if inspect.isfunction(value)}
    name = next((name for name in builders if name.lower() == application.lower()), None)
    if name is None:
        raise InputError(f"model.application: Keras has no '{application}'. {suggest(application, builders)}")
    pixels, normalised = normalised_input(dataset)
    # Some normalise pixels themselves: most of those can be told not to, and the first EfficientNets cannot.
    switch = {"include_preprocessing": False}.items()
    options = {key: value for key, value in switch if key in inspect.signature(builders[name]).parameters}
    try:
        body = builders[name](
            weights=None,
            input_tensor=pixels if name.startswith("EfficientNetB") else normalised,
            input_shape=dataset.image_shape,
            classes=dataset.classes,
            classifier_activation=None,
            **options,
        )
    except ValueError as error:
        raise InputError(f"{name} cannot take images of shape {dataset.image_shape}. {error}") from None
    return keras.Model(pixels, body.outputs[0], name=body.name)
