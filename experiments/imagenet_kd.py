"""From nothing but ImageNet TFRecords to a distilled ResNet-18.

    python -m framework.main --config=experiments/imagenet_kd.py --config.dataset.data_dir=DIR

It trains imagenet_resnet50.py first, and caches a float16 bank of 12.8 GB. With a bank of your own, add
--config.teacher.name=bank --config.teacher.path=FILE. It has not been run at full length.
"""

from pathlib import Path

from ml_collections import ConfigDict

from framework import load_config

BASELINE = Path(__file__).with_name("imagenet_resnet50.py")


def get_config() -> ConfigDict:
    config = load_config(BASELINE)
    config.views = 2
    config.model.depth = 18
    config.loss = {"name": "multi_view_kd"}
    config.teacher = {"name": "snapshots", "experiment": load_config(BASELINE), "count": 5, "dtype": "float16"}
    return config
