"""What trackers are told when a run ends badly, and when they themselves fail."""

import gzip
import http.server
import json
import sqlite3
import subprocess
import sys
import threading
from pathlib import Path

import pytest

import framework
from framework import DivergedError, RunFolder, TrackedRun, Tracker, register
from tests.support import acting_schedule, config_flag, environment, finish, spawned, tiny


@pytest.fixture
def service():
    """A tracker that is `down` for the calls of which that says so."""

    @register("tracker", "service")
    class Service(Tracker):
        calls, lines, down = [], [], staticmethod(lambda call: False)

        def start(self, run):
            assert not self.down("start")

        def write(self, line):
            assert not self.down(line)
            self.lines.append(line)

        def finish(self, summary):
            self.calls.append("stopped" if summary is None else "finished")

        def fail(self, error):
            self.calls.append(f"failed: {error}")

    return Service


@pytest.mark.slow
def test_a_tracker_hears_how_each_start_ended(service):
    acting_schedule("failing", lambda step: 1 / (step - 2))
    framework.train(tiny(trackers="service"), "run", stop_at_step=1)
    framework.train(tiny(trackers="service"), "run")
    with pytest.raises(DivergedError):
        framework.train(tiny(trackers="service", weight_decay=1, schedule={"learning_rate": 1e30}), "diverged")
    with pytest.raises(ZeroDivisionError):
        framework.train(tiny(trackers="service", schedule="failing"), "crashed")
    assert [call[:16] for call in service.calls] == ["stopped", "finished", "failed: the loss", "failed: division"]


@pytest.mark.parametrize("method", ["start", "write"])
def test_a_tracker_catches_up_in_order_after_an_outage(service, method):
    failed, is_over = threading.Event(), threading.Event()

    def down(call):
        is_down = not is_over.is_set() and (call == "start" if method == "start" else call != "start")
        return is_down and not failed.set()

    service.down = staticmethod(down)
    acting_schedule("pacing", lambda step: step == 4 and failed.wait(60) and is_over.set())
    framework.train(tiny(trackers="service", schedule="pacing"), "run")
    assert is_over.is_set() and service.lines == RunFolder(Path("run")).metrics()


def test_what_a_tracker_has_missed_comes_from_the_file_on_a_resume(service, notes):
    service.down = staticmethod(lambda call: call != "start" and call["step"] > 2)
    framework.train(tiny(trackers="service"), "run", stop_at_step=5)
    assert len(service.lines) == 2 and "lacks some lines" in notes()
    service.down = staticmethod(lambda call: False)
    framework.train(tiny(trackers="service"), "run")
    assert service.lines == RunFolder(Path("run")).metrics()


def test_a_finished_run_delivers_what_it_owes_when_it_is_started_again(service):
    service.down = staticmethod(lambda call: True)
    framework.train(tiny(trackers="service"), "run")
    service.down = staticmethod(lambda call: False)
    for _ in range(2):
        framework.train(tiny(trackers="service"), "run")
    assert service.lines == RunFolder(Path("run")).metrics() and service.calls == ["finished"]


def test_a_line_that_is_always_rejected_costs_no_other(service):
    service.down = staticmethod(lambda call: call != "start" and call["split"] == "eval")
    framework.train(tiny(trackers="service"), "run")
    assert sorted(line["step"] for line in service.lines) == list(range(1, 9))


STARTING = """
import sys, time
from pathlib import Path
import mlflow.store.tracking.sqlalchemy_store
from framework import TrackedRun
from plugins.trackers.mlflow import MLflow
Path(sys.argv[1]).touch()
while not (Path("a").exists() and Path("b").exists()):
    time.sleep(0.01)
MLflow(uri="sqlite:///mlflow.db").start(TrackedRun(sys.argv[1], Path("run").absolute(), {}))
"""


@pytest.mark.slow
def test_mlflow_takes_two_runs_on_a_new_store_and_any_name(monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    options = {"env": environment(), "stderr": subprocess.PIPE}
    for process in [subprocess.Popen([sys.executable, "-c", STARTING, name], **options) for name in "ab"]:
        finish(process)
    from plugins.trackers.mlflow import MLflow

    tracker = MLflow(uri=f"sqlite:///{Path('mlflow.db').absolute()}")
    tracker.start(TrackedRun("a", Path("run").absolute(), {}))
    names = ["acc@1", "acc_1", "acc#1", "f(x)", "recall/cat", "../up", "a//b/", "n" * 300]
    tracker.write({"step": 1, "split": "eval"} | dict(zip(names, range(8), strict=True)))
    store = sqlite3.connect("mlflow.db")
    metrics = dict(store.execute("select key, value from metrics"))
    assert sorted(metrics.values()) == list(range(8)) and len(store.execute("select * from runs").fetchall()) == 2
    assert (metrics["eval/acc_1"], metrics["eval/f_x_"], metrics["eval/recall/cat"]) == (1, 3, 4)


@pytest.fixture
def wandb_server():
    """Enough of W&B's server, on loopback. It yields its variables, and what was streamed to it."""
    streamed = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            body = gzip.decompress(body) if self.headers.get("Content-Encoding") == "gzip" else body
            streamed.extend([json.loads(body)] if "file_stream" in self.path else [])
            run = {"id": "1", "name": "run", "project": {"id": "1", "name": "p", "entity": {"id": "1", "name": "me"}}}
            answers = {"upsertBucket": {"bucket": run}, "createRunFiles": {"runID": "run", "files": []}}
            reply = json.dumps({"data": {key: each for key, each in answers.items() if key.encode() in body}}).encode()
            self.send_response(200)
            self.send_header("Content-Length", str(len(reply)))
            self.end_headers()
            self.wfile.write(reply)

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        variables = {"WANDB_BASE_URL": address, "WANDB_API_KEY": "x" * 40, "no_proxy": "127.0.0.1"}
        yield variables | {"WANDB_X_DISABLE_STATS": "true", "WANDB_X_DISABLE_MACHINE_INFO": "true"}, streamed
        server.shutdown()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flag", "status", "told", "state"),
    [("--config.schedule.learning_rate=1e30", 1, [1], "FAILED"), ("--stop_at_step=2", 0, [True, 75], "KILLED")],
)
def test_the_real_clients_show_a_diverged_run_as_failed_and_a_stopped_one_as_unfinished(
    wandb_server, flag, status, told, state
):
    variables, streamed = wandb_server
    trackers = {"wandb": {"project": "p", "mode": "online"}, "mlflow": {"uri": "sqlite:///mlflow.db"}}
    spawned(config_flag(tiny(trackers=trackers, weight_decay=1)), flag, status=status, **variables)
    assert [each[key] for each in streamed for key in ("preempting", "exitcode") if key in each] == told
    assert sqlite3.connect("mlflow.db").execute("select status from runs").fetchall() == [(state,)]
