"""The mode that takes a few steps without a graph, so that a plugin can be inspected as it runs."""

from typing import Any

from ..base.console import log
from ..engine.loss_checks import UPDATE_METRICS
from ..engine.step import Step
from ..run.lifecycle import Runnable, as_experiment, command


@command()
def debug(config: Runnable, steps: int = 1) -> list[dict[str, Any]]:
    """Takes a run's first steps eagerly on one device, and returns each step's metrics. It writes no run folder.

    The loss and the optimizer get real tensors, so `print`, `.numpy()` and `breakpoint()` work in them.
    """
    requested = as_experiment(config)
    experiment = requested.replace(xla="off", replicas=1, micro_batch_size=requested.micro_batch_size)
    log.info("The loss is first called on zeros, to check its shapes and build any layers that it has.")
    _ = experiment.method
    experiment.prepare_teacher()
    learner, lines = experiment.make_learner(), []
    for number in range(min(steps, experiment.plan.total_steps)):
        epoch, steps_done = divmod(number, experiment.plan.steps_per_epoch)
        if experiment.order.reads_memory and not steps_done:
            experiment.order.begin(epoch, learner.store.memory.to_arrays())
        log.info("Step %d, on real examples:", number + 1)
        Step([learner]).eagerly(experiment.batches.at(number), number)
        metrics = learner.store.take_metric_sums()
        lines.append({"step": number + 1} | {key: metrics[key] for key in metrics if key not in UPDATE_METRICS})
    return lines
