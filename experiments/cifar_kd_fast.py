"""Distillation at a size that a laptop finishes: the network of cifar_fast.py teaches one with a quarter of its MACs.

    python -m framework.main --config=experiments/cifar_kd_fast.py
    python -m tools.sweep --config=experiments/cifar_kd_fast.py --workdir=runs/kd_fast --seeds=3
    python -m tools.report runs/kd_fast

The teacher is trained once and cached for all arms. On one AMD EPYC CPU with AVX-512, it and its bank take 44
minutes, and a student about 5. Neither trains on the 4,000 held-out images that chose the settings. docs/results.md
has the table.
"""

from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from framework import load_config

FAST = Path(__file__).with_name("cifar_fast.py")


def get_config() -> ConfigDict:
    config = load_config(FAST)
    config.epochs, config.batch_size, config.holdout, config.log_every_steps = 4, 250, 4000, 46
    config.replicas = 1  # A batch has only two micro-batches to share out.
    config.model.widths = (32, 112, 112)
    config.schedule.learning_rate, config.optimizer.base.base_rate = 0.12, 150.0
    # The teacher's smoothed labels leave its logits close together, so their divergence needs a large weight.
    config.loss = {"name": "multi_view_kd", "ce_weight": 0.0, "kd_weight": 8.0}
    config.teacher = {"name": "snapshots", "experiment": load_config(FAST), "count": 5}
    return config


def get_arms() -> dict[str, dict[str, Any]]:
    return {
        "ce": {"loss.name": "cross_entropy", "loss.label_smoothing": 0.2},
        "kd": {},
        "kd_no_mask": {"loss.mask": False},
        "kd_sam": {"optimizer.name": "sam"},
    }
