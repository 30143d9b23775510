"""The direction of imports, which docs/architecture.md draws."""

import ast
import graphlib
import importlib.util
import re

import framework
from framework import internal
from tests.support import ROOT

FOUNDATION = {"contracts", "config", "hardware", "base"}
MAY_IMPORT = {
    "modes": {"training", "run", "assembly", "pruning", "engine", "storage", "data", "nets", *FOUNDATION},
    "training": {"run", "assembly", "engine", "storage", "data", "nets", *FOUNDATION},
    "run": {"assembly", "storage", "nets", *FOUNDATION},
    "assembly": {"pruning", "engine", "storage", "data", "nets", *FOUNDATION},
    "pruning": {"engine", "storage", "data", "nets", *FOUNDATION},
    "engine": {"data", "nets", *FOUNDATION},
    "storage": {"nets", "config", "contracts", "base"},
    "data": {"nets", "contracts", "hardware", "base"},
    "nets": {"contracts", "base"},
    "cli": {"config", "base"},
    "contracts": {"base"},
    "config": {"base"},
    "hardware": {"base"},
    "base": set(),
}


def imported_by(file):
    package = ".".join(file.relative_to(ROOT).parent.parts)
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            parent = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{parent}.{alias.name}" for alias in node.names)


def test_each_part_imports_only_the_parts_below_it():
    assert {path.parent.name for path in ROOT.glob("framework/*/__init__.py")} == set(MAY_IMPORT)
    assert {path.stem for path in ROOT.glob("framework/*.py")} == {"__init__", "internal", "main"}
    for part, allowed in MAY_IMPORT.items():
        for file in ROOT.glob(f"framework/{part}/**/*.py"):
            parts = {f"{name}.".split(".")[1] for name in imported_by(file) if name.split(".")[0] == "framework"}
            assert parts <= allowed | {part}, file
    assert not set(MAY_IMPORT) & set(framework.__all__)


def test_no_files_import_each_other_in_a_circle_even_for_types():
    files = [file for folder in ("framework", "plugins", "tools") for file in ROOT.glob(f"{folder}/**/*.py")]
    modules = {".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): file for file in files}
    graph = {
        module: {name if name in modules else name.rpartition(".")[0] for name in imported_by(file)} - {module}
        for module, file in modules.items()
    }
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) >= len(modules)


def test_every_listed_name_exists():
    assert all(getattr(module, name) is not None for module in (framework, internal) for name in module.__all__)


def test_the_engine_names_no_plugin():
    for file in ROOT.glob("framework/**/*.py"):
        assert not {name.split(".")[0] for name in imported_by(file)} & {"plugins", "tools", "experiments"}, file


def test_plugins_and_tools_use_only_listed_names():
    listed = {*framework.__all__, "internal", *(f"internal.{name}" for name in internal.__all__)}
    for file in [*ROOT.glob("plugins/**/*.py"), *ROOT.glob("tools/**/*.py"), *ROOT.glob("experiments/*.py")]:
        used = {name.removeprefix("framework.") for name in imported_by(file) if name.startswith("framework.")}
        assert used <= listed, file


def test_private_interfaces_of_tensorflow_and_keras_are_used_in_one_file():
    private = re.compile(r"tensorflow\.python|keras\.src\b|__internal__|\._flatten_layers|\._get_function")
    sources = [file for folder in ("framework", "plugins", "tools") for file in ROOT.glob(f"{folder}/**/*.py")]
    assert [file.name for file in sources if private.search(file.read_text())] == ["private_apis.py"]
