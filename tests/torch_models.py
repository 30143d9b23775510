"""Small PyTorch networks. Run in PyTorch's environment, this file writes reference/pytorch/ again.

    .venv-torch/bin/python -m tests.torch_models

Beside each traced graph it stores what PyTorch computes in training, for the tests that fine-tune without it.
"""

import argparse
import json
import os
import sys
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional

FOLDER = Path(__file__).parent / "reference" / "pytorch"
# Those that the networks below apply to their weights.
OPERATIONS = ("cat", "mul", "index", "_native_batch_norm_legit")
MEAN, DEVIATION, SIZE, CLASSES = (0.5, 0.4, 0.3), (0.2, 0.25, 0.3), 16, 5


def unit(inputs, outputs, size, stride=1, groups=1, activation=nn.ReLU):
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), activation())


class Inverted(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.wide = nn.Sequential(unit(inputs, 16, 1, activation=nn.Hardswish), unit(16, 16, 3, stride, 16, nn.SiLU))
        self.gate = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(16, 16, 1), nn.Hardsigmoid())
        self.narrow = unit(16, outputs, 1, activation=nn.Identity)

    def forward(self, x):
        wide = self.wide(x)
        made = self.narrow(wide * self.gate(wide))
        return made + x if made.shape[1:] == x.shape[1:] else made


class Mobile(nn.Module):
    def __init__(self, classes=CLASSES):
        super().__init__()
        self.first = nn.Sequential(unit(3, 8, 3), nn.MaxPool2d(3, 2, 1))
        self.blocks = nn.Sequential(Inverted(8, 8, 1), Inverted(8, 12, 2), Inverted(12, 12, 1))
        self.fc = nn.Linear(12, classes)

    def forward(self, x):
        return self.fc(self.blocks(self.first(x)).mean((2, 3)))


class Oddities(nn.Module):
    """What Keras does in another way than PyTorch, unless it is told."""

    def __init__(self):
        super().__init__()
        self.first = nn.Conv2d(3, 8, (3, 2), (1, 1), (2, 0), dilation=(2, 1))
        self.grouped, self.doubled = nn.Conv2d(8, 8, 3, 2, 1, groups=2), nn.Conv2d(8, 16, 3, padding=1, groups=8)
        self.norm, self.twice = nn.GroupNorm(4, 16), nn.Conv2d(16, 16, 1)
        self.channels, self.fc = nn.Conv1d(1, 1, 3, padding=1), nn.Linear(16 * 2 * 3, CLASSES)

    def forward(self, x):
        x = functional.max_pool2d(self.first(x) - 3, 3, 2, 1, ceil_mode=True)
        x = x.unflatten(1, (2, 4)).transpose(1, 2).flatten(1, 2)
        x = functional.avg_pool2d(x, 3, 1, 1, count_include_pad=False) + 3
        x = self.norm(self.doubled(functional.leaky_relu(self.grouped(x), 0.2)))
        x = self.twice(functional.gelu(self.twice(x), approximate="tanh")).clamp(-0.5, 1)
        x = x * self.channels(x.amax((2, 3))[:, None]).transpose(1, 2)[..., None].sigmoid()
        x = functional.normalize(functional.pad(x, (1, 0, 0, 2), value=0.3).flip(3).roll(2, 2), dim=1).clone()
        x[:, 2:5] += x.clone().var(1, keepdim=True)
        x = functional.interpolate(x, (7, 9), mode="bilinear")
        return self.fc(functional.adaptive_avg_pool2d(x, (2, 3)).flatten(1))


class Blurred(nn.Module):
    """It has a fixed filter, a gradient that is stopped, and a pooling window that follows the image's size."""

    def __init__(self):
        super().__init__()
        self.first, self.slopes = nn.Conv2d(3, 4, 3, padding=1), nn.PReLU(4)
        self.fc, self.norm = nn.Linear(8, CLASSES), nn.BatchNorm1d(CLASSES)
        self.register_buffer("blur", torch.ones(4, 1, 2, 2) / 4)

    def forward(self, x):
        x = functional.conv2d(self.slopes(self.first(x)), self.blur, stride=2, groups=4)
        pooled = functional.avg_pool2d(x, x.size(3)), functional.adaptive_max_pool2d(x, 1).detach()
        return self.norm(self.fc(torch.cat(pooled, 1).flatten(1)))


class Spectral(Mobile):
    def forward(self, x):
        return super().forward(torch.cumsum(x, 2))


class Noisy(nn.Module):
    """Dropout, and stochastic depth as timm, torchvision and transformers each write it."""

    def __init__(self):
        import timm
        import torchvision
        from transformers.models.swin.modeling_swin import SwinDropPath

        super().__init__()
        self.first, self.fc = nn.Conv2d(3, 4, 3, 4), nn.Linear(4, CLASSES)
        depths = timm.layers.DropPath(0.1), torchvision.ops.StochasticDepth(0.2, "row"), SwinDropPath(0.3)
        self.noises = nn.ModuleList([*depths, nn.Dropout2d(0.4), nn.Dropout(0.5), nn.Dropout(0.0)])

    def forward(self, x):
        x = self.first(x)
        for noise in self.noises:
            x = x + noise(x.tanh())
        tokens = x.flatten(2).transpose(1, 2)[:, None]
        attended = functional.scaled_dot_product_attention(tokens, tokens, tokens, dropout_p=0.6 * self.training)
        return self.fc(attended.mean((1, 2)))


