"""Small experiments, files and processes for the tests."""

import contextlib
import importlib
import io
import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from PIL import Image

import framework
from framework import ArraySplit, Dataset, InputError, RunFolder
from framework.cli.commands import exit_status_of
from framework.cli.flagfiles import split_overrides

ROOT = Path(__file__).parent.parent
REFERENCE = ROOT / "tests" / "reference"
SMALL_NET = str(ROOT / "tests" / "small_net.py")
DATA = dict(np.load(REFERENCE / "data.npz"))
BANK = {"name": "bank", "path": str(REFERENCE / "bank.npy")}


def tiny(**changes):
    """Softmax regression on the 64 synthetic 6x6 images of the reference cases: four steps an epoch."""
    return {
        "epochs": 2,
        "batch_size": 16,
        "log_every_steps": 1,
        "dataset": {"name": "npz", "path": str(REFERENCE / "data.npz")},
        "model": {"name": "linear"},
        "schedule": {"name": "constant", "learning_rate": 0.05},
    } | changes


def small(**changes):
    """The same with batch norm, dropout and augmentation."""
    model = {"plugins": [SMALL_NET], "model": {"name": "small_net"}}
    return tiny(**model, weight_decay=1e-3, augmentation={"name": "crop_flip", "padding": 1, "contrast": 0.2}) | changes


def kd_sam(**changes):
    methods = {"views": 2, "loss": "multi_view_kd", "teacher": BANK, "optimizer": "sam"}
    return small(**methods, epochs=3, micro_batch_size=4) | changes


def crd_look_sam(**changes):
    """Every kind of state: a memory, modules, statistics of loss and optimizer, a moving teacher and an average."""
    crd = {"name": "crd", "feature": "stage1", "negatives": 16, "size": 8, "temperature": 0.5}
    methods = {
        "loss": {"name": "sum", "first": "kd", "second": crd},
        "teacher": {"name": "ema", "decay": 0.5},
        "optimizer": {"name": "look_sam", "k": 3},
        "schedule": {"name": "cosine", "learning_rate": 0.01},
    }
    return small(**methods, views=2, micro_batch_size=4, ema_decay=0.5, clip_norm=5) | changes


def last_logged_step(workdir):
    """From train.log, which only grows. It is 0 before the first line."""
    with contextlib.suppress(FileNotFoundError), Path(workdir, "train.log").open("rb") as file:
        file.seek(max(file.seek(0, os.SEEK_END) - 2000, 0))
        return int([0, *re.findall(rb"step (\d+)/", file.read())][-1])
    return 0


def logged(workdir, split="train", key="loss"):
    return [line[key] for line in RunFolder(Path(workdir)).metrics() if line["split"] == split]


def without_timing(workdir):
    lines, timed = RunFolder(Path(workdir)).metrics(), ("examples_per_second", "input_wait")
    return [{key: value for key, value in line.items() if key not in timed} for line in lines]


def saved(workdir, step=None):
    """The arrays of a checkpoint, by default the latest, read without the product."""
    number = "*" if step is None else f"{step:09d}"
    with np.load(max(Path(workdir).glob(f"checkpoints/step_{number}.npz"))) as stored:
        return {name: stored[name] for name in stored.files if name != "progress"}


def group(arrays, *names):
    return np.concatenate([array.ravel() for key, array in arrays.items() if key.partition("/")[0] in names])


def assert_has(metrics, expected, tolerance):
    """Today's metrics may have more keys than a release's."""
    assert {key: metrics[key] for key in expected} == pytest.approx(expected, abs=tolerance)


