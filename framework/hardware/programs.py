"""Keeping what XLA compiles in the cache, so that a resumed run and a sweep's later runs do not compile again.

TensorFlow can store programs, but it finds them by a function's name, which differs from process to process, and it
overlooks the hardware and the determinism that they were compiled for. So a function is named here after all that
decides its program, and TensorFlow sees only the stored files that have that name.
"""

import contextlib
import functools
import os
import shutil
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import tensorflow as tf

from ..base.cache import CacheEntry
from ..base.calls import LeanFunction
from ..base.console import log
from ..base.errors import StillhouseError
from ..base.files import digest
from ..base.private_apis import Caller, flat_caller, is_deterministic, register_function
from ..base.xla_flags import programs_folder
from .processor import cpu_fields, describe_processor

KIND = "compiled"
# These hold counters of the process, and play no part in running a function.
_COUNTED = ("_gradient_op_type", "_user_specified_name", "forward_function_name", "backward_function_name")
_COMPILING_ERRORS = (
    tf.errors.InvalidArgumentError,
    tf.errors.InternalError,
    tf.errors.UnimplementedError,
    tf.errors.DataLossError,
    tf.errors.FailedPreconditionError,
)

_compiling = threading.Lock()


class Program(LeanFunction):
    """A function that XLA compiles, as a whole or in parts."""

    def _first_call(self, traced: Any, tensors: list[tf.Tensor]) -> tuple[Caller, Sequence[tf.Tensor]]:
        name = _register_by_content(traced)
        caller = flat_caller(traced, self._device, name)
        try:
            with _compiling, _through_cache(digest(name, _machine())[:32]):
                return caller, caller(tensors)
        except (OSError, tf.errors.OpError) as error:
            if str(programs_folder()) in str(error):
                raise StillhouseError(
                    f"cannot write a compiled program to {programs_folder()}. Free some space there, or set TMPDIR."
                ) from error
            # Nothing has run if a whole program has failed to compile or to load. The original is compiled afresh,
            # and its errors name the lines of Python that they come from.
            if not (self._is_one_program and isinstance(error, _COMPILING_ERRORS)):
                raise
        return super()._first_call(traced, tensors)


def _register_by_content(traced: Any) -> str:
    """Copies the function and those that it calls, each under a name that is its digest."""
    library = {each.signature.name: each for each in traced.graph.as_graph_def().library.function}
    switches = is_deterministic(), tf.config.experimental.tensor_float_32_execution_enabled()

    def register(original: Any) -> str:
        definition = type(original)()
        definition.CopyFrom(original)
        _remove_counters(definition)
        for value in (value for node in definition.node_def for value in node.attr.values()):
            for called in (value.func, *value.list.func):
                if called.name:
                    called.name = renamed(called.name)
        definition.signature.name = ""
        content = definition.SerializeToString(deterministic=True)
        definition.signature.name = f"stillhouse_{digest(content, switches)[:32]}"
        register_function(definition)
        return definition.signature.name

    renamed = functools.cache(lambda name: register(library[name]))
    return register(traced.function_def)


def _remove_counters(definition: Any) -> None:
    for part in (definition, *definition.node_def, *definition.arg_attr.values()):
        for key in _COUNTED:
            part.attr.pop(key, None)
    names: dict[str, str] = {}
    for place, argument in enumerate(definition.signature.input_arg):
        old, argument.name = argument.name, f"stillhouse_argument_{place}"
        names |= {old: argument.name, f"^{old}": f"^{argument.name}"}
    for node in definition.node_def:
        node.input[:] = [names.get(each, each) for each in node.input]
    definition.ret.update({output: names.get(each, each) for output, each in definition.ret.items()})


@contextlib.contextmanager
def _through_cache(key: str) -> Iterator[None]:
    """Lends TensorFlow the programs that are stored under `key`, or stores those that the block compiles."""
    own, entry = programs_folder(), CacheEntry(KIND, key)
    own.mkdir(mode=0o700, exist_ok=True)
    was_stored, earlier = entry.is_whole(), set(own.glob("*.pb"))
    for file in entry.folder.glob("*.pb") if was_stored else ():
        (own / file.name).symlink_to(file)
    try:
        yield
        if not was_stored and (compiled := set(own.glob("*.pb")) - earlier):
            _store(entry, compiled)
    finally:
        for file in own.glob("*.pb"):
            file.unlink()


def _store(entry: CacheEntry, files: set[Path]) -> None:
    def build(folder: Path) -> None:
        for file in files:
            shutil.copyfile(file, folder / file.name)

    try:
        entry.get(build)
    except StillhouseError as error:
        log.warning("The compiled program is not kept, so the next run compiles it again: %s", error)


@functools.cache
def _machine() -> list[Any]:
    # Their names have the versions of cuDNN and CUDA's other libraries.
    libraries = sorted(each.name for each in Path(tf.__file__).parents[1].glob("nvidia*.dist-info"))
    flags = [os.environ.get(name) for name in ("XLA_FLAGS", "TF_XLA_FLAGS")]
    return [tf.__version__, libraries, flags, describe_processor(), cpu_fields().get("flags")]
