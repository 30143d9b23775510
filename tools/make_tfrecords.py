"""Turns an image folder into shuffled TFRecord shards that the dataset `imagenet` reads.

python -m tools.make_tfrecords --data_dir=IMAGES --output=SHARDS

IMAGES has train/CLASS/ and val/CLASS/ (or validation/ or test/). Files are stored as they are, with labels from 0 and
the class names in classes.json. The output folder appears whole or not at all.
"""

import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from absl import flags

import framework
from framework import InputError, atomic_folder, locked, log, progress, run_command, write_json

from .records import make_record, write_shards

IMAGES_PER_SHARD = 1250

FLAGS = flags.FlagValues()
flags.DEFINE_string("data_dir", None, "The image folder.", required=True, flag_values=FLAGS)
flags.DEFINE_string("output", None, "A folder that does not exist yet, or is empty.", required=True, flag_values=FLAGS)
flags.DEFINE_integer("shards", None, "Shards a split. Default: 1,250 images each.", lower_bound=1, flag_values=FLAGS)
flags.DEFINE_integer("seed", 0, "Of the shuffle.", lower_bound=0, upper_bound=2**32 - 1, flag_values=FLAGS)
flags.DEFINE_bool("skip_bad_images", False, "Leave out, and count, images that do not decode.", flag_values=FLAGS)


def main(arguments: list[str], overrides: dict[str, str]) -> None:
    output = Path(FLAGS.output).expanduser().absolute()
    if arguments or overrides:
        raise InputError("this command takes only the flags that --help lists. Use --data_dir and --output.")
    if output.exists() and (output.is_file() or any(output.iterdir())):
        raise InputError(f"{output} exists and is not empty. Choose another --output.")
    section = {"name": "image_folder", "data_dir": FLAGS.data_dir, "skip_bad_images": FLAGS.skip_bad_images}
    dataset = framework.Experiment({"dataset": section, "model": "linear"}).dataset
    with locked(output.with_name(f".{output.name}.lock"), wait=False), atomic_folder(output) as partial:
        _write_split(dataset.train, partial, "train")
        _write_split(dataset.test, partial, "validation")
        write_json(partial / "classes.json", dataset.class_names)
    log.info("Wrote %s.", output)


def _write_split(split: "framework.Split", folder: Path, name: str) -> None:
    def record(index: int) -> bytes:
        (image,) = split.read(np.array([index]))
        if problem := framework.image_problem(image):
            raise InputError(
                f"{split.describe(index)} cannot be decoded: {problem}. Remove it, or pass --skip_bad_images."
            )
        return make_record(image, split.labels[index])

    def records(indices: np.ndarray) -> Iterator[bytes]:
        for data in framework.prefetched(record, indices.tolist(), threads=8):
            yield data
            advance(1)

    count = min(FLAGS.shards or math.ceil(len(split) / IMAGES_PER_SHARD), len(split))
    order = np.random.RandomState(FLAGS.seed).permutation(len(split))
    with progress(f"writing {name}", len(split), "images") as advance:
        write_shards(folder, name, [records(indices) for indices in np.array_split(order, count)])


if __name__ == "__main__":
    run_command(main, FLAGS)
