"""The suite for data of ImageNet's size."""

import json
from pathlib import Path

import numpy as np

from ..records import write_shards
from . import inputs
from .launch import launch
from .options import Options, print_heading, print_row

RECORDS_PER_SHARD = 1250
BATCH_SIZE = 128


def imagenet_size(options: Options) -> None:
    records = inputs.noise_records(8)
    print_heading("records", "first start, s", "later start, s", "resume at 90%, s", "peak memory, GB")
    for shards in (1, 102, 1024):
        folder, examples = options.scratch / f"shards{shards}", shards * RECORDS_PER_SHARD
        write_shards(folder, "train", [(records * 2)[:RECORDS_PER_SHARD]] * shards)
        write_shards(folder, "validation", [records])
        distil = inputs.sparse_bank(options.scratch / f"bank{shards}.npy", examples, 1000)
        config = inputs.shards_config(folder, 8, model="linear", batch_size=BATCH_SIZE, **distil)

        first = launch(config, options.scratch / f"first{shards}", 2)
        workdir = options.scratch / f"later{shards}"
        later = launch(config, workdir, 2)
        far = int(0.9 * (examples // BATCH_SIZE))
        _move_checkpoint(workdir, far)
        resumed = launch(config, workdir, far + 100)
        runs = (first, later, resumed)
        seconds = (f"{run.seconds_to_first_step:.1f}" for run in runs)
        print_row(f"{examples:,}", *seconds, f"{max(max(run.memory) for run in runs):.2f}")


def _move_checkpoint(workdir: Path, step: int) -> None:
    """Makes the latest checkpoint claim a later step. The position in the data follows from that number alone."""
    latest = max((workdir / "checkpoints").glob("step_*.npz"))
    with np.load(latest) as stored:
        members = dict(stored)
    members["progress"] = np.array(json.dumps(json.loads(members["progress"].item()) | {"step": step}))
    np.savez(latest.with_name(f"step_{step:09d}.npz"), **members)
