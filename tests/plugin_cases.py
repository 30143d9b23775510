"""A few configs that together have every shipped plugin that runs on the device."""

import keras

from tests.support import BANK, tiny

ON_STAGE1 = {"feature": "stage1"}
ONLINE = {"name": "online", "sources": ["teacher.keras"], "scan": False}
IN_GROUPS = {"group_size": 4}
FEATURES = {"features": ["stage1"]}


def summed(first, *others):
    return {"name": "sum", "first": first, "second": summed(*others)} if others else first


# Many plugins in each step, since it is tracing that takes the time.
CASES = {
    "logits": {
        "loss": summed("cross_entropy", "multi_view_kd", "kd", "dkd", {"name": "dist"} | IN_GROUPS),
        "teacher": BANK,
        "views": 2,
        "optimizer": {"name": "groups", "rates": ["dense=2"], "decays": ["gamma=0"], "base": "adamw"},
        "ema_decay": 0.1,
        "clip_norm": 1,
    },
    "features": {
        "loss": summed(
            {"name": "fitnet"} | ON_STAGE1,
            *({"name": name} | ON_STAGE1 | IN_GROUPS for name in ("rkd", "pkt", "similarity")),
            *({"name": name} | FEATURES for name in ("attention_transfer", "review_kd")),
        ),
        "teacher": ONLINE,
        "optimizer": "scheduled_momentum",
        "precision": "bfloat16",
    },
    "state": {
        "loss": summed("mutual", {"name": "crd", "negatives": 16} | ON_STAGE1),
        "teacher": "ema",
        "optimizer": {"name": "look_sam", "base": "nesterov"},
        "precision": "float16",
        "micro_batch_size": 4,
    },
    "parts": {
        "model": {
            "name": "vit",
            "patch": 3,
            "width": 4,
            "depth": 2,
            "heads": 2,
            "drop_path": 0.1,
            "distillation_token": True,
        },
        "loss": summed("deit", {"name": "mlkd"} | IN_GROUPS),
        "teacher": ONLINE,
        "views": 2,
        "teacher_size": 12,
        "labels_per_class": 2,
        "optimizer": {"name": "swa", "base": {"name": "schedule_free", "base": "dot"}},
    },
    "replay": {
        "loss": summed("kd", {"name": "fitnet"} | ON_STAGE1),
        "teacher": {"name": "replay", "sources": ["teacher.keras", "headless.keras"], "count": 1, "scan": False},
    },
    "sam": {"optimizer": {"name": "sam", "base": "sgd"}, "freeze": ["batch_normalization"], "micro_batch_size": 8},
    "asam": {"optimizer": "asam", "model": "linear"},
    "gsam": {"optimizer": "gsam", "model": "pretrained", "init_from": "teacher.keras"},
    "snapshots": {
        "loss": "kd",
        "teacher": {"name": "snapshots", "experiment": tiny(), "count": 1, "scan": False},
        "model": {"name": "keras", "path": "teacher.keras"},
    },
    # This stem has a max pool, whose form depends on XLA.
    "resnet": {"model": {"name": "resnet", "depth": 8, "stem": "7x7"}},
    "wide_resnet": {"model": {"name": "wide_resnet", "depth": 10, "width": 1, "dropout": 0.1}},
    "airbench": {"model": {"name": "airbench", "widths": [4]}, "optimizer": "muon"},
    "mlp": {"model": {"name": "mlp", "widths": [8], "dropout": 0.1, "max_norm": 1.0}},
    "vgg": {"model": "vgg", "dataset": {"name": "digits"}},
    "mobilenet_v2": {"model": "mobilenet_v2"},
}


def save_teachers():
    """The files that the cases name."""
    keras.utils.set_random_seed(0)
    pixels = keras.Input((6, 6, 3))
    x = keras.layers.Conv2D(5, 3, padding="same", name="stage1")(keras.layers.Rescaling(1 / 255)(pixels))
    keras.Model(pixels, keras.layers.Dense(10)(keras.layers.Flatten()(x))).save("teacher.keras")
    keras.Model(pixels, keras.layers.Flatten()(x), name="net_headless").save("headless.keras")
