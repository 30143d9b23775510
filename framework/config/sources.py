"""Python files as they were when they ran: what each says, and which others it imports."""

import ast
import contextlib
import functools
import importlib.util
import sys
import sysconfig
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib import machinery
from pathlib import Path
from typing import Any

from ..base.errors import InputError
from ..base.files import digest

Namespace = Mapping[str, Any]

INSTALL_ROOT = Path(__file__).resolve().parents[2]
_LIBRARIES = tuple(f"{Path(sysconfig.get_path(name)).resolve()}/" for name in ("stdlib", "purelib", "platlib"))
# Which code these run cannot be read from the text, so all the files beside their user count.
_LOADERS = {"import_module", "__import__", "exec", "run_path", "spec_from_file_location"}


@dataclass(frozen=True)
class Source:
    file: Path
    text: bytes
    # Where its relative imports start.
    package: str | None = None

    @property
    def present_text(self) -> bytes:
        return self.file.read_bytes() if self.file.is_file() else self.text

    @property
    def is_shipped(self) -> bool:
        return any(self.file.is_relative_to(INSTALL_ROOT / folder) for folder in ("framework", "plugins"))


# By the `id` of a module's spec, which is new each time that the module is run. Holding it keeps that id its own.
_as_run: dict[int, tuple[Any, Source]] = {}
_followed: dict[int, list[Source]] = {}


@functools.cache
def syntax_digest(text: bytes) -> str:
    """Of what a file says, apart from its comments, docstrings and formatting."""
    try:
        return digest(_plain(ast.parse(text).body))
    except (SyntaxError, ValueError):
        return digest(text)


@functools.cache
def engine_sources() -> list[Source]:
    """All of the engine but its command line."""
    return [
        Source(file, file.read_bytes())
        for file in sorted(INSTALL_ROOT.glob("framework/*/**/*.py"))
        if file.parent.name != "cli"
    ]


def home_of(definition: Any) -> Namespace:
    """The globals of the module that defines a function or class."""
    module = sys.modules.get(getattr(definition, "__module__", ""))
    return getattr(definition, "__globals__", None) or (vars(module) if module else {})


def source_of(namespace: Namespace) -> Source | None:
    """Of the module with these globals. A notebook has none."""
    run = namespace.get("__spec__") or namespace.get("__file__")
    if id(run) not in _as_run and (source := _read(namespace.get("__file__"), namespace.get("__package__"))):
        _as_run[id(run)] = run, source
    return _as_run[id(run)][1] if id(run) in _as_run else None


def sources_of(namespace: Namespace) -> list[Source]:
    """A module's file, then each that it imports, at once or later. Libraries are left out, apart from its own."""
    if (source := source_of(namespace)) is None:
        return []
    if id(source) not in _followed:
        _followed[id(source)] = _with_imports(source)
    return _followed[id(source)]


def sources_behind(names: Sequence[str]) -> list[Source]:
    """Of modules that are imported by code without a file."""
    return _with_imports(Source(Path.cwd() / "notebook", "".join(f"import {name}\n" for name in names).encode()))[1:]


def is_library(file: str) -> bool:
    return file.startswith(_LIBRARIES) or "/site-packages/" in file or "/dist-packages/" in file


@functools.cache
def is_users(file: str) -> bool:
    if is_library(file) or file.startswith("<frozen"):
        return False
    path = Path(file).resolve()
    return not is_library(str(path)) and not path.is_relative_to(INSTALL_ROOT / "framework")


def user_modules() -> Iterator[dict[str, Any]]:
    """The globals of every loaded module that is neither a library's nor the engine's."""
    for module in list(sys.modules.values()):
        namespace = getattr(module, "__dict__", {})  # Asking a lazy module for its file would import things.
        if isinstance(file := namespace.get("__file__"), str) and is_users(file):
            yield namespace


