"""Quantising as much of a network as its accuracy allows."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence

import numpy as np

from framework import UNLABELLED, InputError, log, progress

from .examples import Examples, Sample, in_batches
from .formats import Format, Operation

# A deeper network's neighbouring layers are judged together, since each trial is a quantisation.
MAX_TRIALS, TRIAL_IMAGES = 64, 32
# Of the weights. With more of them in float, the file is no longer much smaller.
MAX_FLOAT_SHARE = 0.5
# The search aims below the limit, so that the check on other images does not fail by chance.
AIM = 0.8
# Standard errors, for one-sided bounds of 95%.
CONFIDENCE = 1.645
REMEDY = "Export it with --int8_weights or in float, try the other format, or raise --max_drop."

Layer = Sequence[Operation]
# From the names of the operations that stay in float to the file.
Quantiser = Callable[[Collection[str]], bytes]


def quantised(network: Format, examples: Examples, max_drop: float, weights_only: bool = False) -> tuple[bytes, float]:
    """The file, and the share of its weights that are in float. `max_drop` is in points of accuracy.

    Training images choose the layers that stay in float, by the logits' error. Other images then judge the file once.
    """
    with network.converting():
        if weights_only:
            layers, quantise = _layers(network.kernels()), network.with_int8_weights
        else:
            log.info("Calibrating on %d training images.", len(examples.calibration))
            layers, quantise = _layers(network.calibrate(examples.calibration)), network.in_int8
    images = examples.choosing.images
    expected = in_batches(network.run(network.data), images)
    _refuse_chance(examples, expected)
    for in_float in _candidates(network, quantise, layers, images[:TRIAL_IMAGES]):
        data, share = _made(network, quantise, in_float), _share(in_float, layers)
        error = logit_error(expected, in_batches(network.run(data), images))
        form = f"{len(in_float)} of {len(layers)} layers in float, or {share:.1%} of the weights"
        log.info("With %s, the logits' error is %.2f%% of their variance.", form, error)
        if error <= AIM * max_drop:
            break
    _judge(network, data, examples, max_drop)
    return data, share


def logit_error(expected: np.ndarray, found: np.ndarray) -> float:
    """The variance of the error in percent of the logits' own. It costs about half as many points of accuracy.

    Unlike accuracy, it is much the same on the images that a network has memorised as on new ones.
    """
    error = 100 * np.var(found - expected, 1).mean() / max(np.var(expected, 1).mean(), 1e-30)
    return float(np.nan_to_num(error, nan=np.inf))


def _judge(network: Format, data: bytes, examples: Examples, max_drop: float) -> None:
    """A drop in accuracy that is surely under or over the limit decides. Otherwise the logits' error does."""
    sample = examples.judging
    expected, found = (in_batches(network.run(each), sample.images) for each in (network.data, data))
    error, is_labelled = logit_error(expected, found), sample.labels != UNLABELLED
    if sample.are_unseen and is_labelled.any():
        was_right, is_right = ((examples.top_classes(each) == sample.labels)[is_labelled] for each in (expected, found))
        drop = 100 * (was_right.mean() - is_right.mean())
        # The 3 stands for the changes that a sample of this size may have missed.
        noise = 100 * CONFIDENCE * math.sqrt(np.sum(was_right != is_right) + 3) / len(is_right)
        scores = 100 * is_right.mean(), 100 * was_right.mean(), sample.title, drop, noise
        log.info("It scores %.2f%% against %.2f%% in float on %s: a drop of %.2f ± %.2f points.", *scores)
        if drop - noise > max_drop:
            raise InputError(f"it loses {drop:.2f} points on {sample.title}, and --max_drop is {max_drop:g}. {REMEDY}")
        if drop + noise <= max_drop:
            return
        log.info("Those are too few to decide, so the file is checked by how much quantising changes its logits.")
    else:
        log.info("Without unseen validation images, the file is checked by how much quantising changes its logits.")
    log.info("On %s, the logits' error is %.2f%% of their variance. The limit is %g%%.", sample.title, error, max_drop)
    if min(error, 100) > max_drop:
        raise InputError(
            f"the logits' error is {error:.2f}% of their variance on {sample.title}, also with the most sensitive "
            f"layers in float, and --max_drop={max_drop:g} allows {max_drop:g}%. {REMEDY}"
        )


def _refuse_chance(examples: Examples, logits: np.ndarray) -> None:
    sample: Sample = examples.choosing
    is_right = (examples.top_classes(logits) == sample.labels)[sample.labels != UNLABELLED]
    if len(is_right) >= 20 and is_right.mean() < 1 / examples.dataset.classes + 0.05:
        raise InputError(
            f"in float the network is near chance on {sample.title}, so int8 cannot be checked. It gets RGB pixels "
            "from 0 to 255, and must normalise them itself."
        )


def _layers(operations: Sequence[Operation]) -> list[Layer]:
    """Each operation with a kernel, and those that follow it."""
    starts = [0, *[place for place, each in enumerate(operations) if each.weights][1:]]
    starts = [each[0] for each in np.array_split(starts, min(len(starts), MAX_TRIALS))]
    return [operations[start:end] for start, end in zip(starts, [*starts[1:], None], strict=True)]


def _candidates(network: Format, quantise: Quantiser, layers: list[Layer], images: np.ndarray) -> Iterator[list[Layer]]:
    """The layers to keep in float: at first none, and then ever more of the most sensitive."""
    yield []
    expected, errors = in_batches(network.run(network.data), images), []
    with progress("finding the layers that int8 hurts", len(layers), "layers") as advance:
        for layer in layers:
            alone = _made(network, quantise, [each for each in layers if each is not layer])
            errors.append(logit_error(expected, in_batches(network.run(alone), images)))
            advance(1)
    affordable: list[Layer] = []
    for place in np.argsort(np.negative(errors), kind="stable"):
        if _share([*affordable, layers[place]], layers) <= MAX_FLOAT_SHARE:
            affordable.append(layers[place])
    count = 0
    while count < len(affordable):
        count += max(count // 4, 1)
        yield affordable[:count]


def _share(some: Sequence[Layer], layers: Sequence[Layer]) -> float:
    own, total = (sum(operation.weights for layer in each for operation in layer) for each in (some, layers))
    return own / max(total, 1)


def _made(network: Format, quantise: Quantiser, in_float: Sequence[Layer]) -> bytes:
    with network.converting():
        return quantise([operation.name for layer in in_float for operation in layer])
