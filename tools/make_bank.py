"""Makes a bank of teacher logits from run folders and weight files.

python -m tools.make_bank --output=bank.npy [--config=FILE --config.KEY=VALUE ...] SOURCE...

A source is a run folder, a checkpoint, a .keras file (such as those in a run's snapshots/), an EKG .pkl or an
hf:// name. The config names the dataset, and defaults to that of the first run folder. An interrupted bank resumes.
"""

from pathlib import Path
from typing import Literal

from absl import flags

import framework
from framework import InputError, RunFolder, internal, log
from framework.internal import config_from_flags, local_path, run_command

from .outputs import claim

FLAGS = flags.FlagValues()
flags.DEFINE_string("output", None, "The .npy file to write.", required=True, flag_values=FLAGS)
flags.DEFINE_string("config", None, "The experiment whose training split the bank covers.", flag_values=FLAGS)
flags.DEFINE_integer("count", None, "Keep this many, spaced evenly by loss.", lower_bound=1, flag_values=FLAGS)
flags.DEFINE_bool("keep_order", False, "Store the sources in their order, not by loss.", flag_values=FLAGS)
flags.DEFINE_enum("dtype", "float32", ["float32", "float16"], "float16 halves the size.", flag_values=FLAGS)
flags.DEFINE_list("classes", [], "For each of the dataset's classes, the teachers' number or name.", flag_values=FLAGS)
flags.DEFINE_bool("scan", True, "Score each teacher, and refuse a wrong one. --noscan turns it off.", flag_values=FLAGS)
flags.DEFINE_bool("overwrite", False, "Replace an earlier bank.", flag_values=FLAGS)


def main(arguments: list[str], overrides: dict[str, str]) -> None:
    sources, output = arguments, local_path(FLAGS.output)
    classes = [int(entry) if entry.isdecimal() else entry for entry in FLAGS.classes]
    if not sources:
        raise InputError("no source was given. List run folders or weight files after the flags.")
    if FLAGS.keep_order and FLAGS.count:
        raise InputError("--count chooses by loss, so it cannot go with --keep_order. Leave one out.")
    claim(output, FLAGS.overwrite, internal.is_our_bank)
    config = config_from_flags(FLAGS.config or _config_of_a_run(sources), overrides, for_training=False)
    experiment = framework.Experiment(config)
    if not FLAGS.keep_order:
        sources = internal.pick_teachers(experiment, sources, FLAGS.count or len(sources), classes)
    scan: Literal["refuse", "off"] = "refuse" if FLAGS.scan else "off"
    framework.on_chief(lambda: framework.make_bank(experiment, sources, output, FLAGS.dtype, classes, scan))
    log.info("Wrote %s: %d examples, %d teacher(s).", output, len(experiment.dataset.train), len(sources))


def _config_of_a_run(sources: list[str]) -> str:
    for source in map(Path, sources):
        for folder in (source, source.parent, source.parent.parent):
            if RunFolder(folder).config_file.is_file():
                return str(RunFolder(folder).config_file)
    raise InputError("no source belongs to a run folder, so the dataset is unknown. Pass --config.")


if __name__ == "__main__":
    run_command(main, FLAGS)
