"""mdistiller's CIFAR-100 benchmark: its networks, its recipe and its settings of each loss.

    python -m tools.convert cifar_teachers/resnet56_vanilla/ckpt_epoch_240.pth --output=teachers/resnet56.keras \
        --mean=0.5071,0.4867,0.4408 --deviation=0.2675,0.2565,0.2761
    python -m framework.main --config=experiments/cifar100_benchmark.py:resnet56,resnet20,dkd
    python -m tools.sweep --config=experiments/cifar100_benchmark.py:resnet56,resnet20 --workdir=runs/benchmark

The argument is TEACHER,STUDENT,LOSS. Without a loss, a sweep has an arm for each. A network's name alone trains it with
cross-entropy, and tools.export then makes a teacher of it. The teacher is read from teachers/NAME.keras.

The figures below are the published ones. One arm has been run at full length, and fell a point short of its figure.
docs/results.md has that run, compares the first steps with mdistiller's own, and lists what differs.
"""

from typing import Any

from ml_collections import ConfigDict

from framework import InputError
from framework.internal import suggest

RESNET, WIDE = {"name": "resnet", "style": "pytorch"}, {"name": "wide_resnet", "style": "pytorch"}
NETWORKS: dict[str, dict[str, Any]] = {
    **{f"resnet{depth}": RESNET | {"depth": depth} for depth in (20, 32, 56, 110)},
    **{f"resnet{depth}x4": RESNET | {"depth": depth, "width": 4, "stem_width": 32} for depth in (8, 32)},
    **{f"wrn_{d}_{w}": WIDE | {"depth": d, "width": w} for d, w in ((16, 2), (40, 1), (40, 2))},
    **{f"vgg{depth}": {"name": "vgg", "depth": depth} for depth in (8, 13)},
    "resnet50": RESNET | {"depth": 50, "stem": "3x3"},
    "mobilenet_v2": {"name": "mobilenet_v2"},
}

# Top-1 accuracy in percent. Those of kd, dkd and review_kd are from mdistiller's README, and the rest from
# RepDistiller's, whose benchmark it continues.
COLUMNS = ("cross_entropy", "kd", "dkd", "fitnet", "attention_transfer", "rkd", "pkt", "similarity", "crd", "review_kd")
PUBLISHED = {
    ("resnet56", "resnet20"): (69.06, 70.66, 71.97, 69.21, 70.55, 69.61, 70.34, 69.67, 71.16, None),
    ("resnet110", "resnet32"): (71.14, 73.08, 74.11, 71.06, 72.31, 71.82, 72.61, 72.69, 73.48, None),
    ("resnet32x4", "resnet8x4"): (72.50, 73.33, 76.32, 73.50, 73.44, 71.90, 73.64, 72.94, 75.51, 75.63),
    ("wrn_40_2", "wrn_16_2"): (73.26, 74.92, 76.23, 73.58, 74.08, 73.35, 74.54, 73.83, 75.48, None),
    ("wrn_40_2", "wrn_40_1"): (71.98, 73.54, 74.81, 72.24, 72.77, 72.22, 73.45, 72.43, 74.14, None),
    ("vgg13", "vgg8"): (70.36, 72.98, 74.68, 71.02, 71.43, 71.48, 72.88, 72.68, 73.94, None),
    ("vgg13", "mobilenet_v2"): (64.60, 67.37, 69.71, 64.14, 59.40, 64.52, 67.13, 66.30, 69.73, None),
    ("resnet50", "mobilenet_v2"): (64.60, 67.35, 70.35, 63.16, 58.58, 64.43, 66.52, 68.08, 69.11, None),
}
# By teacher, where they are not the losses' defaults. mdistiller configures review_kd for resnet32x4 only, so those
# weights are from its authors' scripts, which have none for vgg13 and resnet50.
DKD_BETA = {"resnet56": 2.0, "resnet110": 2.0, "wrn_40_2": 6.0, "vgg13": 6.0}
REVIEW_WEIGHT = {"resnet56": 0.6, "resnet110": 1.0}


def get_config(variant: str = "resnet56,resnet20") -> ConfigDict:
    teacher, student, loss = _parse(variant)
    rate = 0.01 if student == "mobilenet_v2" else 0.05
    config = {
        "epochs": 240,
        "batch_size": 64,
        # Batch norm, and the losses that relate examples, see the whole batch. So a run takes one device.
        "micro_batch_size": 64,
        "replicas": 1,
        "weight_decay": 5e-4,
        "dataset": {"name": "cifar100"},
        "augmentation": {"name": "crop_flip", "pad_with": "zeros"},
        "model": NETWORKS[student],
        "optimizer": {"name": "sgd", "momentum": 0.9},
        "schedule": {"name": "step", "learning_rate": rate, "decay_points": (150, 180, 210), "decay_rate": 0.1},
    }
    if teacher:
        config["teacher"] = {"name": "online", "sources": (f"teachers/{teacher}.keras",)}
        config["loss"] = _losses(teacher)[loss or "kd"]
    return ConfigDict(config)


def get_arms(variant: str) -> dict[str, dict[str, Any]]:
    teacher, _, chosen = _parse(variant or "resnet56,resnet20")
    return {name: {"loss": loss} for name, loss in _losses(teacher).items()} if teacher and not chosen else {}


def _losses(teacher: str) -> dict[str, dict[str, Any]]:
    stages = tuple(f"stage{number}" for number in range(1, 5 if teacher in ("vgg13", "resnet50") else 4))
    review = {"features": (*stages, "pool"), "review_weight": REVIEW_WEIGHT.get(teacher, 5.0)}
    if teacher == "wrn_40_2":  # Its stages end before batch norm, and are reviewed after it.
        review["teacher_features"] = ("block1.0_1_bn", "block2.0_1_bn", "last_bn", "pool")
    options: dict[str, dict[str, Any]] = {
        "dkd": {"beta": DKD_BETA.get(teacher, 8.0)},
        "attention_transfer": {"features": stages},
        "similarity": {"feature": stages[-1]},
        "review_kd": review,
    }
    return {name: {"name": name} | options.get(name, {}) for name in (*COLUMNS, "dist", "multi_view_kd", "mutual")}


def _parse(variant: str) -> tuple[str, str, str]:
    """The teacher, the student and the loss. The first and the last may be empty."""
    if "," not in variant:
        if variant not in NETWORKS:
            raise InputError(f"there is no network '{variant}'. {suggest(variant, NETWORKS)}")
        return "", variant, ""
    teacher, student, loss = [*variant.split(",", 2), ""][:3]
    if (teacher, student) not in PUBLISHED:
        pairs = " or ".join(map(",".join, PUBLISHED))
        raise InputError(f"the benchmark has no pair {teacher},{student}. Choose {pairs}.")
    if loss and loss not in _losses(teacher):
        raise InputError(f"the benchmark has no loss '{loss}'. {suggest(loss, _losses(teacher))}")
    return teacher, student, loss
