"""The manual against the code."""

import re
import tomllib

import pytest

import framework
from docs import generate
from framework.cli.listing import describe_default
from framework.config.options import Section
from framework.config.resolve import ENGINE_OPTIONS
from tests.support import ROOT

PAGES = [ROOT / "README.md", ROOT / "BUILD.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
REFERENCE = (ROOT / "docs" / "configuration.md").read_text()


def rows(heading):
    section = re.search(rf"^#+ {heading}\n(.*?)(?=^#|\Z)", REFERENCE, re.DOTALL | re.MULTILINE)[1]
    return dict(re.findall(r"^\| `(\w+)` \| (.*?) ?\|", section, re.MULTILINE))


def test_every_engine_key_is_listed_with_its_default():
    keys = {name: option for name, option in ENGINE_OPTIONS.items() if not option.mark(Section)}
    assert rows("Engine keys") == {name: f"`{describe_default(option)}`" for name, option in keys.items()}


def test_the_plugin_tables_are_current():
    """A new plugin needs no row until `make docs` is run, so adding one is a single file."""
    page = (ROOT / "docs" / "plugin_reference.md").read_text()

    def is_due(plugin):
        file = generate.file_of(plugin)
        return f"[`{plugin.name}`](../{file.relative_to(ROOT)})" in page

    assert page == generate.plugins_page(is_due), "run `make docs`"


def test_the_reference_is_current_and_declares_every_public_name():
    page = (ROOT / "docs" / "api.md").read_text()
    assert page == generate.api_page(), "run `make docs`"
    assert sorted(re.findall(r"^### `(\w+)`\n\n```python", page, re.MULTILINE)) == framework.__all__
    assert page.count("```python") == len(framework.__all__), "a name has more than its own declaration"


def test_every_public_name_is_explained_on_a_written_page():
    written = (page.read_text() for page in PAGES if page.name not in ("api.md", "plugin_reference.md", "CHANGELOG.md"))
    code = " ".join(re.findall(r"```.*?```|`[^`\n]+`", " ".join(written), re.DOTALL))
    assert not set(framework.__all__) - set(re.findall(r"\w+", code))


def test_the_changelog_begins_with_the_packages_version():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert re.search(r"^## (\S+)", (ROOT / "CHANGELOG.md").read_text(), re.MULTILINE)[1] == version


def test_every_shipped_experiment_is_listed():
    listed = set(re.findall(r"`(\w+\.py)`", (ROOT / "docs" / "experiments.md").read_text()))
    assert listed == {file.name for file in ROOT.glob("experiments/[!_]*.py")}


def test_the_messages_under_troubleshooting_are_the_products():
    source = re.sub(r'"\n\s*f?"', "", "".join(file.read_text() for file in ROOT.glob("framework/**/*.py")))
    quoted = re.findall(r"^\| `(.+?)` \|", (ROOT / "docs" / "troubleshooting.md").read_text(), re.MULTILINE)
    assert len(quoted) == 10 and not [each for each in quoted if each.replace("no loss", "no {kind}") not in source]


def test_the_architecture_page_names_every_part():
    page = (ROOT / "docs" / "architecture.md").read_text()
    assert all(f"| `{path.parent.name}/` |" in page for path in ROOT.glob("framework/*/__init__.py"))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_experiments_exist(page):
    text = page.read_text()
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        file = page.parent / target if target else page
        assert file.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
    assert all((ROOT / name).is_file() for name in re.findall(r"experiments/[a-z0-9_]+\.py", text))
