"""Stillhouse as a contender: a whole run, its bare step on a fixed batch, its input pipeline alone, or a bank."""

import itertools
import json
import sys
from collections.abc import Iterator
from typing import Any
from unittest import mock

import numpy as np

import framework

from .turns import Gate


def whole_run(spec: dict[str, Any], gate: Gate) -> None:
    """A log line ends each turn, so the device is idle when the loop asks for the next turn's first batch.

    With `arms`, which are changes to the config, several runs train together.
    """
    config = spec["config"] | {"schedule": {"name": "constant", "learning_rate": 0.01}, "log_every_steps": gate.steps}
    experiments = [framework.Experiment(config | arm) for arm in spec.get("arms", [{}])]
    runs = {f"{spec['workdir']}/{place}": each for place, each in enumerate(experiments)}
    batches = type(experiments[0].batches)
    between = batches.between

    def gated(own: Any, first_step: int, last_step: int) -> Iterator[Any]:
        for step, shares in enumerate(between(own, first_step, last_step), first_step):
            yield shares
            gate(step + 1)

    with mock.patch.object(batches, "between", gated):
        framework.train_together(runs)


def bare_step(spec: dict[str, Any], gate: Gate) -> None:
    experiment = framework.Experiment(spec["config"])
    step, batch = experiment.make_step(), experiment.batches.at(0)
    for number in itertools.count():
        if number % gate.steps == 0:
            step.wait()
        gate(number)
        step(batch, number)


def input_alone(spec: dict[str, Any], gate: Gate) -> None:
    for number, _ in enumerate(framework.Experiment(spec["config"]).batches.between(0, sys.maxsize)):
        gate(number)


def bank(spec: dict[str, Any], gate: Gate) -> None:
    """A turn is a piece of a bank, as `make_bank` computes it. No batch is then worked on between the turns."""
    experiment = framework.Experiment(spec["config"])
    classifier = experiment.inference.classifier(experiment.student)
    rows = np.arange(gate.steps * experiment.settings.eval_batch_size)
    for turn in itertools.count(1):
        list(experiment.inference.logits([classifier], experiment.dataset.train, rows))
        gate(turn * gate.steps)


if __name__ == "__main__":
    given = json.loads(sys.argv[1])
    framework.log.setLevel("WARNING")
    contenders = {"run": whole_run, "step": bare_step, "input": input_alone, "bank": bank}
    contenders[given["what"]](given, Gate(given["steps"]))
