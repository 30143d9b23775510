"""A PyTorch module as a graph of plain data, with what the module itself computes to hold a conversion against."""

import contextlib
import copy
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from .errors import RefusalError
from .flattening import Flat, flattened, name_of
from .networks import Network, refusing, with_one_output
from .randomness import is_random, without_noise

RESIZINGS = ("upsample_bilinear2d", "upsample_bicubic2d", "_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa")
# PyTorch breaks every other operation down into its core set. These are whole layers or functions in Keras too.
WHOLE = (
    *("linear", "matmul", "scaled_dot_product_attention", "roll", "silu", "hardswish", "hardsigmoid", "mish"),
    *("softplus", "elu", "gelu", "leaky_relu", "hardtanh", "squeeze", "stack", "adaptive_avg_pool2d"),
    *("prelu", "detach", "dropout", "feature_dropout", "bernoulli", *RESIZINGS),
)
REFERENCE_IMAGES = 3


def trace(network: Network, operations: Collection[str]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The graph and its arrays. Among those are some `pixels`, and the `outputs` of the module itself for them."""
    pixels, operations = _pictures(network.size, len(network.mean)), {*operations, *RESIZINGS}
    images = network.normalised(pixels)
    network = with_one_output(network, images)
    with torch.no_grad():
        outputs = network.module.eval()(images)
    flat, fault = _as_in_training(network.module, images, outputs, operations), ""
    if flat is None:
        with refusing("cannot be traced by torch.export"):
            flat = flattened(_exported(network.module.eval(), images), images[:1], operations)
        fault = "its forward() does something else in training than dropout, stochastic depth and batch norm"
    graph = {key: value for key, value in network._asdict().items() if key != "module"}
    graph |= {"nodes": flat.nodes, "fault": fault, "gradient_norms": _gradient_norms(network.module, images)}
    return graph, flat.arrays | _at_other_sizes(network) | {"pixels": pixels, "outputs": outputs.numpy()}


def _exported(module: nn.Module, images: torch.Tensor) -> Any:
    program = torch.export.export(module, (images,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},), strict=False)
    table = torch.export.default_decompositions()
    program = program.run_decompositions({op: table[op] for op in table if name_of(op) not in WHOLE})
    without_noise(program.graph)
    return program


def _as_in_training(
    module: nn.Module, images: torch.Tensor, outputs: torch.Tensor, operations: Collection[str]
) -> Flat | None:
    """The graph with its dropout, if that is all in which it differs from evaluation's. Keras' batch norm has both."""
    _set_modes(module, batch_norm=False, others=True)
    try:
        with contextlib.suppress(RefusalError), refusing(""):
            flat = flattened(_exported(module, images), images[:1], operations)
            is_same = (flat.output - outputs[:1]).abs().max() <= 1e-4 * outputs.abs().max()
            return flat if is_same and not any(map(is_random, flat.used)) else None
        return None
    finally:
        module.eval()


def _set_modes(module: nn.Module, batch_norm: bool, others: bool) -> None:
    for layer in module.modules():
        layer.training = batch_norm if isinstance(layer, nn.modules.batchnorm._BatchNorm) else others


def _gradient_norms(module: nn.Module, images: torch.Tensor) -> dict[str, float]:
    """For each weight, with batch statistics and without dropout. The function is the sum of cos(i) * output i."""
    buffers = copy.deepcopy(dict(module.named_buffers()))
    weights = {key: each.detach().requires_grad_() for key, each in module.named_parameters()}
    _set_modes(module, batch_norm=True, others=False)
    with refusing("has no gradient"):
        outputs = torch.func.functional_call(module, (weights, buffers), images)
        total = (outputs * torch.arange(outputs.numel()).reshape(outputs.shape).cos()).sum()
        gradients = torch.autograd.grad(total, list(weights.values()), allow_unused=True) if weights else ()
    module.eval()
    return {key: each.norm().item() for key, each in zip(weights, gradients, strict=True) if each is not None}


def _at_other_sizes(network: Network) -> dict[str, np.ndarray]:
    """A trace has its size folded into windows and paddings. At these, every halving is exact, or none is."""
    even, arrays = (max(network.size) // 64 + 1) * 64, dict[str, np.ndarray]()
    for number, side in enumerate((even - 1, even, even + 1)):
        pixels = _pictures((side, side), len(network.mean))[:1]
        try:
            with torch.no_grad():
                outputs = network.module(network.normalised(pixels)).numpy()
        except Exception:  # Any model's code may object, in its own way.
            return {}
        arrays |= {f"pixels/{number}": pixels, f"outputs/{number}": outputs}
    return arrays


def _pictures(size: Sequence[int], channels: int) -> np.ndarray:
    """With detail at every scale, like photos. Plain noise would look alike to most layers."""
    generator, total = torch.Generator().manual_seed(0), torch.zeros(REFERENCE_IMAGES, channels, *size)
    for side in (2, 4, 8, 16, 32, 64, 128):
        noise = torch.randn(REFERENCE_IMAGES, channels, side, side, generator=generator)
        total += nn.functional.interpolate(noise, tuple(size), mode="bilinear") / side**0.5
    return (127.5 + 70 * total).clamp(0, 255).permute(0, 2, 3, 1).byte().numpy()
