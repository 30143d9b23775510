"""Distillation at a size that a laptop finishes: the network of cifar_fast.py teaches one with a quarter of its MACs.

    python -m framework.main --config=experiments/cifar_kd_fast.py
    python -m tools.sweep --config=experiments/cifar_kd_fast.py --workdir=runs/kd_fast --seeds=3
    python -m tools.report runs/kd_fast

The teacher is trained once and cached for all arms. Cross-entropy gets the same two views and updates as the others.
On two AMD EPYC CPUs with AVX-512, the teacher and its bank take about 40 minutes and a student 10. docs/results.md has
the accuracy of the first two arms.
"""

from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from framework import load_config

FAST = Path(__file__).with_name("cifar_fast.py")


def get_config() -> ConfigDict:
    config = load_config(FAST)
    config.epochs, config.batch_size, config.views = 5, 1000, 2
    config.model.widths = (32, 112, 112)
    # The teacher's smoothed labels leave its logits close together, so their divergence needs the larger weight.
    config.loss = {"name": "multi_view_kd", "ce_weight": 0.25, "kd_weight": 4.0, "label_smoothing": 0.2}
    config.teacher = {"name": "snapshots", "experiment": load_config(FAST), "count": 5}
    return config


def get_arms() -> dict[str, dict[str, Any]]:
    return {
        "ce": {"loss.name": "cross_entropy"},
        "kd": {},
        "kd_no_mask": {"loss.mask": False},
        "kd_sam": {"optimizer.name": "sam"},
    }
