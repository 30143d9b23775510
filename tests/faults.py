"""Kills a run again and again, and checks that it still ends as an unbroken one does. Too slow for the quick tests.

python -m tests.faults [--kills=200] [--seed=0]
"""

import argparse
import collections
import importlib
import json
import multiprocessing
import os
import random
import runpy
import sys
import time
from pathlib import Path

import numpy as np

import framework
from tests.support import (
    config_flag,
    crd_look_sam,
    last_logged_step,
    saved,
    scratch_folder,
    spawned,
    start,
    wait_until,
    without_timing,
)

EPOCHS_PER_KILL, STEPS_PER_EPOCH = 2, 12


def fork_run(flag):
    """The command, in a copy of this process. Importing TensorFlow afresh would be half of the test's time."""

    def run():
        with Path("broken.log").open("w") as output:
            os.dup2(output.fileno(), 2)
        sys.argv[1:] = [flag, "--workdir=broken"]
        runpy.run_module("framework.main", run_name="__main__")

    process = multiprocessing.get_context("fork").Process(target=run)
    process.start()
    return process


def kill_once(flag, moment, step, generator):
    """Kills the run as it starts, or else soon after `step`. Returns whether that cut a checkpoint in the writing."""

    def partial_files():
        return set(Path("broken/checkpoints").glob(".partial-*"))

    def logged_size():
        return Path("broken/train.log").stat().st_size if Path("broken/train.log").exists() else 0

    def has_arrived():
        return logged_size() > before and last_logged_step("broken") >= step

    leftovers, before, process = partial_files(), logged_size(), fork_run(flag)
    try:
        if moment == "start-up":
            time.sleep(generator.uniform(0, 3))
        else:
            wait_until(lambda: has_arrived() or not process.is_alive())
            time.sleep(generator.uniform(0, 0.02))
        while moment == "saving" and process.is_alive() and not partial_files() - leftovers:
            pass
    finally:
        process.kill()
        process.join()
    assert process.exitcode == -9, f"the run ended before it could be killed: {Path('broken.log').read_text()}"
    assert not Path("broken/summary.json").exists(), "the run had finished"
    return bool(partial_files() - leftovers)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    generator, kills = random.Random(arguments.seed), arguments.kills
    total = kills * EPOCHS_PER_KILL * STEPS_PER_EPOCH
    # One kill in each equal stretch of the run, and the last as it writes its results.
    steps = [int((number + generator.random()) * total / kills) for number in range(kills - 1)] + [total]
    moments = [*generator.choices(["start-up", "training", "saving"], [1, 2, 2], k=kills - 1), "finishing"]
    os.environ["CUDA_VISIBLE_DEVICES"] = "-1"  # CUDA does not survive a fork. tests/gpu.py kills runs on a GPU.
    framework.load_tensorflow()
    importlib.import_module("keras")
    with scratch_folder():
        data = {
            "dataset": {"name": "digits"},
            "train_examples": 16 * STEPS_PER_EPOCH,
            "epochs": kills * EPOCHS_PER_KILL,
        }
        flag = config_flag(crd_look_sam(**data, log_every_steps=3, checkpoint_every_steps=5))
        whole = json.loads(start(flag, "--workdir=whole").communicate()[0])
        torn, reached = 0, []
        for moment, step in zip(moments, steps, strict=True):
            torn += kill_once(flag, moment, step, generator)
            reached.append(last_logged_step("broken"))
            print(f"kill {len(reached)}: {moment}, at step {reached[-1]} of {total}", flush=True)
        broken = json.loads(spawned(flag, "--workdir=broken").stdout)
        tenths = np.histogram(reached, 10, (0, total))[0].tolist()
        print(f"{dict(collections.Counter(moments))}; {torn} cut a save; in each tenth of the run: {tenths}")
        print(f"killed:   {broken['weights_sha256']}\nunbroken: {whole['weights_sha256']}, {whole['final']}")
        assert min(tenths) >= kills // 20, "the kills missed a part of the run"
        assert broken["weights_sha256"] == whole["weights_sha256"] and broken["best"] == whole["best"]
        np.testing.assert_equal(saved("broken"), saved("whole"))
        assert without_timing("broken") == without_timing("whole")
        print("The weights, the rest of the state, the best epoch and every line of metrics are the same.")


if __name__ == "__main__":
    main()
