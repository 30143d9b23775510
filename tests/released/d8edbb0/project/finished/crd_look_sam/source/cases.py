"""The frozen runs and searches. Each is stored finished, and stopped early in its default workdir."""

COMMON = {
    "plugins": ["my_network.py"],
    "epochs": 2,
    "batch_size": 16,
    "micro_batch_size": 8,
    "log_every_steps": 2,
    "keep_checkpoints": 1,
    "weight_decay": 1e-3,
    "model": "small",
    "schedule": {"name": "constant", "learning_rate": 0.02},
}
DATA = {"dataset": {"name": "npz", "path": "data.npz"}}
ONLINE = {"name": "online", "sources": ["trained.keras"], "scan": False}
LINEAR = COMMON | {"model": "linear", "plugins": []}
CASES = {
    "crd_look_sam": COMMON | {
        "loss": {"name": "crd", "feature": "stage1", "negatives": 16, "size": 8, "temperature": 0.5},
        "teacher": {"name": "ema", "decay": 0.5},
        "optimizer": {"name": "look_sam", "k": 2},
        "ema_decay": 0.5,
    },
    "subset": LINEAR | {"holdout": 0.25, "train_examples": 32, "batch_size": 8, "micro_batch_size": 0},
    "fitnet": COMMON | {"loss": "fitnet", "teacher": ONLINE, "schedule": {"name": "step", "learning_rate": 1e-3}},
    "bank": LINEAR | {"loss": "kd", "teacher": {"name": "bank", "path": "bank.npy", "scan": False}},
    "cached_teacher": LINEAR | {
        "loss": "multi_view_kd",
        "teacher": {"name": "snapshots", "count": 2, "experiment": LINEAR | {"epochs": 1, "micro_batch_size": 0}},
    },
    "search": {
        "model": "pretrained",
        "init_from": "trained.keras",
        "keep_checkpoints": 1,
        "pruner": {"name": "l1", "keep": 0.4, "teachers": 1},
    },
}


def get_config(case):
    return DATA | CASES[case]
