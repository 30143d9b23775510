"""Fine-tunes an ImageNet ResNet-18 on a folder of images, and then distils it into a smaller student.

    DATA=--config.dataset.data_dir=photos
    python -m framework.main --config=experiments/finetune.py:teacher $DATA --workdir=runs/finetuned
    python -m framework.main --config=experiments/finetune.py:student $DATA --workdir=runs/student
    python -m tools.predict runs/student photos/val

The first command downloads 47 MB from Hugging Face, and needs the `hub` extra. The settings are a starting point for a
few hundred images.
"""

from ml_collections import ConfigDict

from framework import InputError
from framework.internal import suggest

VARIANTS: dict[str, dict] = {
    "teacher": {
        "epochs": 5,
        "init_from": "hf://timm/resnet18.a1_in1k",
        "new_head": True,
        "model": {"name": "pretrained"},
        "schedule": {"name": "cosine", "learning_rate": 1e-3, "warmup_epochs": 1},
    },
    "student": {
        "epochs": 20,
        "model": {"name": "resnet", "depth": 18, "width": 0.25},
        "loss": {"name": "kd"},
        "teacher": {"name": "online", "sources": ("runs/finetuned",)},
        "schedule": {"name": "cosine", "learning_rate": 3e-3, "warmup_epochs": 1},
    },
}


def get_config(variant: str = "teacher") -> ConfigDict:
    if variant not in VARIANTS:
        raise InputError(f"there is no variant '{variant}'. {suggest(variant, VARIANTS)}")
    recipe = {
        "batch_size": 32,
        # A run this small gets one device.
        "micro_batch_size": 32,
        "replicas": 1,
        "weight_decay": 0.05,
        "decay_norms_and_biases": False,
        "dataset": {"name": "image_folder", "image_size": 128},
        "augmentation": {"name": "inception_crop"},
        "optimizer": {"name": "adamw"},
    }
    return ConfigDict(recipe | VARIANTS[variant])
