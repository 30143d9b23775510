"""Measures Stillhouse against stock Keras and PyTorch, and against its own targets. Run it on an idle machine.

python -m tools.benchmark [SUITE ...]

  speed         ResNet-20 images a second against Keras and PyTorch, and the cost of each method (the default)
  methods       the cost of LookSAM, of DOT, and of CRD with a short and a long memory
  search        a round of EKG's search on ResNet-56, against its bare passes
  fast_recipe   the arithmetic of experiments/cifar_fast.py, against a plain matrix product
  bank          making a bank with ResNet-56, against PyTorch's inference
  converted     hub models after their conversion, against PyTorch's inference (needs --models)
  replay        the cost of a step with a replayed teacher and with an online one
  resnet18      as speed, for ResNet-18 at 224 pixels
  host          what a step and its batch cost Python, which limits a small network on a GPU
  resources     time to the first step, peak memory, and the input pipeline's own rate
  accumulation  memory and compile time at 2 and 32 micro-batches
  jpeg          the JPEG pipeline against a plain TFRecordDataset (needs --images)
  scale         1.28 million records in 1,024 shards, with a sparse bank
"""

import importlib.metadata
import os
import platform
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from absl import flags

import framework
from framework import InputError, run_command, suggest

from .benchmarks import host, resources, scale, search, speed
from .benchmarks.options import Options
from .benchmarks.turns import in_own_process

SUITES = {
    "speed": speed.resnet20,
    "methods": speed.methods,
    "search": search.rounds,
    "fast_recipe": speed.fast_recipe,
    "bank": speed.bank,
    "converted": speed.converted,
    "replay": speed.replay,
    "resnet18": speed.resnet18,
    "host": host.host_cost,
    "resources": resources.start_and_memory,
    "accumulation": resources.accumulation,
    "jpeg": speed.jpeg,
    "scale": scale.imagenet_size,
}

FLAGS = flags.FlagValues()
flags.DEFINE_integer("rounds", 9, "Turns that each contender takes.", lower_bound=5, flag_values=FLAGS)
flags.DEFINE_integer("steps", 4, "Steps a turn. Use 200 or so on a GPU.", lower_bound=1, flag_values=FLAGS)
flags.DEFINE_string("data_dir", None, "CIFAR-10, for resources. Default: random images of its size.", flag_values=FLAGS)
flags.DEFINE_string("images", None, "A folder of real JPEGs, for jpeg.", flag_values=FLAGS)
flags.DEFINE_list("models", [], "OWNER/NAME of hub models to download, for converted.", flag_values=FLAGS)
flags.DEFINE_string("torch_python", framework.torch_python(), "The Python that has PyTorch.", flag_values=FLAGS)


def main(arguments: list[str], overrides: dict[str, str]) -> None:
    for name in [*arguments, *overrides]:
        if name not in SUITES:
            raise InputError(f"there is no suite '{name}'. {suggest(name, SUITES)}")
    if "jpeg" in arguments and not FLAGS.images:
        raise InputError("the suite jpeg needs real images. Pass --images=FOLDER.")
    if "converted" in arguments and not FLAGS.models:
        raise InputError("the suite converted needs hub models. Pass them as --models=facebook/dinov2-small.")
    torch = _output_of(FLAGS.torch_python, "-c", "import torch; print(torch.__version__)")
    for name in () if torch else {"bank", "converted"} & set(arguments):
        raise InputError(f"the suite {name} needs PyTorch. Run `python -m tools.setup_torch`, or pass --torch_python.")
    os.environ["STILLHOUSE_TORCH_PYTHON"] = FLAGS.torch_python
    versions = [f"{name} {importlib.metadata.version(name)}" for name in ("tensorflow", "keras")]
    processor, python = in_own_process(_processor), f"Python {platform.python_version()}"
    print(_hardware(processor), python, *versions, f"torch {torch or 'not installed'}", sep="; ")
    given = FLAGS.rounds, FLAGS.steps, FLAGS.data_dir, FLAGS.images, FLAGS.models, FLAGS.torch_python if torch else None
    for name in arguments or ["speed"]:
        with tempfile.TemporaryDirectory(prefix="stillhouse-benchmark-") as scratch:
            os.environ["STILLHOUSE_CACHE"] = str(Path(scratch) / "cache")
            print(f"\n## {name}\n", flush=True)
            SUITES[name](Options(Path(scratch), *given, processor["precisions"]))


def _processor() -> dict[str, Any]:
    return framework.describe_processor()


def _hardware(processor: dict[str, Any]) -> str:
    return (
        f"{processor['name']} ({', '.join(processor['features'])}), {os.cpu_count()} CPUs, "
        f"oneDNN {'on' if processor['onednn'] else 'off'}, {', '.join(processor['gpus']) or 'no GPU'}"
    )


def _output_of(*command: str) -> str:
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return ""


if __name__ == "__main__":
    run_command(main, FLAGS, stoppable=False)
