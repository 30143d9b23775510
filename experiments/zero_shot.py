"""Distils SigLIP into a small pretrained student, from a folder of photos and the names of the classes alone.

    python -m framework.main --config=experiments/zero_shot.py --config.dataset.data_dir=photos \\
        --config.dataset.class_names=daisy,dandelion,rose,sunflower,tulip

The teacher classifies each photo by texts such as "a photo of a daisy.", and its outputs are stored once. If `photos`
has a labelled `test/` beside `train/`, the run reports its accuracy there. Otherwise it reports its agreement with the
teacher on a tenth of the photos. The first run downloads 820 MB from Hugging Face, and needs the `hub` extra and
PyTorch's environment. docs/results.md has the figures for TensorFlow's flower photos.
"""

from pathlib import Path

from ml_collections import ConfigDict

from framework import load_config


def get_config() -> ConfigDict:
    config = load_config(Path(__file__).with_name("foundation.py"))
    # A multiple of SigLIP's patches of 16 pixels. It costs half as much as at its own 224.
    config.dataset.image_size = 160
    config.teacher.sources = ("hf://google/siglip-base-patch16-224",)
    config.teacher.count = 2
    return config
