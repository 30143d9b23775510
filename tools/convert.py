"""Turns a PyTorch or Keras model into a .keras file that takes RGB pixels from 0 to 255.

python -m tools.convert hf://facebook/dinov2-small --output=teacher.keras
python -m tools.convert best.pth.tar --architecture=timm:convnext_tiny --output=teacher.keras \\
    --mean=0.485,0.456,0.406 --deviation=0.229,0.224,0.225
python -m tools.convert opencv.keras --channel_order=bgr --output=teacher.keras

A checkpoint does not record its normalisation, so give the values of the Normalize that it was trained with. Class
names, if there are any, go to NAME.classes.json. docs/pytorch.md has the details.
"""

import re

from absl import flags

import framework
from framework import InputError, internal, log
from framework.internal import local_path, run_command

from .outputs import claim_model, load_plugins_of, refuse_an_export, write_model

FLAGS = flags.FlagValues()
flags.DEFINE_string("output", None, "The .keras file to write.", required=True, flag_values=FLAGS)
flags.DEFINE_list("mean", None, "Each channel's mean, on the scale of 0 to 1.", flag_values=FLAGS)
flags.DEFINE_list("deviation", None, "Each channel's standard deviation, on the scale of 0 to 1.", flag_values=FLAGS)
flags.DEFINE_enum(
    "channel_order", "rgb", ["rgb", "bgr"], "bgr if it was trained on OpenCV's images.", flag_values=FLAGS
)
flags.DEFINE_integer("image_size", None, "Its resolution in pixels. Default: the model's usual one.", flag_values=FLAGS)
flags.DEFINE_string("architecture", None, "timm:NAME, torchvision:NAME or FILE.py:FUNCTION.", flag_values=FLAGS)
flags.DEFINE_string("prefix", None, "How the keys start of the network to take from a checkpoint.", flag_values=FLAGS)
flags.DEFINE_bool("headless", None, "Whether the network gives features, and no logits.", flag_values=FLAGS)
flags.DEFINE_string("class_names", None, "A text file with each class's name on a line.", flag_values=FLAGS)
flags.DEFINE_bool("overwrite", False, "Replace an earlier conversion.", flag_values=FLAGS)

READERS_OPTIONS = ("mean", "deviation", "image_size", "architecture", "prefix", "headless", "channel_order")


def main(arguments: list[str], overrides: dict[str, str]) -> None:
    output = local_path(FLAGS.output)
    if len(arguments) != 1:
        raise InputError("give one source: a file of weights, or a name like hf://OWNER/NAME.")
    if output.suffix != ".keras":
        raise InputError(f"--output is {output}. Give a name that ends in .keras.")
    refuse_an_export(arguments[0])
    claim_model(output, FLAGS.overwrite)
    load_plugins_of(overrides)
    options = {name: FLAGS[name].value for name in READERS_OPTIONS if FLAGS[name].present}
    stored = framework.load_stored(arguments[0], options=options)
    model = stored.model
    if not hasattr(model, "outputs"):
        raise InputError(f"{stored.source} is a subclassed model, which needs no converting. Give it as it is.")
    count = model.outputs[0].shape[-1]
    if FLAGS.class_names:
        stored.refuse_headless()
        names = internal.read_class_names(local_path(FLAGS.class_names))
        if len(names) != max(count, 2):
            raise InputError(
                f"{FLAGS.class_names} has {len(names)} names, but the network has {count} classes. Write one on a line."
            )
        stored = stored.with_changes(class_names=tuple(names))
    write_model(stored, output)
    outputs = f"{count} classes" if stored.has_head else f"{count} features"
    log.info("Wrote %s: a %s from images of shape %s to %s.", output, model.name, model.input_shape[1:], outputs)
    usual = [layer for layer in model.layers if re.fullmatch(r"stem|stage\d+|pool", layer.name)]
    if usual:
        log.info("Its features are %s.", ", ".join(f"{layer.name} {layer.output.shape[1:]}" for layer in usual))


if __name__ == "__main__":
    run_command(main, FLAGS, stoppable=False)
