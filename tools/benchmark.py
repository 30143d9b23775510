"""Measures Stillhouse against stock Keras and PyTorch, and against its own targets. Run it on an idle machine.

python -m tools.benchmark [SUITE ...]

  speed         the headline figures against Keras and PyTorch, within ten minutes (the default on a CPU)
  gpu           three shipped experiments against PyTorch at its best (the default on a GPU)
  training      each of --models against PyTorch, eager and compiled
  bank          the same for the inference that makes a bank
  fast_recipe   experiments/cifar_fast.py with Winograd's convolutions, against direct ones
  overheads     ResNet-20 against each way to run Keras, and the cost of accumulation, KD and SAM
  methods       the cost of LookSAM, of DOT, and of CRD with a short and a long memory
  search        a round of EKG's search on ResNet-56, against its bare passes
  together      four ResNet-8x4 students of an online ResNet-32x4, in one step and one after another
  replay        the cost of a step with a replayed teacher and with an online one
  resnet18      ResNet-18 at 224 pixels against Keras and PyTorch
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
from framework import InputError, internal
from framework.internal import run_command, suggest

from .benchmarks import gpu, host, resources, scale, search, speed, tables
from .benchmarks.options import Options
from .benchmarks.turns import in_own_process

SUITES = {
    "speed": speed.headline,
    "gpu": gpu.shipped_experiments,
    "training": speed.training,
    "overheads": speed.overheads,
    "methods": speed.methods,
    "search": search.rounds,
    "fast_recipe": speed.fast_recipe,
    "bank": speed.bank,
    "replay": speed.replay,
    "together": tables.four_students,
    "resnet18": speed.resnet18,
    "host": host.host_cost,
    "resources": resources.start_and_memory,
    "accumulation": resources.accumulation,
    "jpeg": speed.jpeg,
    "scale": scale.imagenet_size,
}

FLAGS = flags.FlagValues()
flags.DEFINE_integer("rounds", 7, "Turns that each contender takes.", lower_bound=5, flag_values=FLAGS)
flags.DEFINE_integer(
    "steps",
    2,
    "Steps a turn. On a GPU, the suite gpu has its own, and others need 200 or so.",
    lower_bound=1,
    flag_values=FLAGS,
)
flags.DEFINE_string("data_dir", None, "CIFAR-10, for resources. Default: random images of its size.", flag_values=FLAGS)
flags.DEFINE_string("images", None, "A folder of real JPEGs, for jpeg and gpu.", flag_values=FLAGS)
flags.DEFINE_list("models", [], f"{', '.join(speed.NETWORKS)}, or a hub model's OWNER/NAME.", flag_values=FLAGS)
flags.DEFINE_list("experiments", list(gpu.RACES), "Which ones the suite gpu races.", flag_values=FLAGS)
flags.DEFINE_enum("precision", "float32", ["float32", "bfloat16"], "For training.", flag_values=FLAGS)
flags.DEFINE_string("torch_python", framework.torch_python(), "The Python that has PyTorch.", flag_values=FLAGS)


def main(arguments: list[str], overrides: dict[str, str]) -> None:
    for name in [*arguments, *overrides]:
        if name not in SUITES:
            raise InputError(f"there is no suite '{name}'. {suggest(name, SUITES)}")
    if "jpeg" in arguments and not FLAGS.images:
        raise InputError("the suite jpeg needs real images. Pass --images=FOLDER.")
    for name in (each for each in FLAGS.models if each not in speed.NETWORKS and "/" not in each):
        raise InputError(f"there is no model '{name}'. {suggest(name, speed.NETWORKS)}")
    if unknown := [each for each in FLAGS.experiments if each not in gpu.RACES]:
        raise InputError(f"the suite gpu has no experiment '{unknown[0]}'. {suggest(unknown[0], gpu.RACES)}")
    processor, python = in_own_process(_processor), f"Python {platform.python_version()}"
    arguments = arguments or ["gpu" if processor["gpus"] else "speed"]
    torch = _output_of(FLAGS.torch_python, "-c", "import torch; print(torch.__version__)")
    for name in () if torch else {"bank", "training", "gpu"} & set(arguments):
        raise InputError(f"the suite {name} needs PyTorch. Run `python -m tools.setup_torch`, or pass --torch_python.")
    os.environ["STILLHOUSE_TORCH_PYTHON"] = FLAGS.torch_python
    versions = [f"{name} {importlib.metadata.version(name)}" for name in ("tensorflow", "keras")]
    print(_hardware(processor), python, *versions, f"torch {torch or 'not installed'}", sep="; ", flush=True)
    given = FLAGS.rounds, FLAGS.steps, FLAGS.data_dir, FLAGS.images, FLAGS.models, FLAGS.torch_python if torch else None
    for name in arguments:
        with tempfile.TemporaryDirectory(prefix="stillhouse-benchmark-") as scratch:
            os.environ["STILLHOUSE_CACHE"] = str(Path(scratch) / "cache")
            print(f"\n## {name}\n", flush=True)
            SUITES[name](Options(Path(scratch), *given, FLAGS.precision, FLAGS.experiments, bool(processor["gpus"])))


def _processor() -> dict[str, Any]:
    return internal.describe_processor()


def _hardware(processor: dict[str, Any]) -> str:
    return (
        f"{processor['name']} ({', '.join(processor['features'])}), {os.cpu_count()} CPU cores, "
        f"oneDNN {'on' if processor['onednn'] else 'off'}, {', '.join(processor['gpus']) or 'no GPU'}"
    )


def _output_of(*command: str) -> str:
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return ""


if __name__ == "__main__":
    run_command(main, FLAGS, stoppable=False)
