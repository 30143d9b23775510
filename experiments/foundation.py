"""Distils DINOv2 into a small pretrained student, on a folder of photos of which few have labels.

    python -m framework.main --config=experiments/foundation.py --config.dataset.data_dir=photos
    python -m tools.sweep --config=experiments/foundation.py --config.dataset.data_dir=photos --workdir=runs/foundation
    python -m tools.report runs/foundation

A linear probe on the labels makes DINOv2 a teacher, and its outputs for all the photos are stored once. The arm `alone`
makes as many updates on the labels alone. The first command downloads 98 MB from Hugging Face, and needs the `hub`
extra and PyTorch's environment. docs/results.md has the figures for TensorFlow's flower photos.
"""

from typing import Any

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    return ConfigDict(
        {
            "epochs": 4,
            "batch_size": 32,
            # A run this small gets one device.
            "micro_batch_size": 32,
            "replicas": 1,
            "eval_batch_size": 32,
            "weight_decay": 0.05,
            "decay_norms_and_biases": False,
            # A multiple of DINOv2's patches of 14 pixels. It costs about half as much as at its own 224.
            "dataset": {"name": "image_folder", "image_size": 168},
            "augmentation": {"name": "inception_crop", "min_area": 0.3},
            "model": {"name": "pretrained"},
            "init_from": "hf://timm/mobilenetv3_small_100.lamb_in1k",
            "new_head": True,
            "loss": {"name": "kd", "temperature": 1.0, "ce_weight": 0.0, "kd_weight": 1.0},
            "teacher": {
                "name": "replay",
                "sources": ("hf://facebook/dinov2-small",),
                "image_size": "views",
                "count": 4,
            },
            "evaluators": {"agreement": {"every_epoch": False}, "per_class": {}},
            "optimizer": {"name": "adamw"},
            "schedule": {"name": "cosine", "learning_rate": 4e-4, "warmup_epochs": 0.5},
        }
    )


def get_arms() -> dict[str, dict[str, Any]]:
    # On 50 labels, training only the classifier beat every fine-tuning that was tried. These are MobileNetV3's
    # layers, so another student needs other patterns.
    head_only = {"freeze": ("conv_*", "bn1", "blocks*"), "schedule.learning_rate": 2e-3}
    return {"alone": {"loss.name": "cross_entropy", "evaluators": "per_class", **head_only}, "distilled": {}}
