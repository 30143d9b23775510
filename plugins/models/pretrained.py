import keras

from framework import InputError, log, register
from framework.internal import layers_by_path, matching


@register("model")
def pretrained(initial: keras.Model | None, *, unfreeze: tuple[str, ...] = ()) -> keras.Model:
    """The network of `init_from` itself, whatever its family.

    Layers that were stored frozen stay so, unless a pattern in `unfreeze` matches them.
    """
    if initial is None:
        raise InputError("the model pretrained is the network of init_from, which is not set. Set init_from.")
    layers = layers_by_path(initial)
    if thawed := {path for pattern in unfreeze for path in matching(pattern, list(layers), "model.unfreeze")}:
        # Keras trains nothing within a frozen layer, and hands a new setting down, so the outer layers come first.
        wanted = {
            path: layer.trainable or any(f"{each}/".startswith(f"{path}/") for each in thawed)
            for path, layer in layers.items()
        }
        initial.trainable = True
        for path, layer in layers.items():
            layer.trainable = wanted[path]
    if frozen := [path for path, layer in layers.items() if layer.weights and not layer.trainable]:
        log.info("%d layer(s) of init_from are stored frozen, such as %s. See model.unfreeze.", len(frozen), frozen[0])
    return initial
