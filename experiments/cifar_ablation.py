"""What do a second view, distillation, the mask and SAM each add? ResNet-8 on 10,000 images of CIFAR-10.

    python -m tools.sweep --config=experiments/cifar_ablation.py --workdir=runs/ablation --seeds=3
    python -m tools.report runs/ablation

The teacher, a ResNet-20, sees the same 10,000 images and is trained once for all arms. The whole sweep takes under an
hour on two CPU cores with bfloat16 instructions; without those, pass --config.precision=float32 and
--config.teacher.experiment.precision=float32. docs/results.md has the table.
"""

from typing import Any

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    recipe = {
        "batch_size": 128,
        # A run this small gets one device, so it makes no room for more.
        "micro_batch_size": 128,
        "weight_decay": 5e-4,
        "precision": "bfloat16",
        "augmentation": {"name": "crop_flip"},
        "optimizer": {"name": "nesterov"},
        "schedule": {"name": "cosine", "learning_rate": 0.2, "warmup_epochs": 1},
    }
    teacher = recipe | {"epochs": 20, "model": {"name": "resnet", "depth": 20}}
    student = {
        "epochs": 12,
        "replicas": 1,
        "train_examples": 10_000,
        "dataset": {"name": "cifar10"},
        "model": {"name": "resnet", "depth": 8},
        "loss": {"name": "multi_view_kd"},
        "teacher": {"name": "snapshots", "experiment": teacher, "count": 5},
    }
    return ConfigDict(recipe | student)


def get_arms() -> dict[str, dict[str, Any]]:
    return {
        "ce": {"loss.name": "cross_entropy", "views": 1},
        "ce_two_views": {"loss.name": "cross_entropy", "views": 2},
        "kd": {"views": 2},
        "kd_no_mask": {"views": 2, "loss.mask": False},
        "kd_sam": {"views": 2, "optimizer.name": "sam"},
    }
