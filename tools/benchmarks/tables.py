"""The suite for a table of runs."""

import json
import os
import subprocess
import sys
from typing import Any

from . import inputs
from .options import Options, print_heading, print_row
from .speed import save_model
from .turns import WARM_UP_TURNS, Contender, describe, in_own_process, take_turns

BATCH_SIZE = 64
ARMS: list[dict[str, Any]] = [{"loss": name} for name in ("kd", "dkd", "dist", "attention_transfer")]


def four_students(options: Options) -> None:
    config = inputs.cifar_config(inputs.random_cifar(options.scratch / "cifar", 10), batch_size=BATCH_SIZE)
    teacher = options.scratch / "teacher.keras"
    in_own_process(save_model, config | {"model": {"name": "resnet", "depth": 32, "width": 4}}, teacher)
    config |= {"model": {"name": "resnet", "depth": 8, "width": 4}, "precision": options.precision, "loss": "kd"}
    config |= {"teacher": {"name": "online", "sources": [str(teacher)], "scan": False}}
    # No epoch ends within a turn.
    config["train_examples"] = min(BATCH_SIZE * options.steps * (options.rounds + WARM_UP_TURNS + 1), 50_000)

    def spec(name: str, arms: list[dict[str, Any]]) -> dict[str, Any]:
        return {"what": "run", "config": config, "arms": arms, "workdir": str(options.scratch / name)}

    contenders = {arm["loss"]: Contender("run_ours", spec(arm["loss"], [arm]), BATCH_SIZE) for arm in ARMS}
    contenders["together"] = Contender("run_ours", spec("together", ARMS), BATCH_SIZE)
    rates = take_turns(contenders, options.rounds, options.steps)
    together = rates.pop("together")
    in_turn = [1 / sum(1 / rate for rate in each) for each in zip(*rates.values(), strict=True)]
    print_heading("figure", "measured", "target")
    print_row("examples a second for all four, one after another", describe(in_turn, 1), "")
    print_row("examples a second for all four, together", describe(together, 1), "")
    ratios = [both / apart for both, apart in zip(together, in_turn, strict=True)]
    print_row("together / one after another", describe(ratios, 2), "1.7 or more")
    peaks = [_peak_memory(spec(f"memory{count}", ARMS[:count])) for count in (1, 2, 4)]
    print_row("peak memory of 1, 2 and 4 runs, GB", ", ".join(f"{each:.2f}" for each in peaks), "at most in proportion")


def _peak_memory(spec: dict[str, Any]) -> float:
    """Of the host, over one turn of three steps."""
    words = [sys.executable, "-m", f"{__package__}.run_ours", json.dumps(spec | {"steps": 3})]
    process = subprocess.Popen(words, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"a contender failed: {words!r}")
    return usage.ru_maxrss * 1024 / 1e9
