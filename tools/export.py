"""Writes a run's weights as a .keras file or a SavedModel, which load without Stillhouse.

python -m tools.export --workdir=RUN --output=student.keras [--weights=last|best|ema]

An output that does not end in .keras is a SavedModel folder. Either takes float32 pixels from 0 to 255 and gives
logits. The class names go to NAME.classes.json beside a .keras file; a SavedModel has a class_names() function.
"""

import re
from pathlib import Path
from typing import Any

from absl import flags

import framework
from framework import InputError, RunFolder, atomic_folder, config_from_flags, log, run_command, write_json

from .outputs import claim, claim_model, one_line_on_failure, write_model

NAMES_FILE = "assets.extra/classes.json"
SAVED_FILE = re.compile(
    r"(saved_model|fingerprint)\.pb|assets\.extra/reading\.json|variables/variables\.(index|data-\d+-of-\d+)"
)

FLAGS = flags.FlagValues()
flags.DEFINE_string("workdir", None, "The run's folder.", required=True, flag_values=FLAGS)
flags.DEFINE_string("output", None, "A .keras file or a SavedModel folder.", required=True, flag_values=FLAGS)
flags.DEFINE_enum(
    "weights",
    "final",
    ["final", "last", "best", "ema"],
    "last, best or ema. Default: as model.keras.",
    flag_values=FLAGS,
)
flags.DEFINE_string("classifier", "", "One of the loss's, such as peer. Default: the student.", flag_values=FLAGS)
flags.DEFINE_bool("overwrite", False, "Replace an earlier export.", flag_values=FLAGS)


def main(arguments: list[str], overrides: dict[str, str]) -> None:
    run, output = RunFolder(Path(FLAGS.workdir).expanduser()), Path(FLAGS.output).expanduser()
    if arguments:
        raise InputError(f"'{arguments[0]}' belongs to no flag. Give the run as --workdir=RUN.")
    if not run.config_file.is_file():
        raise InputError(f"{run.path} holds no run. Give the folder that has its config.json.")
    if output.suffix == ".keras":
        claim_model(output, FLAGS.overwrite)
    else:
        claim(output, FLAGS.overwrite, _is_only_an_export)
    config_from_flags(str(run.config_file), overrides, for_training=False)  # --config.plugins may define layers.
    model, class_names = framework.load_network(run.path, FLAGS.weights, FLAGS.classifier), run.class_names()
    if output.suffix == ".keras":
        write_model(model, class_names, output)
    else:
        _write_saved_model(model, class_names, output)
    log.info("Wrote the %s weights of %s to %s.", FLAGS.weights, run.path, output)


def _is_only_an_export(folder: Path) -> bool:
    files = {path.relative_to(folder).as_posix() for path in folder.rglob("*") if not path.is_dir()}
    return (
        folder.is_dir() and (not files or NAMES_FILE in files) and all(map(SAVED_FILE.fullmatch, files - {NAMES_FILE}))
    )


def _write_saved_model(model: Any, class_names: list[str], output: Path) -> None:
    import keras
    import tensorflow as tf

    archive = keras.export.ExportArchive()
    archive.track(model)
    shape = model.inputs[0].shape if hasattr(model, "inputs") else model.get_build_config()["input_shape"]
    pixels = tf.TensorSpec([None, *shape[1:]], name="pixels")
    archive.add_endpoint("serve", lambda images: model(images, training=False), input_signature=[pixels])
    archive.add_endpoint("class_names", tf.function(lambda: tf.constant(class_names)), input_signature=[])
    with atomic_folder(output) as partial, one_line_on_failure(output):
        archive.write_out(str(partial), verbose=False)
        write_json(partial / NAMES_FILE, class_names)
        write_json(partial / "assets.extra/reading.json", dict(model.reading))


if __name__ == "__main__":
    run_command(main, FLAGS, stoppable=False)
