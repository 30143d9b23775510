"""Python code as it was when it ran: whose it is, and what it says."""

import ast
import dis
import functools
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

from ..base.files import digest

Namespace = Mapping[str, Any]

INSTALL_ROOT = Path(__file__).resolve().parents[2]
_STANDARD_LIBRARY = f"{Path(sysconfig.get_path('stdlib')).resolve()}/"


@dataclass(frozen=True)
class Source:
    file: Path
    text: bytes

    @property
    def is_edited(self) -> bool:
        return self.file.is_file() and self.file.read_bytes() != self.text

    @property
    def title(self) -> str:
        return str(self.file.relative_to(INSTALL_ROOT)) if self.is_shipped else self.file.name

    @property
    def is_shipped(self) -> bool:
        return any(self.file.is_relative_to(INSTALL_ROOT / folder) for folder in ("framework", "plugins"))


# By the `id` of a module's spec, which is new each time that the module is run. Holding it keeps that id its own.
_as_run: dict[int, tuple[Any, Source]] = {}


def home_of(definition: Any) -> Namespace:
    """The globals of the module that defines a function or class."""
    module = sys.modules.get(getattr(definition, "__module__", ""))
    return getattr(definition, "__globals__", None) or (vars(module) if module else {})


def source_of(namespace: Namespace) -> Source | None:
    """Of the module with these globals, as it was when this was first asked. A notebook has none."""
    run, file = _run_of(namespace), namespace.get("__file__")
    if id(run) not in _as_run and isinstance(file, str) and file.endswith(".py") and Path(file).is_file():
        _as_run[id(run)] = run, Source(Path(file).resolve(), Path(file).read_bytes())
    return _as_run[id(run)][1] if id(run) in _as_run else None


def helpers_of(namespace: Namespace) -> list[Source]:
    """The files of the user's or the plugins' modules, classes and functions that are among these globals."""
    named = [each for each in namespace.values() if isinstance(each, ModuleType | FunctionType | type)]
    homes = (vars(each) if isinstance(each, ModuleType) else home_of(each) for each in named)
    return list(filter(None, (source_of(each) for each in homes if is_users(each.get("__file__") or "<frozen>"))))


def sources_within(folders: Iterable[Path]) -> list[Source]:
    """Of the user's loaded modules in these folders or below, apart from the script that was started."""
    roots = {folder.resolve() for folder in folders}
    modules = (each for each in user_modules() if roots & _folders_above(each["__file__"])) if roots else ()
    sources = (source_of(each) for each in modules if each["__name__"] != "__main__")
    return [each for each in sources if each and not each.is_shipped]


@functools.cache
def _folders_above(file: str) -> frozenset[Path]:
    return frozenset(Path(file).resolve().parents)


def forget_edited_modules(prefix: str) -> None:
    """In a notebook, makes the next import run edited files afresh, with their folders and the modules of `prefix`."""
    known = [
        (each["__name__"], _as_run[id(_run_of(each))][1]) for each in user_modules() if id(_run_of(each)) in _as_run
    ]
    known = [(name, source) for name, source in known if name != "__main__" and not source.is_shipped]
    if folders := {source.file.parent for _, source in known if source.is_edited}:
        for name, source in known:
            if name.startswith(prefix) or source.file.parent in folders:
                sys.modules.pop(name, None)


def user_modules() -> Iterator[dict[str, Any]]:
    """The globals of every loaded module that is neither a library's nor the engine's."""
    for module in list(sys.modules.values()):
        namespace = getattr(module, "__dict__", {})  # Asking a lazy module for its file would import things.
        if isinstance(file := namespace.get("__file__"), str) and is_users(file):
            yield namespace


@functools.cache
def is_users(file: str) -> bool:
    if file.startswith("<frozen") or "/site-packages/" in file:
        return False
    path = Path(file).resolve()
    if str(path).startswith(_STANDARD_LIBRARY) or path.is_relative_to(INSTALL_ROOT / "framework"):
        return False
    return not any(map(_holds_libraries, path.parents))


def is_librarys(definition: Any) -> bool:
    home = home_of(definition)
    is_notebook = home.get("__name__") == "__main__" or not home.get("__spec__")
    return not is_notebook and not is_users(home.get("__file__") or "<frozen>")


@functools.cache
def _holds_libraries(folder: Path) -> bool:
    """Also after `pip install --target`, or where a cluster's shared libraries are on PYTHONPATH."""
    if folder.name in ("site-packages", "dist-packages"):
        return True
    is_searched = any(folder == Path(each).resolve() for each in sys.path if each) and folder != Path.cwd()
    return is_searched and ((folder / "tensorflow").is_dir() or any(folder.glob("*.dist-info")))


@functools.cache
def syntax_digest(text: bytes) -> str:
    """Of what a file says, apart from its comments, docstrings and formatting."""
    try:
        return digest(_plain(ast.parse(text).body))
    except (SyntaxError, ValueError):
        return digest(text)


def bytecode_digest(code: CodeType) -> str:
    """Without its file, its lines and its docstring."""
    steps = [step for step in dis.get_instructions(code) if step.opname not in ("NOP", "EXTENDED_ARG")]

    def argument(step: dis.Instruction) -> Any:
        if step.opcode in dis.hasjrel:
            return sum(each.offset < step.argval for each in steps)
        if isinstance(step.argval, frozenset):
            return sorted(map(repr, step.argval))
        return bytecode_digest(step.argval) if isinstance(step.argval, CodeType) else repr(step.argval)

    return digest(code.co_argcount, code.co_varnames, [(step.opname, argument(step)) for step in steps])


def _run_of(namespace: Namespace) -> Any:
    return namespace.get("__spec__") or namespace.get("__file__")


def _plain(node: Any) -> Any:
    """The tree as JSON. Empty fields are left out, since newer Pythons add some."""
    if isinstance(node, list):
        return [_plain(item) for item in node if not _does_nothing(item)]
    if isinstance(node, ast.Constant):
        return [repr(node.value)]
    if isinstance(node, ast.JoinedStr):
        return {"JoinedStr": _plain([part for part in node.values if getattr(part, "value", None) != ""])}
    if isinstance(node, ast.AST):
        fields = {name: _plain(value) for name, value in ast.iter_fields(node)}
        return {type(node).__name__: {name: value for name, value in fields.items() if value not in (None, [])}}
    return node


def _does_nothing(node: Any) -> bool:
    return isinstance(node, ast.Pass) or (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant))
