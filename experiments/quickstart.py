"""A teacher, its bank and a distilled student on the UCI handwritten digits, offline.

    python -m framework.main --config=experiments/quickstart.py

It takes under a minute on two CPU cores. docs/experiments.md has the accuracy.
"""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    common = {
        "batch_size": 64,
        "micro_batch_size": 16,
        "weight_decay": 5e-4,
        "augmentation": {"name": "crop_flip", "padding": 1, "flip": False},
        "schedule": {"name": "cosine", "learning_rate": 0.1, "warmup_epochs": 1},
    }
    teacher = common | {"epochs": 12, "model": {"name": "resnet", "depth": 8, "width": 2}}
    student = {
        "epochs": 12,
        "views": 2,
        "dataset": {"name": "digits"},
        "model": {"name": "resnet", "depth": 8},
        "loss": {"name": "multi_view_kd"},
        "teacher": {"name": "snapshots", "experiment": teacher, "count": 3},
    }
    return ConfigDict(common | student)
