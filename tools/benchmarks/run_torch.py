"""PyTorch as a contender: the same ResNet or hub model, on one fixed batch."""

import itertools
import json
import sys
from typing import Any

import torch
from torch import nn

from .turns import Gate


def unit(inputs: int, outputs: int, size: int, stride: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs))


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.residual = nn.Sequential(unit(inputs, outputs, 3, stride), nn.ReLU(True), unit(outputs, outputs, 3, 1))
        self.shortcut = unit(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.relu_(self.residual(x) + self.shortcut(x))


def resnet(depth: int, classes: int) -> nn.Module:
    if depth == 18:
        stem, widths = [unit(3, 64, 7, 2), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)], sorted([64, 128, 256, 512] * 2)
    else:
        stem, widths = [unit(3, 16, 3, 1), nn.ReLU(True)], sorted([16, 32, 64] * ((depth - 2) // 6))
    blocks = map(Block, [widths[0], *widths], widths)
    return nn.Sequential(*stem, *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(widths[-1], classes))


def from_hub(name: str) -> nn.Module:
    import timm
    import transformers

    if name.startswith("timm/"):
        return timm.create_model(f"hf-hub:{name}", pretrained=True)
    return transformers.AutoModel.from_pretrained(name)


def prepared(spec: dict[str, Any]) -> tuple[nn.Module, torch.Tensor]:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    layout = torch.contiguous_format if spec.get("channels_first") else torch.channels_last
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = False  # As for the other contenders.
    model = from_hub(spec["hub"]) if "hub" in spec else resnet(spec["depth"], spec["classes"])
    model = model.to(device, memory_format=layout)
    images = torch.randn(spec["batch_size"], 3, spec["size"], spec["size"]).to(device, memory_format=layout)
    return torch.compile(model) if spec["compiled"] else model, images


def train(spec: dict[str, Any], gate: Gate) -> None:
    model, images = prepared(spec)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, 0.9, weight_decay=5e-4, nesterov=True, fused=True)
    labels = torch.randint(spec["classes"], [spec["batch_size"]], device=images.device)
    for number in itertools.count(1):
        optimizer.zero_grad()
        with torch.autocast(images.device.type, torch.bfloat16, enabled=spec["precision"] == "bfloat16"):
            loss = nn.functional.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        if number % gate.steps == 0:
            loss.item()
        gate(number)


def infer(spec: dict[str, Any], gate: Gate) -> None:
    model, images = prepared(spec)
    model.eval()
    with torch.inference_mode():
        for number in itertools.count(1):
            model(images)[-1].cpu()
            gate(number)


if __name__ == "__main__":
    given = json.loads(sys.argv[1])
    (infer if given.get("inference") else train)(given, Gate(given["steps"]))
