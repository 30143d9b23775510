"""No tool or mode replaces what it did not write."""

from pathlib import Path

import pytest

import framework
from tests.known_teachers import folders, nearest_colour, stored
from tests.support import command, put_file, refused, snapshot, spawned, tiny

# By the output's name: the tool and its flags.
TOOLS = {
    "out.keras": ("export", "--workdir=run"),
    "out.onnx": ("export", "--workdir=run"),
    "out.tflite": ("export", "--workdir=run"),
    "saved": ("export", "--workdir=run"),
    "converted.keras": ("convert", "run/model.keras"),
    "bank.npy": ("make_bank", "run"),
    "out.csv": ("predict", "run", "images/train"),
}


@pytest.fixture
def run():
    schedule = {"name": "constant", "learning_rate": 0}
    config = tiny(dataset=folders(range(3), ["0", "1", "2"]), model="pretrained", schedule=schedule, epochs=1)
    framework.train(config | {"init_from": stored(nearest_colour(range(3)))}, "run")


@pytest.mark.slow
@pytest.mark.parametrize("name", TOOLS)
def test_a_tool_replaces_its_own_output_only_and_whole_or_not_at_all(run, name):
    def tool(folder, status=0, **options):
        flags = *TOOLS[name][1:], f"--output={folder}/{name}", "--overwrite"
        return spawned(*flags, module=f"tools.{TOOLS[name][0]}", status=status, **options).stderr

    put_file(f"mine/{name}" if "." in name else f"mine/{name}/saved_model.pb", "my own")
    before = snapshot("mine")
    assert "exists" in tool("mine", status=2) and snapshot("mine") == before

    Path("links").mkdir()
    Path("links", name).symlink_to(Path("disk", name).absolute())
    tool("links")
    before = snapshot("disk"), snapshot("links")
    assert [path.is_symlink() for path in Path("links").iterdir()] == [True] and before[0]
    message = tool("links", status=1, prefix=["prlimit", "--fsize=300"], PYTHONDONTWRITEBYTECODE="1")
    assert message.splitlines()[-1].startswith("error: cannot write") and "Traceback" not in message
    after = ({path: data for path, data in snapshot(each).items() if path.name[0] != "."} for each in ("disk", "links"))
    assert tuple(after) == before


@pytest.mark.slow
def test_what_lies_beside_or_within_an_output_is_kept(run):
    put_file("out.classes.json", '["mine"]')
    put_file("run/report.html", "my notes")
    command("--workdir=run", "--output=saved", module="tools.export")
    put_file("saved/notes.txt", "my notes")
    before = snapshot(".")
    for output in ("out.keras", "saved", "run", "."):
        command("--workdir=run", f"--output={output}", "--overwrite", module="tools.export", status=2)
    command("run", module="tools.report", status=2)
    command("--data_dir=images", "--output=saved", module="tools.make_tfrecords", status=2)
    with refused("is no bank"):
        framework.make_bank(framework.Experiment(framework.load_config("run/config.json")), "run", "teacher.keras")
    assert snapshot(".") == before


@pytest.mark.parametrize(
    "name", ["model.keras", "classes.json", "metrics.jsonl", "train.log", "git.diff", "identity.json", "config.json"]
)
def test_a_workdir_with_someone_elses_file_is_refused(name):
    put_file(f"work/{name}", '{"mine": 1}')
    with refused(name):
        framework.train(tiny(), "work")
    assert snapshot("work") == {Path("work", name): b'{"mine": 1}'}
