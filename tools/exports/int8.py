"""Quantising as much of a network as its accuracy allows."""

from collections.abc import Iterator, Sequence

import numpy as np

from framework import UNLABELLED, InputError, log, progress

from .examples import Examples, in_batches
from .formats import Format, Operation

# A deeper network's neighbouring layers are judged together, since each trial is a quantisation.
MAX_TRIALS, TRIAL_IMAGES = 64, 32
# Of the weights. With more of them in float, the file is no longer much smaller.
MAX_FLOAT_SHARE = 0.5

Layer = Sequence[Operation]


def quantised(network: Format, examples: Examples, max_drop: float) -> tuple[bytes, float]:
    """The file, and the share of its weights that are in float. `max_drop` is in points of accuracy."""
    title, images, labels = examples.judging
    whole = examples.top_classes(in_batches(network.run(network.data), images))
    is_labelled = labels != UNLABELLED
    if is_labelled.sum() >= 20 and np.mean((whole == labels)[is_labelled]) < 1 / examples.dataset.classes + 0.05:
        raise InputError(
            f"in float the network is near chance on {title}, so int8 cannot be checked. It gets RGB pixels from 0 to "
            "255, and must normalise them itself."
        )
    # An image without a label counts as right if it gets the float network's class.
    labels = np.where(labels == UNLABELLED, whole, labels)
    calibration, drops = examples.calibration, []
    log.info("Calibrating on %d training images.", len(calibration))
    with network.converting():
        layers = _layers(network.calibrate(calibration))
    log.info("In float it scores %.2f%% on %s.", 100 * np.mean(whole == labels), title)
    for in_float in _candidates(network, layers, calibration[:TRIAL_IMAGES]):
        data, share = _in_int8(network, in_float), _share(in_float, layers)
        found = examples.top_classes(in_batches(network.run(data), images))
        drops.append(100 * (np.sum(whole == labels) - np.sum(found == labels)) / len(labels))
        form = f"With {len(in_float)} of {len(layers)} layers in float, or {share:.1%} of the weights,"
        log.info("%s it scores %.2f%%.", form if in_float else "In int8", 100 * np.mean(found == labels))
        if drops[-1] <= max_drop:
            return data, share
    raise InputError(
        f"in int8 the network loses {min(drops):.2f} points on {title}, also with its most sensitive layers in float, "
        f"and --max_drop is {max_drop:g}. Export it without --int8, try the other format, raise --max_drop, or train a "
        "student with plain ReLUs, such as a ResNet."
    )


def _layers(operations: Sequence[Operation]) -> list[Layer]:
    """Each operation with a kernel, and those that follow it."""
    starts = [0, *[place for place, each in enumerate(operations) if each.weights][1:]]
    starts = [each[0] for each in np.array_split(starts, min(len(starts), MAX_TRIALS))]
    return [operations[start:end] for start, end in zip(starts, [*starts[1:], None], strict=True)]


def _candidates(network: Format, layers: list[Layer], images: np.ndarray) -> Iterator[list[Layer]]:
    """The layers to keep in float: at first none, and then ever more of the most sensitive."""
    yield []
    expected, errors = in_batches(network.run(network.data), images), []
    with progress("finding the layers that int8 hurts", len(layers), "layers") as advance:
        for layer in layers:
            alone = _in_int8(network, [each for each in layers if each is not layer])
            errors.append(np.mean((in_batches(network.run(alone), images) - expected) ** 2))
            advance(1)
    affordable: list[Layer] = []
    for place in np.argsort(-np.nan_to_num(errors, nan=np.inf), kind="stable"):
        if _share([*affordable, layers[place]], layers) <= MAX_FLOAT_SHARE:
            affordable.append(layers[place])
    count = 0
    while count < len(affordable):
        count += max(count // 4, 1)
        yield affordable[:count]


def _share(some: Sequence[Layer], layers: Sequence[Layer]) -> float:
    own, total = (sum(operation.weights for layer in each for operation in layer) for each in (some, layers))
    return own / max(total, 1)


def _in_int8(network: Format, in_float: Sequence[Layer]) -> bytes:
    with network.converting():
        return network.in_int8([operation.name for layer in in_float for operation in layer])