def snapshot(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def dataset(**section):
    return framework.Experiment({"dataset": section, "model": "linear"}).dataset


class WatchedSplit(ArraySplit):
    """Calls `on_read(indices)`, so that a test can act while the product reads."""

    def __init__(self, images, labels, on_read):
        super().__init__(images, labels)
        self.on_read = on_read

    def read(self, indices):
        self.on_read(indices)
        return super().read(indices)


def watched_dataset(on_train=lambda indices: None, on_test=lambda indices: None, copies=1):
    """The reference data, with its training split `copies` times as long."""
    images, labels = np.tile(DATA["x_train"], (copies, 1, 1, 1)), np.tile(DATA["y_train"], copies)
    return Dataset.from_arrays(
        WatchedSplit(images, labels, on_train), WatchedSplit(DATA["x_test"], DATA["y_test"], on_test)
    )


def documented(kind):
    """The names of the plugins that the manual lists. A user's new file in plugins/ must not fail the tests."""
    page = (ROOT / "docs" / "plugin_reference.md").read_text()
    return set(re.findall(r"^\| \[`(.+?)`\]", page.partition(f"## `{kind}`")[2].partition("\n## ")[0], re.MULTILINE))


def acting_schedule(name, act):
    """Registers a constant schedule that calls `act(step)` in training, and not when the run's identity is made."""

    def rate(step):
        if any(frame.f_code.co_name == "_take_step" for frame, _ in traceback.walk_stack(None)):
            act(step)
        return 0.05

    framework.register("schedule", name)(lambda: rate)


def signal_self(*_):
    os.kill(os.getpid(), signal.SIGINT)
    os.kill(os.getpid(), signal.SIGUSR1)


@contextlib.contextmanager
def refused(*fragments):
    with pytest.raises(InputError) as caught:
        yield
    for fragment in fragments:
        assert str(fragment) in str(caught.value)


def encoded(pixels, kind="PNG", mode=None, **options):
    image, file = Image.fromarray(pixels), io.BytesIO()
    (image.convert(mode) if mode else image).save(file, kind, **options)
    return file.getvalue()


def picture(seed, height=24, width=32):
    """Smooth, so that lossy formats keep it."""
    coarse = np.random.default_rng(seed).integers(0, 256, (2, 2, 3), np.uint8)
    return np.asarray(Image.fromarray(coarse).resize((width, height), Image.BILINEAR))


def hollow_jpeg():
    """Its header and its end are in order, so only decoding shows that its quantisation tables are missing."""
    jpeg = encoded(picture(0), "JPEG")
    return jpeg[: jpeg.index(b"\xff\xdb")] + jpeg[jpeg.index(b"\xff\xc0") :]


def put_file(path, data):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(data.encode() if isinstance(data, str) else data)


def examples_of(loaded, split):
    """Each example's image file and class name."""
    names = [loaded.class_names[label] for label in split.labels]
    return list(zip(split.read(np.arange(len(split))).tolist(), names, strict=True))


def mutations(data, seed, count):
    """Copies of `data` with a bit flipped, the end cut off, a stretch overwritten or bytes added."""
    generator = np.random.default_rng(seed)
    for number in range(count):
        edited, at = bytearray(data), int(generator.integers(min(len(data), 160) if number % 3 == 0 else len(data)))
        if number % 4 == 0:
            edited[at] ^= 1 << int(generator.integers(8))
        elif number % 4 == 1:
            del edited[at:]
        elif number % 4 == 2:
            edited[at : at + 8] = generator.bytes(8)
        else:
            edited[at:at] = generator.bytes(int(generator.integers(1, 9)))
        yield bytes(edited)


def config_flag(config, name="config"):
    path = Path(f"{name}.py").absolute()
    path.write_text(f"from ml_collections import ConfigDict\n\ndef get_config():\n    return ConfigDict({config!r})\n")
    return f"--config={path}"


def environment(**extra):
    """PYTHONPATH, which is the project unless given, goes before the inherited one, where the libraries may be."""
    folders = [extra.pop("PYTHONPATH", str(ROOT)), os.environ.get("PYTHONPATH")]
    return os.environ | extra | {"PYTHONPATH": os.pathsep.join(filter(None, folders))}


def start(*flags, module="framework.main", prefix=(), stderr=subprocess.PIPE, **variables):
    """A run that logs much must not have a pipe for its `stderr`, unless someone reads it."""
    words = [*prefix, sys.executable, "-m", module, *map(str, flags)]
    return subprocess.Popen(words, env=environment(**variables), stdout=subprocess.PIPE, stderr=stderr, text=True)


@contextlib.contextmanager
def scratch_folder():
    """For the checks that are commands, and so have no fixtures."""
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        os.environ["STILLHOUSE_CACHE"] = scratch
        yield Path(scratch)


def finish(process, status=0):
    try:
        stdout, stderr = process.communicate(timeout=300)
    finally:
        process.kill()
    assert process.returncode == status, stderr
    return subprocess.CompletedProcess(process.args, status, stdout, stderr)


def spawned(*flags, status=0, **options):
    """A command in a real process, which costs seconds. It is for signals, locks, workers and fresh imports."""
    return finish(start(*flags, **options), status)


def command(*flags, status=0, module="framework.main"):
    """The same within this process."""
    loaded, stdout, stderr = importlib.import_module(module), io.StringIO(), io.StringIO()
    loaded.FLAGS.unparse_flags()
    words = [module, *map(str, flags)]
    with mock.patch.object(sys, "argv", words), contextlib.redirect_stdout(stdout), contextlib.redirect_stderr(stderr):
        found = exit_status_of(loaded.main, loaded.FLAGS)
    assert found == status, stderr.getvalue()
    return subprocess.CompletedProcess(words, status, stdout.getvalue(), stderr.getvalue())


def tool(name, *flags):
    """What `python -m tools.NAME` prints, from this process. Its errors are raised."""
    module = importlib.import_module(name if "." in name else f"tools.{name}")
    overrides, words = split_overrides(list(map(str, flags)))
    module.FLAGS.unparse_flags()
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        module.main(module.FLAGS([name, *words])[1:], overrides)
    return printed.getvalue()


def tf_configs(count):
    with contextlib.ExitStack() as held:
        sockets = [held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        workers = [f"127.0.0.1:{each.getsockname()[1]}" for each in sockets]
    tasks = ({"type": "worker", "index": index} for index in range(count))
    return [json.dumps({"cluster": {"worker": workers}, "task": task}) for task in tasks]


def wait_until(condition, *processes, seconds=240):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        assert all(process.poll() is None for process in processes), [p.communicate() for p in processes]
        time.sleep(0.02)