class Standardised(nn.Module):
    """Its weights are computed with: kernels as in BiT and NFNets, a bias as in BEiT, and a resized table."""

    def __init__(self):
        import timm

        super().__init__()
        self.first, self.second = timm.layers.StdConv2d(3, 4, 3, 2), timm.layers.ScaledStdConv2d(4, 4, 3, groups=4)
        self.table, self.half_bias = nn.Parameter(torch.randn(1, 4, 3, 3)), nn.Parameter(torch.randn(2))
        self.fc = nn.Linear(4, CLASSES, bias=False)

    def forward(self, x):
        x = self.second(self.first(x).tanh()) * functional.interpolate(self.table, (8, 8), mode="bicubic")
        return functional.linear(x.mean((2, 3)), self.fc.weight, torch.cat([self.half_bias, torch.zeros(3)]))


class Jittery(Mobile):
    def forward(self, x):
        return super().forward(x + torch.randn_like(x) if self.training else x)


def swin():
    import timm

    shape = {"patch_size": 2, "window_size": 2, "embed_dim": 8, "depths": (2, 2), "num_heads": (1, 2)}
    return timm.models.SwinTransformer(SIZE, num_classes=CLASSES, drop_path_rate=0.0, **shape)


def convnext():
    import timm

    return timm.models.ConvNeXt(
        num_classes=CLASSES, depths=(1, 1, 1, 1), dims=(8, 8, 8, 8), patch_size=1, kernel_sizes=3
    )


def dinov2():
    import transformers

    shape = {"hidden_size": 8, "num_hidden_layers": 3, "num_attention_heads": 2, "patch_size": 4, "image_size": SIZE}
    return transformers.Dinov2Model(transformers.Dinov2Config(use_mask_token=False, **shape))


def seeded(build, seed=0):
    """With no weight left at zero or one, where it could not show a mistake."""
    torch.manual_seed(seed)
    model = build()
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point():
            tensor += torch.rand_like(tensor) if "running_var" in name else 0.2 * torch.randn_like(tensor)
    return model.eval()


def in_training(model, pixels):
    images = torch.tensor((pixels / 255 - MEAN) / DEVIATION).permute(0, 3, 1, 2)
    model.double().train(not isinstance(model, Noisy | Jittery))
    outputs = model(images)
    (outputs * torch.arange(outputs.numel()).reshape(outputs.shape).cos()).sum().backward()
    means = [each.running_mean for each in model.modules() if isinstance(each, nn.BatchNorm1d | nn.BatchNorm2d)]
    return {
        "training_outputs": outputs.detach().numpy(),
        "gradient_norms": np.sort([each.grad.norm().item() for each in model.parameters()]),
        "moving_means": np.sort(torch.cat([torch.zeros(0), *means]).numpy()),
        "sgd_losses": ten_steps_of_sgd(model, images),
    }


def ten_steps_of_sgd(model, images):
    sgd, losses = torch.optim.SGD(model.parameters(), 0.01, 0.9), []
    for _ in range(10):
        sgd.zero_grad()
        losses.append(functional.cross_entropy(model(images), torch.arange(len(images))))
        losses[-1].backward()
        sgd.step()
    return torch.stack(losses).detach().numpy()


def write_graphs():
    os.environ["TIMM_FUSED_ATTN"] = "0"
    sys.path.append(str(Path(__file__).parents[1] / "plugins" / "readers"))
    from _in_torch.hub import _OneOutput
    from _in_torch.networks import Network
    from _in_torch.tracing import trace

    models = {each.__name__.lower(): seeded(each) for each in (Mobile, Oddities, Blurred, Spectral, swin, convnext)}
    models |= {each.__name__.lower(): seeded(each) for each in (Noisy, Standardised, Jittery)}
    models["dinov2"] = _OneOutput(seeded(dinov2), False, False, [0, 1, 2], False)
    for name, model in models.items():
        original = {"library": "timm", "name": name, "arguments": {}}
        graph, arrays = trace(Network(model, name, (SIZE, SIZE), MEAN, DEVIATION, original=original), OPERATIONS)
        extras = {f"state:{key}": each.numpy().copy() for key, each in model.state_dict().items()}
        extras |= in_training(model, arrays["pixels"])
        if name not in ("mobile", "blurred"):  # The larger images would be most of the file.
            arrays = {key: array for key, array in arrays.items() if "/" not in key}
        np.savez_compressed(FOLDER / f"{name}.npz", graph=json.dumps(graph).encode(), **arrays, **extras)


class Boom:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


def write_checkpoints():
    """Each holds the arrays that test_checkpoints.py expects."""
    table = torch.arange(24.0).reshape(4, 6)
    state = {"view": table[1:, ::2].T, "half": table[0].half(), "brain": table[1].bfloat16(), "count": torch.tensor(7)}
    layers = nn.Sequential(nn.Linear(2, 1), nn.ReLU(), nn.BatchNorm1d(1))
    optimizer = torch.optim.Adam(layers.parameters())
    layers(torch.eye(2)).sum().backward()
    optimizer.step()
    extras = {"args": argparse.Namespace(rate=0.1), "best": np.float64(0.9), "hook": Boom(), "losses": np.ones(2)}
    training = {"net": state, "optimizer": optimizer.state_dict(), **extras}
    nn.init.constant_(layers[0].weight, 3)
    torch.save(layers, FOLDER / "whole.pth")
    torch.save(training, FOLDER / "training.pth")
    torch.save(training, FOLDER / "training_old.pth", _use_new_zipfile_serialization=False)


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    write_graphs()
    write_checkpoints()
