"""An installed Stillhouse, used from a folder whose own packages have the names of ours."""

import ast
import re
import shutil
from pathlib import Path

import pytest

from tests.support import ROOT, config_flag, put_file, spawned, tiny

HIDEABLE = ("plugins", "experiments", "tools")
PACKAGES = ("framework", *HIDEABLE)


def absolute_names(node):
    """Of imports that run, and of text that is a dotted name, as `import_module` and `python -m` take."""
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom) and not node.level:
        yield node.module
    elif isinstance(node, ast.Constant) and re.fullmatch(r"\w+\.[\w.]*", str(node.value)):
        yield str(node.value)
    is_for_types = isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"
    for child in node.orelse if is_for_types else ast.iter_child_nodes(node):
        yield from absolute_names(child)


def test_no_shipped_file_imports_by_a_name_that_a_users_package_can_hide():
    found = [
        f"{file.relative_to(ROOT)}: {name}"
        for package in PACKAGES
        for file in ROOT.glob(f"{package}/**/*.py")
        for name in absolute_names(ast.parse(file.read_text()))
        if name.partition(".")[0] in HIDEABLE
    ]
    assert not found


@pytest.mark.slow
def test_a_run_is_found_exported_and_measured_beside_the_users_own_packages():
    for package in PACKAGES:
        shutil.copytree(ROOT / package, Path("site-packages", package))
    installed = {"PYTHONPATH": str(Path("site-packages").absolute())}
    training = (config_flag(tiny()), "--workdir=run")
    spawned(*training, **installed)
    for package in ("plugins", "experiments"):
        # Raising, since an editable install would supply the modules that an empty package lacks.
        put_file(f"{package}/__init__.py", "raise RuntimeError('the package of the user was imported')")
    assert "already finished" in spawned(*training, **installed).stderr
    exports = ("student.onnx", "student.tflite")
    for export in exports:
        spawned("--workdir=run", f"--output={export}", module="tools.export", **installed)
    table = spawned("run", *exports, module="tools.report", **installed).stdout
    assert all(export in table for export in exports)
