"""The usual CIFAR-100 benchmark of distillation: ResNet-56 teaches ResNet-20.

    python -m framework.main --config=experiments/cifar100_distill.py:teacher --workdir=runs/cifar100_teacher
    python -m framework.main --config=experiments/cifar100_distill.py:kd
    python -m framework.main --config=experiments/cifar100_distill.py:dkd

mdistiller publishes 70.66% for KD and 71.97% for DKD. Those figures are theirs: this recipe has not been run at full
length. It follows mdistiller in using plain momentum. Their batch norm sees all 64 examples; for that, on one device,
pass --config.micro_batch_size=64.
"""

from ml_collections import ConfigDict

from framework import InputError
from framework.internal import suggest

STUDENT = {
    "model": {"name": "resnet", "depth": 20},
    "teacher": {"name": "online", "sources": ("runs/cifar100_teacher",)},
}
VARIANTS: dict[str, dict] = {
    "teacher": {"model": {"name": "resnet", "depth": 56}},
    "kd": STUDENT | {"loss": {"name": "kd", "temperature": 4.0, "ce_weight": 0.1, "kd_weight": 0.9}},
    "dkd": STUDENT | {"loss": {"name": "dkd", "temperature": 4.0, "alpha": 1.0, "beta": 2.0}},
}


def get_config(variant: str = "kd") -> ConfigDict:
    if variant not in VARIANTS:
        raise InputError(f"there is no variant '{variant}'. {suggest(variant, VARIANTS)}")
    recipe = {
        "epochs": 240,
        "batch_size": 64,
        "micro_batch_size": 16,
        "weight_decay": 5e-4,
        "dataset": {"name": "cifar100"},
        "augmentation": {"name": "crop_flip", "pad_with": "zeros"},
        "optimizer": {"name": "scheduled_momentum", "start": 0.9, "end": 0.9, "nesterov": False},
        "schedule": {"name": "step", "learning_rate": 0.05, "decay_points": (150, 180, 210), "decay_rate": 0.1},
    }
    return ConfigDict({**recipe, **VARIANTS[variant]})
