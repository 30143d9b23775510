"""XLA's flags, and the cache of what it compiles."""

import contextlib
import hashlib
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from framework import ArraySplit, Dataset, Experiment
from framework.base.xla_flags import use_cuda_graphs
from framework.hardware import programs
from framework.hardware.devices import configure_kernels, tensor_float_32
from framework.hardware.programs import Program
from tests.support import config_flag, environment, logged, small, spawned, tiny

HOST = "/device:CPU:0"
CONCURRENT = "--xla_gpu_command_buffer_scheduling_mode=CONCURRENT"


def stored():
    return {path: path.stat().st_mtime_ns for path in Path("cache/compiled").glob("*/*")}


def compilations(stderr):
    """TensorFlow says so whenever it stores a program that it had to compile."""
    return stderr.count("Serializing and saving cache entry")


def train(config, workdir, *flags):
    variables = {"TF_CPP_MIN_LOG_LEVEL": "0", "TF_CPP_VMODULE": "device_executable_persistor=1"}
    return spawned(config_flag(config), f"--workdir={workdir}", *flags, **variables).stderr


@pytest.mark.slow
def test_a_later_run_compiles_nothing_and_a_damaged_program_is_compiled_again():
    config = small(xla="on", micro_batch_size=4)
    assert compilations(train(config, "first")) == 2, "the step and the evaluation"
    before = stored()
    # Another seed, learning rate and length, as in a sweep.
    other = config | {"seed": 1, "epochs": 1, "schedule": {"name": "cosine", "learning_rate": 0.3}}
    assert compilations(train(other, "other")) == 0 and stored() == before

    largest = max(before, key=lambda path: path.stat().st_size)
    largest.write_bytes(largest.read_bytes()[:-100])
    assert compilations(train(config, "again")) == 1
    assert logged("again") == logged("first")


def test_all_that_decides_a_program_is_in_its_key(monkeypatch):
    def entries_after(factor):
        program = Program(lambda x: [x @ x * factor], HOST, HOST, jit_compile=True)
        assert program(np.ones((1, 1), np.float32))[0].numpy() == np.float32(factor)
        return len(list(Path("cache/compiled").glob("[!.]*")))

    assert [entries_after(1.25), entries_after(1.25), entries_after(1.5)] == [1, 1, 2]
    with tensor_float_32(True):
        assert entries_after(1.25) == 3
    try:
        configure_kernels(deterministic=False)
        assert entries_after(1.25) == 4
    finally:
        configure_kernels(deterministic=True)
    keys = []
    monkeypatch.setattr(programs, "_through_cache", lambda key: keys.append(key) or contextlib.nullcontext())
    monkeypatch.setattr(programs, "_machine", programs._machine.__wrapped__)
    for gpu in ("H100", "A100"):
        monkeypatch.setattr(programs, "describe_processor", lambda gpu=gpu: {"gpus": [gpu]})
        entries_after(1.25)
    assert len(set(keys)) == 2


def test_a_cache_that_cannot_be_written_costs_only_the_compiling(notes):
    Path("cache").write_text("a file")
    assert Program(lambda x: [x + 7.5], HOST, HOST, jit_compile=True)(np.zeros((), np.float32))[0].numpy() == 7.5
    assert "is not kept" in notes()


@pytest.mark.slow
def test_a_program_that_cannot_be_loaded_is_compiled_again():
    script = f"""
import numpy as np, framework
framework.load_tensorflow()
from framework.hardware.programs import Program
print(Program(lambda x: [x + 8.5], "{HOST}", "{HOST}", jit_compile=True)(np.zeros((), np.float32))[0].numpy())
"""
    for _ in range(2):
        assert subprocess.check_output([sys.executable, "-c", script], env=environment()) == b"8.5\n"
        for file in stored():  # As if another machine had written it: whole, but of no use.
            file.unlink()
            file.with_name(f"{hashlib.sha256(b'').hexdigest()}-{file.name.partition('-')[2]}").touch()


def test_an_operation_that_xla_lacks_is_shown_in_its_source():
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"test_programs\.py"):
        Program(lambda x: [tf.as_string(x)], HOST, HOST, jit_compile=True)(np.zeros(()))


@pytest.mark.parametrize(("side", "theirs", "is_concurrent"), [(64, "", True), (65, "", False), (65, CONCURRENT, True)])
def test_large_images_get_no_concurrent_kernels_unless_asked(monkeypatch, side, theirs, is_concurrent):
    monkeypatch.setenv("XLA_FLAGS", theirs)
    use_cuda_graphs()
    split = ArraySplit(np.zeros((16, side, side, 1), np.uint8), np.arange(16) % 2)
    assert Experiment(tiny(), Dataset.from_arrays(split, split)).plan
    assert (CONCURRENT in os.environ["XLA_FLAGS"]) == is_concurrent and "CONVOLUTION" in os.environ["XLA_FLAGS"]


def test_the_users_own_flags_win(monkeypatch):
    theirs = "--xla_gpu_enable_command_buffer= --xla_dump_to=x"
    monkeypatch.setenv("XLA_FLAGS", theirs)
    use_cuda_graphs()
    use_cuda_graphs()
    ours = "--xla_gpu_command_buffer_scheduling_mode=CONCURRENT --xla_gpu_graph_min_graph_size=1"
    assert os.environ["XLA_FLAGS"] == f"{ours} {theirs}"
    monkeypatch.setenv("XLA_FLAGS", "a/file/of/flags")
    use_cuda_graphs()
    assert os.environ["XLA_FLAGS"] == "a/file/of/flags"


@pytest.mark.slow
def test_xla_gets_the_flags_in_a_notebook_that_has_already_used_tensorflow():
    notebook = """
import contextlib
import hashlib
import os
import tensorflow as tf
tf.ones([2]) + 1
import framework
framework.train({"dataset": {"name": "digits"}, "model": "linear", "epochs": 1, "xla": "on"}, "run")
assert "TF_XLA_FLAGS" not in os.environ
"""
    variables = environment(XLA_FLAGS="--xla_dump_to=dump")
    subprocess.run([sys.executable, "-c", notebook], env=variables, check=True, capture_output=True)
    options = next(Path("dump").glob("*debug_options*")).read_text()
    for word in ("CONVOLUTION", "CONCURRENT", "xla_gpu_graph_min_graph_size: 1"):
        assert word in options