def forget_edited_modules() -> None:
    """In a live process, such as a notebook, makes the next import of an edited plugin run its files afresh."""
    loaded = {
        id(source_of(namespace)): namespace for namespace in user_modules() if namespace["__name__"] != "__main__"
    }
    outdated = {
        source.file
        for key, sources in _followed.items()
        if key in loaded and any(each.present_text != each.text for each in sources if not each.is_shipped)
        for source in sources
        if not source.is_shipped
    }
    for namespace in loaded.values():
        if outdated and Path(namespace["__file__"]).resolve() in outdated:
            sys.modules.pop(namespace["__name__"], None)


def _read(file: Any, package: str | None) -> Source | None:
    if not isinstance(file, str) or not file.endswith(".py") or not Path(file).is_file():
        return None
    return Source(Path(file).resolve(), Path(file).read_bytes(), package)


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


def _with_imports(source: Source) -> list[Source]:
    found = [source]
    for importer in found:
        for imported in _imported_by(importer, (source.package or "").partition(".")[0]):
            found += [imported] if all(imported.file != each.file for each in found) else []
    return found


def _imported_by(source: Source, own_package: str) -> Iterator[Source]:
    # Running a module runs the packages around it.
    for name in [*_imported_names(source), *filter(None, [source.package])]:
        specs = []
        with contextlib.suppress(ImportError, ValueError):
            specs = find_modules(importlib.util.resolve_name(name, source.package))
        for spec in specs:
            if spec.has_location and (is_users(str(spec.origin)) or spec.name.partition(".")[0] == own_package):
                _refuse_namesake(source, spec)
                loaded = sys.modules.get(spec.name)
                yield from filter(None, [source_of(vars(loaded)) if loaded else _read(spec.origin, spec.parent)])


def _imported_names(source: Source) -> Iterator[str]:
    """With a leading dot for each relative level. `from a import b` gives both a and a.b."""
    with contextlib.suppress(SyntaxError, ValueError):  # Whoever imports such a file hears of it.
        for node in ast.walk(ast.parse(source.text)):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                parent = "." * node.level + (node.module or "")
                yield from (parent, *(f"{parent}{'.' if node.module else ''}{alias.name}" for alias in node.names))
            elif isinstance(node, ast.Call) and getattr(node.func, "attr", getattr(node.func, "id", "")) in _LOADERS:
                yield from (str(each.value) for each in node.args[:1] if isinstance(each, ast.Constant))
                siblings = sorted(source.file.parent.glob("[!_]*.py"))
                yield from (f"{'.' if source.package else ''}{file.stem}" for file in siblings)


def find_modules(name: str) -> list[machinery.ModuleSpec]:
    """What `import name` would run, outermost first, as far as it exists. Nothing is run."""
    specs: list[machinery.ModuleSpec] = []
    for part in name.split("."):
        spec = _find(f"{specs[-1].name}.{part}", specs[-1].submodule_search_locations or []) if specs else _find(part)
        if spec is None:
            break
        specs.append(spec)
    return specs


def _find(name: str, folders: Sequence[str] | None = None) -> machinery.ModuleSpec | None:
    if name in sys.modules:
        return getattr(sys.modules[name], "__spec__", None) or machinery.ModuleSpec(name, None)
    if folders is None:
        return importlib.util.find_spec(name)
    # By its last part alone, since the search would otherwise expect its package to have been imported.
    if spec := machinery.PathFinder.find_spec(name.rpartition(".")[2], list(folders)):
        spec.name = name
        if spec.origin is None:
            spec.submodule_search_locations = [str(Path(each, name.rpartition(".")[2])) for each in folders]
    return spec


def _refuse_namesake(importer: Source, spec: machinery.ModuleSpec) -> None:
    """Python knows one module of each name, so a plugin could get another folder's helper in place of its own."""
    beside = importer.file.parent.joinpath(*spec.name.split("."))
    for own in () if importer.package else (beside.with_suffix(".py"), beside / "__init__.py"):
        if own.is_file() and own != importer.file and own.resolve() != Path(str(spec.origin)).resolve():
            raise InputError(
                f"{importer.file} imports {spec.name}, and would get {spec.origin} in place of {own}. Rename one of "
                "the two, or make each folder a package with relative imports."
            )
