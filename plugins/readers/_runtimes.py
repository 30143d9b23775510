"""Running an exported file, and the facts that travel in it."""

import contextlib
import io
import json
import os
import sys
import threading
import zipfile
from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from framework import InputError, StillhouseError

from ._extras import optional

# The name under which a file has its facts as JSON, and the names of its input and its output.
FACTS, INPUT, OUTPUT = "stillhouse", "pixels", "logits"
SAVED_FACTS = f"assets.extra/{FACTS}.json"


class Runtime(ABC):
    """`threads` of 0 are all the CPUs that the process may use."""

    name: str

    @staticmethod
    @abstractmethod
    def library() -> ModuleType: ...

    @abstractmethod
    def __init__(self, data: bytes, threads: int = 0) -> None: ...

    @abstractmethod
    def __call__(self, pixels: np.ndarray) -> np.ndarray: ...

    @property
    @abstractmethod
    def facts(self) -> dict[str, Any]:
        """A KeyError if tools.export did not write the file."""


def onnx_runtime(module: str = "onnxruntime") -> ModuleType:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # Its builds report to Microsoft unless this is set before they load.
    return optional(module, "export", "an ONNX file")


def lite_rt(module: str = "interpreter") -> ModuleType:
    return optional(f"ai_edge_litert.{module}", "export", "a LiteRT file")


class Onnx(Runtime):
    library = staticmethod(onnx_runtime)

    def __init__(self, data: bytes, threads: int = 0) -> None:
        library = onnx_runtime()
        options, self.name = library.SessionOptions(), f"ONNX Runtime {library.__version__}"
        options.intra_op_num_threads, options.log_severity_level = threads or len(os.sched_getaffinity(0)), 4
        self._session = library.InferenceSession(data, options, providers=["CPUExecutionProvider"])

    def __call__(self, pixels: np.ndarray) -> np.ndarray:
        return self._session.run([OUTPUT], {INPUT: pixels})[0]

    @property
    def facts(self) -> dict[str, Any]:
        return json.loads(self._session.get_modelmeta().custom_metadata_map[FACTS])


class LiteRt(Runtime):
    library = staticmethod(lite_rt)

    def __init__(self, data: bytes, threads: int = 0) -> None:
        interpreter = lite_rt().Interpreter(model_content=data, num_threads=threads or len(os.sched_getaffinity(0)))
        interpreter.allocate_tensors()  # It announces its kernels now, and not in the first call.
        self._data, self._runner, self._one_at_a_time = data, interpreter.get_signature_runner(), threading.Lock()
        self.name = f"LiteRT {optional('ai_edge_litert', 'export', 'a LiteRT file').__version__}"

    def __call__(self, pixels: np.ndarray) -> np.ndarray:
        with self._one_at_a_time:
            return self._runner(**{INPUT: pixels})[OUTPUT]

    @property
    def facts(self) -> dict[str, Any]:
        return json.loads(zipfile.ZipFile(io.BytesIO(self._data)).read(f"{FACTS}.json"))


RUNTIMES: dict[str, type[Runtime]] = {".onnx": Onnx, ".tflite": LiteRt}


def open_export(path: Path, threads: int = 0) -> Runtime:
    try:
        with silenced():
            runtime = RUNTIMES[path.suffix.lower()](path.read_bytes(), threads)
        _ = runtime.facts["class_names"]
    except StillhouseError:
        raise
    except Exception as error:  # Each runtime has errors of its own.
        cause = " ".join(str(error).split())[:200]
        raise InputError(f"{path} is damaged, or tools.export did not write it ({cause}). Export it again.") from None
    return runtime


@contextlib.contextmanager
def silenced() -> Iterator[None]:
    """Also for what C++ prints."""
    with contextlib.ExitStack() as restore, Path(os.devnull).open("w") as nowhere:
        for number, stream in ((1, sys.stdout), (2, sys.stderr)):
            stream.flush()
            restore.callback(os.close, real := os.dup(number))
            restore.callback(os.dup2, real, number)
            restore.callback(stream.flush)
            os.dup2(nowhere.fileno(), number)
        yield
