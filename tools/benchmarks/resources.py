"""Suites for start-up time and memory."""

import numpy as np

from framework import RunFolder

from . import inputs
from .launch import launch
from .options import Options, print_heading, print_row
from .turns import Contender, describe, take_turns

STEPS_PER_EPOCH = inputs.CIFAR_EXAMPLES // 128


def start_and_memory(options: Options) -> None:
    config = inputs.cifar_config(options.data_dir or inputs.random_cifar(options.scratch / "cifar", 10_000))
    print_heading("figure", "measured", "target")
    starts = [launch(config, options.scratch / f"start{number}", 2).seconds_to_first_step for number in range(4)]
    # Past one evaluation and checkpoint.
    whole = launch(config, options.scratch / "epoch", STEPS_PER_EPOCH + 10)
    print_row(
        "seconds from the command to the first step", describe([*starts, whole.seconds_to_first_step], 1), "under 10"
    )
    print_row("peak resident memory over an epoch, GB", f"{whole.peak_resident:.2f}", "under 2")

    # A leak would be in the loop, the input or the evaluation, so a tiny model shows it soonest.
    tiny = config | {"model": {"name": "resnet", "depth": 8, "width": 0.125}, "train_examples": 12_800}
    long = launch(tiny, options.scratch / "long", 2000)
    quarters = [f"{max(quarter):.2f}" for quarter in np.array_split(long.memory_in_training, 4)]
    print_row("peak memory in each quarter of 2,000 steps and 20 evaluations, GB", ", ".join(quarters), "flat")

    pipeline = Contender("run_ours", {"what": "input", "config": config}, 128)
    rates = take_turns({"input": pipeline}, options.rounds, steps=STEPS_PER_EPOCH)["input"]
    print_row("images a second from the input pipeline alone", describe(rates, 0), "50,000 or more")


def accumulation(options: Options) -> None:
    config = inputs.cifar_config(inputs.random_cifar(options.scratch / "cifar", 10))
    print_heading("xla", "micro-batches x size", "peak memory, GB", "seconds to trace and compile")
    for xla, count, size in (("off", 2, 32), ("off", 32, 32), ("off", 2, 512), ("on", 2, 32), ("on", 32, 32)):
        workdir = options.scratch / f"{xla}-{count}x{size}"
        result = launch(config | {"xla": xla, "batch_size": count * size, "micro_batch_size": size}, workdir, 3)
        later_step = count * size / RunFolder(workdir).metrics()[-1]["examples_per_second"]
        print_row(
            xla, f"{count} x {size}", f"{max(result.memory):.2f}", f"{result.first_step_seconds - later_step:.1f}"
        )
