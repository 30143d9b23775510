import gc
import logging
import os
import random
import sys

import pytest

import framework

for name in list(os.environ):
    if name.startswith("SLURM_") or name.lower() in ("tf_config", "keras_home", "tfds_data_dir", "http_proxy"):
        del os.environ[name]
os.environ["CUDA_VISIBLE_DEVICES"] = ""


@pytest.fixture(scope="session", autouse=True)
def cpu_devices():
    """Logical devices must exist before the first test runs an operation."""
    from framework.config.discovery import load_plugins
    from framework.hardware.devices import configure_devices, configure_kernels

    load_plugins()
    configure_devices(1, (0, 1), spare=True)
    configure_kernels(deterministic=True)
    # Tracing makes so many objects that the collector would spend much of the time on the libraries' own.
    gc.freeze()
    gc.set_threshold(50_000, 10, 10)


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """No test sees the user's caches or another test's plugins, or writes outside its folder."""
    from framework.config import registry

    monkeypatch.setenv("STILLHOUSE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    random.seed(0)  # Keras draws a model's first weights from it.
    monkeypatch.setattr(registry, "_plugins", {kind: dict(table) for kind, table in registry._plugins.items()})
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    for name in [name for name in sys.modules if name.startswith(("my_", "_stillhouse_"))]:
        del sys.modules[name]


@pytest.fixture
def notes(caplog):
    """Calling it gives what the product has said so far."""
    framework.log.addHandler(caplog.handler)
    caplog.handler.setLevel(logging.INFO)
    yield lambda: caplog.text
    framework.log.removeHandler(caplog.handler)


def pytest_configure():
    framework.load_tensorflow()
