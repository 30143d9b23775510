"""Multi-view distillation with SAM. It shares the cached teacher of cifar_kd.py.

    python -m framework.main --config=experiments/cifar_kd_sam.py

A step costs twice that of cifar_kd.py. It has not been run at full length.
"""

from pathlib import Path

from ml_collections import ConfigDict

from framework import load_config


def get_config() -> ConfigDict:
    config = load_config(Path(__file__).with_name("cifar_kd.py"))
    config.optimizer = {"name": "sam", "rho": 0.05, "base": config.optimizer}
    return config
