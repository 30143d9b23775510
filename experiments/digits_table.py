"""Cross-entropy, KD and DKD on the UCI handwritten digits, each with its own tuned learning rate.

    python -m tools.sweep --config=experiments/digits_table.py --workdir=runs/table \\
        --tune=schedule.learning_rate=log:0.01:1 --trials=12 --seeds=3 --together=12

It works offline, and takes 4.5 minutes on two CPU cores. docs/ablations.md shows the table.
"""

from typing import Any

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    recipe = {
        "epochs": 12,
        "batch_size": 64,
        "micro_batch_size": 64,
        "weight_decay": 5e-4,
        "augmentation": {"name": "crop_flip", "padding": 1, "flip": False},
        "schedule": {"name": "cosine", "learning_rate": 0.1, "warmup_epochs": 1},
    }
    teacher = recipe | {"epochs": 20, "model": {"name": "resnet", "depth": 8, "width": 2}}
    student = {
        # A run this small gets one device.
        "replicas": 1,
        "holdout": 0.2,
        "dataset": {"name": "digits"},
        "model": {"name": "resnet", "depth": 8, "width": 0.5},
        "loss": {"name": "kd"},
        "teacher": {"name": "snapshots", "experiment": teacher, "count": 1},
    }
    return ConfigDict(recipe | student)


def get_arms() -> dict[str, dict[str, Any]]:
    return {"ce": {"loss.name": "cross_entropy"}, "kd": {"loss.name": "kd"}, "dkd": {"loss.name": "dkd"}}
