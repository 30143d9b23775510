"""A PyTorch module as plain data: the operations that depend on the pixels, with all else folded into arrays."""

import contextlib
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.fx import Node

from .errors import RefusalError

# PyTorch breaks every other operation down into its core set. These are whole layers or functions in Keras too.
WHOLE = (
    *("linear", "matmul", "scaled_dot_product_attention", "roll", "silu", "hardswish", "hardsigmoid", "mish"),
    *("softplus", "elu", "gelu", "leaky_relu", "hardtanh", "squeeze", "stack", "adaptive_avg_pool2d"),
    *("prelu", "detach"),
    *("upsample_bilinear2d", "upsample_bicubic2d", "_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa"),
)
REFERENCE_IMAGES = 3


class Network(NamedTuple):
    # From normalised images [n, channels, height, width] to one tensor.
    module: nn.Module
    name: str
    size: tuple[int, ...]
    mean: Sequence[float]
    deviation: Sequence[float]
    class_names: Sequence[str] = ()
    # None leaves it to the graph.
    is_headless: bool | None = None
    crop: float | str | None = None
    note: str = ""


@contextlib.contextmanager
def refusing(what: str) -> Iterator[None]:
    try:
        yield
    except RefusalError:
        raise
    except Exception as error:  # Any model's code may object, in its own way.
        if isinstance(error, ImportError) and error.name in ("timm", "torchvision", "transformers"):
            raise
        cause = " ".join(str(error).strip().partition("\n")[0].split())[:400].rstrip(".")
        raise RefusalError(f"{what} ({type(error).__name__}: {cause}).") from None


def trace(network: Network) -> tuple[dict[str, Any], dict[str, Any]]:
    """The graph and its arrays. Among those are some `pixels`, and the `outputs` of the module itself for them."""
    module, pixels = network.module.float().eval(), _pictures(network.size, len(network.mean))
    images = _normalised(pixels, network)
    with refusing(f"cannot take images of shape {pixels.shape[1:]}"), torch.no_grad():
        outputs = module(images)
    if not torch.is_tensor(outputs) or outputs.ndim != 2:
        found = f"a tensor of shape {tuple(outputs.shape)}" if torch.is_tensor(outputs) else type(outputs).__name__
        raise RefusalError(f"gives {found}, where one vector an image is needed. Wrap it to return the logits alone.")
    with refusing("cannot be traced by torch.export"):
        program = torch.export.export(module, (images,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},), strict=False)
        table = torch.export.default_decompositions()
        program = program.run_decompositions({op: table[op] for op in table if _name(op) not in WHOLE})
    nodes, arrays = _flattened(program, images[:1])
    arrays |= _at_other_sizes(network)
    facts = {key: value for key, value in network._asdict().items() if key != "module"}
    return facts | {"nodes": nodes}, arrays | {"pixels": pixels, "outputs": outputs.numpy()}


def _normalised(pixels: np.ndarray, network: Network) -> torch.Tensor:
    return torch.tensor((pixels / 255 - network.mean) / network.deviation).float().permute(0, 3, 1, 2).contiguous()


def _at_other_sizes(network: Network) -> dict[str, np.ndarray]:
    """A trace has its size folded into windows and paddings. At these, every halving is exact, or none is."""
    even, arrays = (max(network.size) // 64 + 1) * 64, dict[str, np.ndarray]()
    for number, side in enumerate((even - 1, even, even + 1)):
        pixels = _pictures((side, side), len(network.mean))[:1]
        try:
            with torch.no_grad():
                outputs = network.module(_normalised(pixels, network)).numpy()
        except Exception:  # Any model's code may object, in its own way.
            return {}
        arrays |= {f"pixels/{number}": pixels, f"outputs/{number}": outputs}
    return arrays


def _flattened(program: Any, image: torch.Tensor) -> tuple[list[dict[str, Any]], dict[str, np.ndarray]]:
    """The first node is the input, and the last the output. A size that grows with the batch is None."""
    signature, stored = program.graph_signature, program.state_dict | program.constants
    interpreter = torch.fx.Interpreter(program.graph_module, garbage_collect_values=False)
    with torch.no_grad():
        interpreter.run(*(stored[spec.target] if spec.target else image for spec in signature.input_specs))
    values = interpreter.env
    live: set[Node] = set()
    # Of a folded tensor, the name of the first parameter that it is made from.
    origins: dict[Node, str | None] = {}
    for node in (node for node in program.graph.nodes if _shape(values[node]) is not None):
        read = (
            [] if _name(node.target).endswith("_like") else [each for each in node.all_input_nodes if each in origins]
        )
        made_from = [origins[each] for each in read]
        # A table that is looked up, or added to a mask, stays a table: folded, the mask would be trained too.
        meets_constant = _name(node.target) in ("index", "add") and any(made_from) and not all(made_from)
        if node.name in signature.user_inputs or live.intersection(read) or meets_constant:
            live.add(node)
        origins[node] = signature.inputs_to_parameters.get(node.name) or next(filter(None, made_from), None)

    needed = {next(node for node in program.graph.nodes if node.name == signature.user_outputs[0])}
    for node in reversed(program.graph.nodes):
        needed |= set(node.all_input_nodes) if node in needed and node in live else set()
    nodes, arrays = list[dict[str, Any]](), {}
    for node in (node for node in program.graph.nodes if node in needed and node in origins):
        entry = {"name": node.name, "shape": _shape(node.meta["val"])}
        if node.name in signature.user_inputs:
            nodes.insert(0, entry | {"op": "input", "arguments": {}})
        elif node in live:
            modules = [path for path, _ in node.meta.get("nn_module_stack", {}).values() if path]
            nodes.append(entry | {"op": _name(node.target), "arguments": _arguments(node), "modules": modules})
        else:
            value = values[node].detach().contiguous()
            arrays[node.name] = (value.float() if value.is_floating_point() else value).numpy()
            nodes.append(entry | {"op": "constant", "parameter": origins[node]})
    return nodes, arrays


def _name(operation: Any) -> str:
    return "getitem" if operation is operator.getitem else getattr(operation, "__name__", str(operation)).split(".")[0]


def _shape(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_shape(each) for each in value]
    return [size if isinstance(size, int) else None for size in value.shape] if torch.is_tensor(value) else None


def _arguments(node: Node) -> dict[str, Any]:
    """By the names of the operation's schema, with its defaults."""
    if not hasattr(node.target, "_schema"):
        return dict(zip(("self", "index"), map(_as_json, node.args), strict=False))
    schema = node.target._schema.arguments
    given = dict(zip((each.name for each in schema), node.args, strict=False)) | node.kwargs
    return {each.name: _as_json(given.get(each.name, each.default_value)) for each in schema}


def _as_json(value: Any) -> Any:
    if isinstance(value, Node):
        return None if isinstance(value.meta.get("val"), torch.SymInt) else {"node": value.name}
    if isinstance(value, list | tuple):
        return [_as_json(each) for each in value]
    return value if isinstance(value, bool | int | float | str | None) else str(value)


def _pictures(size: Sequence[int], channels: int) -> np.ndarray:
    """With detail at every scale, like photos. Plain noise would look alike to most layers."""
    generator, total = torch.Generator().manual_seed(0), torch.zeros(REFERENCE_IMAGES, channels, *size)
    for side in (2, 4, 8, 16, 32, 64, 128):
        noise = torch.randn(REFERENCE_IMAGES, channels, side, side, generator=generator)
        total += nn.functional.interpolate(noise, tuple(size), mode="bilinear") / side**0.5
    return (127.5 + 70 * total).clamp(0, 255).permute(0, 2, 3, 1).byte().numpy()
