"""Writes a network as ONNX, LiteRT, Keras, a SavedModel or a PyTorch state dict, all of which load without Stillhouse.

python -m tools.export --workdir=RUN --output=student.onnx [--int8 | --int8_weights] [--weights=last|best|ema]
python -m tools.export hf://timm/resnet18.a1_in1k --output=resnet.tflite [--int8 --config=FILE]

The ending picks the format: .onnx, .tflite, .keras, .safetensors, or none for a SavedModel folder. Quantising reads
the run's dataset, or that of --config. docs/export.md has the details.
"""

from pathlib import Path
from typing import Any

from absl import flags

import framework
from framework import InputError, RunFolder, internal, log
from framework.internal import atomic, config_from_flags, local_path, run_command

from .outputs import FOR_RUNTIMES, claim, claim_model, load_plugins_of, refuse_an_export, write_model

FLAGS = flags.FlagValues()
flags.DEFINE_string("workdir", None, "The run's folder. Any other network is given bare.", flag_values=FLAGS)
flags.DEFINE_string("output", None, "The file to write, or a folder.", required=True, flag_values=FLAGS)
flags.DEFINE_enum(
    "weights",
    "final",
    ["final", "last", "best", "ema"],
    "last, best or ema. Default: as model.keras.",
    flag_values=FLAGS,
)
flags.DEFINE_string(
    "classifier", "", "teacher, or one of the loss's, such as peer. Default: the student.", flag_values=FLAGS
)
flags.DEFINE_bool("int8", False, "Quantise the weights and the activations.", flag_values=FLAGS)
flags.DEFINE_bool("int8_weights", False, "Store the weights in 8 bits, and compute in float.", flag_values=FLAGS)
flags.DEFINE_float("max_drop", 1.0, "The points of accuracy that quantising may lose.", 0, 100, flag_values=FLAGS)
flags.DEFINE_string(
    "config", None, "The experiment whose data quantising reads, if there is no run.", flag_values=FLAGS
)
flags.DEFINE_bool("overwrite", False, "Replace an earlier export.", flag_values=FLAGS)

# A SavedModel folder of such a name would pass for a file of that format.
OTHER_ENDINGS = (".h5", ".hdf5", ".pb", ".pt", ".pth", ".ort", ".lite", ".litert", ".mlmodel", ".engine")


def main(arguments: list[str], overrides: dict[str, str]) -> None:
    output, (source, run) = local_path(FLAGS.output), _source(arguments)
    ending, quantises = output.suffix.lower(), FLAGS.int8 or FLAGS.int8_weights
    if ending in OTHER_ENDINGS:
        raise InputError(f"--output ends in {ending}. Give .onnx, .tflite, .keras, .safetensors, or no ending.")
    if FLAGS.int8 and FLAGS.int8_weights:
        raise InputError("--int8 quantises the weights too. Leave out --int8_weights or --int8.")
    if quantises and ending not in FOR_RUNTIMES:
        raise InputError("int8 is for ONNX and LiteRT. Give an --output that ends in .onnx or .tflite.")
    if not quantises and (given := [name for name in ("max_drop", "config") if FLAGS[name].present]):
        raise InputError(f"--{given[0]} applies to --int8 and --int8_weights. Give either flag, or leave it out.")
    if FLAGS.classifier == "teacher" and (not run or FLAGS.weights != "final"):
        raise InputError("--classifier=teacher needs a run as --workdir, and takes no --weights.")
    if FLAGS.classifier == "teacher" and ending == ".safetensors":
        raise InputError("only a student goes back to PyTorch. Export the teacher to ONNX, LiteRT or Keras.")
    if quantises and not (run or FLAGS.config):
        raise InputError(f"int8 needs images, and {source} is no run. Give an experiment with its data as --config.")
    if run and FLAGS.config:
        raise InputError(
            "a run has its own data and splits. Leave out --config, or override it with --config.dataset.KEY."
        )
    framework.load_tensorflow()
    from .exports.saved_model import is_only_a_saved_model, write_saved_model
    from .exports.state_dict import is_our_state_dict, write_state_dict
    from .runtimes import RUNTIMES, open_export

    if output.suffix == ".keras":
        claim_model(output, FLAGS.overwrite)
    elif ending == ".safetensors":
        claim(output, FLAGS.overwrite, is_our_state_dict)
    elif ending in FOR_RUNTIMES:
        RUNTIMES[ending].library()  # Without it, an earlier export could not be told.
        claim(output, FLAGS.overwrite, lambda path: bool(open_export(path)))
    else:
        claim(output, FLAGS.overwrite, is_only_a_saved_model)
    config = _config(FLAGS.config or (str(run.config_file) if run else None), overrides)
    if FLAGS.classifier == "teacher":
        stored = internal.teacher_of(config, source)
    else:
        stored = framework.load_stored(source, FLAGS.weights, FLAGS.classifier)
    if ending in FOR_RUNTIMES:
        data = _for_a_runtime(stored, ending, config, run)
        with atomic(output) as partial:
            partial.write_bytes(data)
    else:
        {".keras": write_model, ".safetensors": write_state_dict}.get(ending, write_saved_model)(stored, output)
    log.info("Wrote the %s of %s to %s.", FLAGS.classifier or f"{FLAGS.weights} weights", source, output)


def _source(arguments: list[str]) -> tuple[str | Path, RunFolder | None]:
    if len(sources := [*arguments, *filter(None, [FLAGS.workdir])]) != 1:
        raise InputError("give one network: a run as --workdir=RUN, or a file or an hf:// name after the flags.")
    if "://" in sources[0] and not FLAGS.workdir:
        return sources[0], None
    if (run := RunFolder(sources[0])).identity_file.is_file():
        return run.path, run
    if FLAGS.workdir:
        raise InputError(f"{run.path} holds no run. Give the folder that has its config.json.")
    refuse_an_export(sources[0])
    return sources[0], None


def _config(file: str | None, overrides: dict[str, str]) -> dict[str, Any]:
    """Its plugins may define layers."""
    if file:
        return config_from_flags(file, overrides, for_training=False)
    load_plugins_of(overrides)
    return {}


def _for_a_runtime(
    stored: "framework.StoredNetwork", ending: str, config: dict[str, Any], run: RunFolder | None
) -> bytes:
    from .exports.examples import Examples
    from .exports.int8 import quantised
    from .exports.networks import facts_of, in_float

    facts = facts_of(stored)
    if not (FLAGS.int8 or FLAGS.int8_weights):
        network = in_float(stored.model, facts, ending)
        return network.with_facts(network.data, facts)
    if not stored.has_head:
        raise InputError("int8 is checked on the logits, and the network has no classifier. Fine-tune it first.")
    examples = Examples(
        internal.experiment_of(config, run.path) if run else framework.Experiment(config), stored, facts
    )
    network = in_float(stored.model, facts, ending)
    data, in_float_share = quantised(network, examples, FLAGS.max_drop, FLAGS.int8_weights)
    precision = "int8" if FLAGS.int8 else "int8 weights"
    return network.with_facts(data, facts | {"precision": precision, "float_share": in_float_share})


if __name__ == "__main__":
    run_command(main, FLAGS, stoppable=False)
