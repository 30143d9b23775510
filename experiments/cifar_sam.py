"""ResNet-20 on CIFAR-10 with cross-entropy and SAM.

    python -m framework.main --config=experiments/cifar_sam.py

A step costs twice that of cifar_ce.py. It has not been run at full length.
"""

from pathlib import Path

from ml_collections import ConfigDict

from framework import load_config


def get_config() -> ConfigDict:
    config = load_config(Path(__file__).with_name("cifar_ce.py"))
    config.optimizer = {"name": "sam", "rho": 0.05, "base": config.optimizer}
    return config
