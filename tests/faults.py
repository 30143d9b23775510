"""Kills a run again and again, and checks that it still ends as an unbroken one does. Too slow for the quick tests.

python -m tests.faults [--kills=50] [--seed=0]
"""

import argparse
import collections
import json
import os
import random
import tempfile
import time
from pathlib import Path

from tests.support import command, config_flag, kd_sam, start, wait_until, without_timing


def kill_once(flags, moment, generator):
    """Returns whether the kill cut a checkpoint in the writing."""

    def partial_files():
        return set(Path("broken/checkpoints").glob(".partial-*"))

    def logged_at():
        return Path("broken/train.log").stat().st_size if Path("broken/train.log").exists() else 0

    leftovers, before, process = partial_files(), logged_at(), start(*flags)
    if moment == "start-up":
        time.sleep(generator.uniform(0, 6))
    else:
        wait_until(lambda: logged_at() > before, process)
        time.sleep(generator.uniform(0, 0.3))
    while moment == "saving" and process.poll() is None and not partial_files() - leftovers:
        pass
    assert process.poll() is None, f"the run ended before it could be killed: {process.communicate()}"
    process.kill()
    process.communicate()
    return bool(partial_files() - leftovers)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    generator = random.Random(arguments.seed)
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        os.environ["STILLHOUSE_CACHE"] = scratch
        schedule = {"name": "step", "learning_rate": 0.05}
        config = kd_sam(epochs=15 * arguments.kills, schedule=schedule, ema_decay=0.9)
        flags = [config_flag(config | {"log_every_steps": 3, "checkpoint_every_steps": 5})]
        moments = generator.choices(["start-up", "training", "saving"], [1, 2, 2], k=arguments.kills)
        torn = sum(kill_once([*flags, "--workdir=broken"], moment, generator) for moment in moments)
        reached = without_timing("broken")[-1]["step"]
        broken, whole = (json.loads(command(*flags, f"--workdir={name}").stdout) for name in ("broken", "whole"))
        print(
            f"{dict(collections.Counter(moments))}; {torn} cut a save; the last at step {reached} of {whole['steps']}"
        )
        print(f"killed:   {broken['weights_sha256']}\nunbroken: {whole['weights_sha256']}")
        assert broken["weights_sha256"] == whole["weights_sha256"] and broken["best"] == whole["best"]
        assert without_timing("broken") == without_timing("whole")
        print("The weights, the best epoch and every line of metrics are the same.")


if __name__ == "__main__":
    main()
