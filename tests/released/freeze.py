"""Stores what a release writes: runs, searches, a bank and cached teachers, which every later release must open.

    PYTHONPATH=RELEASED_CHECKOUT python tests/released/freeze.py tests/released/COMMIT

The folder must hold project/cases.py and the plugins that it names. Never run this on a folder that is frozen.
"""

import json
import os
import runpy
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import framework


def run(*flags):
    words = [sys.executable, "-m", "framework.main", *flags]
    return json.loads(subprocess.run(words, stdout=subprocess.PIPE, check=True).stdout)


def make_inputs(cases):
    shutil.copy(Path(__file__).parent.parent / "reference" / "data.npz", ".")
    config = cases["DATA"] | cases["COMMON"] | {"epochs": 10, "seed": 9}
    with tempfile.TemporaryDirectory() as scratch:
        framework.train(config, scratch)
        shutil.copy(Path(scratch, "model.keras"), "trained.keras")
    framework.make_bank(framework.Experiment(config), ["trained.keras"], "bank.npy")


def freeze_run(case, config):
    is_search, before = "pruner" in config, set(Path().glob("runs/*"))
    flags = (f"--config=cases.py:{case}", f"--mode={'prune' if is_search else 'train'}")
    run(*flags, f"--workdir=finished/{case}")
    run(*flags, f"--stop_at_step={1 if is_search else 3}")
    (stopped,) = set(Path().glob("runs/*")) - before
    return {"workdir": str(stopped)}


def remove_traces_of_this_machine():
    for folder in [*Path().rglob("__pycache__"), Path("cache/bank-scans")]:
        shutil.rmtree(folder, ignore_errors=True)
    for file in Path().rglob("config.json"):
        file.write_text(file.read_text().replace(f"{Path.cwd()}/", ""))
    for file in [*Path().rglob("provenance.json"), *Path().rglob("git.diff"), Path("data.npz")]:
        file.unlink()


def main(folder):
    os.chdir(folder / "project")
    os.environ["STILLHOUSE_CACHE"] = str(Path("cache").absolute())
    cases = runpy.run_path("cases.py")
    make_inputs(cases)
    runs = {case: freeze_run(case, config) for case, config in cases["CASES"].items()}
    (folder / "runs.json").write_text(json.dumps(runs, indent=1) + "\n")
    remove_traces_of_this_machine()


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
