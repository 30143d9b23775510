import contextlib
import os
import re
import time
from collections.abc import Mapping
from typing import Any

from filelock import FileLock

from framework import TrackedRun, Tracker, digest, register

from ._clients import metrics_of, require

ID_TAG = "stillhouse_id"
# MLflow allows 250 characters.
MAX_NAME = 240


@register("tracker", "mlflow")
class MLflow(Tracker):
    """Logs to MLflow at `uri`, such as sqlite:///mlflow.db or a server. Without one, MLFLOW_TRACKING_URI applies."""

    def __init__(self, *, uri: str = "", experiment: str = "stillhouse") -> None:
        require("mlflow")
        self._uri, self._experiment = uri, experiment

    def start(self, run: TrackedRun) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")  # The user named their tracker, and no other service.
        from mlflow import MlflowClient, MlflowException, get_tracking_uri
        from mlflow.entities import Param

        # MLflow makes the tables of a new database without a lock.
        file = re.fullmatch(r"sqlite.*?:///([^?]+).*", self._uri or get_tracking_uri())
        with FileLock(f"{file[1]}.lock") if file else contextlib.nullcontext():
            client = self._client = MlflowClient(self._uri or None)
            with contextlib.suppress(MlflowException):  # It exists, or another run of the sweep has just made it.
                client.create_experiment(self._experiment)
        experiment = client.get_experiment_by_name(self._experiment)
        if experiment is None:
            raise LookupError(f"the experiment {self._experiment} could not be made")
        name, place = f"{run.folder.parent.name}/{run.folder.name}", experiment.experiment_id
        earlier = client.search_runs([place], f"tags.{ID_TAG} = '{run.id}'")
        own = earlier[0] if earlier else client.create_run(place, tags={ID_TAG: run.id}, run_name=name)
        self._id = own.info.run_id
        client.update_run(self._id, "RUNNING")
        if not own.data.params:
            client.log_batch(self._id, params=[Param(key, str(value)) for key, value in run.settings.items()])

    def write(self, line: Mapping[str, Any]) -> None:
        from mlflow.entities import Metric

        now, metrics = int(1000 * time.time()), _with_valid_names(metrics_of(line))
        self._client.log_batch(self._id, [Metric(key, value, now, line["step"]) for key, value in metrics.items()])

    def finish(self, summary: Mapping[str, Any] | None) -> None:
        self._client.set_terminated(self._id, "FINISHED" if summary else "KILLED")

    def fail(self, error: str) -> None:
        self._client.set_terminated(self._id, "FAILED")


def _with_valid_names(metrics: dict[str, float]) -> dict[str, float]:
    """One name that MLflow rejects would cost the whole line. So acc@1 becomes acc_1, unless that is taken."""
    valid: dict[str, float] = {}
    for name, value in metrics.items():
        plain = re.sub(r"[^\w.\- :/]|(?<=/)[./]|/$", "_", name)[:MAX_NAME]
        is_taken = plain != name and (plain in metrics or plain in valid)
        valid[f"{plain}_{digest(name)[:6]}" if is_taken else plain] = value
    return valid
