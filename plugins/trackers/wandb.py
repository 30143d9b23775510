import os
from collections.abc import Mapping
from typing import Any, Literal

from framework import Stopped, TrackedRun, Tracker, register

from ._clients import metrics_of, require


@register("tracker", "wandb")
class WeightsAndBiases(Tracker):
    """Logs to Weights & Biases. Options that are left empty follow its own settings, such as WANDB_MODE."""

    def __init__(
        self, *, project: str = "", entity: str = "", group: str = "", mode: Literal["online", "offline"] | None = None
    ) -> None:
        require("wandb")
        self._options: dict[str, Any] = {"project": project, "entity": entity, "group": group, "mode": mode}

    def start(self, run: TrackedRun) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")  # The user named their tracker, and no other service.
        import wandb

        self._run = wandb.init(
            **{name: value for name, value in self._options.items() if value},
            id=run.id,
            resume="allow",
            name=f"{run.folder.parent.name}/{run.folder.name}",
            dir=run.folder,
            config=dict(run.settings),
            reinit="create_new",
            # It would keep the command line and the checkout's changes in the run's folder, which may be shared.
            settings=wandb.Settings(silent=True, console="off", x_disable_meta=True, save_code=False),
        )
        # Its own step can only rise, and ours goes back after a kill.
        self._run.define_metric("*", step_metric="step")

    def write(self, line: Mapping[str, Any]) -> None:
        self._run.log({"step": line["step"], **metrics_of(line)})

    def finish(self, summary: Mapping[str, Any] | None) -> None:
        if summary is None:  # With any exit code but 0, W&B then shows it as preempted.
            self._run.mark_preempting()
        self._run.summary.update(dict(summary or {}))
        self._run.finish(Stopped.exit_status if summary is None else 0)

    def fail(self, error: str) -> None:
        self._run.summary.update({"error": error})
        self._run.finish(1)
