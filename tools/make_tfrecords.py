"""Turns an image folder, or Hugging Face's Parquet files, into TFRecord shards that the dataset `imagenet` reads.

python -m tools.make_tfrecords --data_dir=IMAGES --output=SHARDS

IMAGES is anything that the dataset `image_folder` reads, and --config.dataset.OPTION=VALUE sets that dataset's options.
Its images are shuffled. Parquet files keep their order and their splits' names. Image files are stored as they are,
with the class names in classes.json. The output folder appears whole or not at all.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from absl import flags

import framework
from framework import InputError, atomic_folder, locked, log, progress, run_command, write_json

from .parquet import ParquetDataset, find_parquet_splits
from .records import make_record, write_shards

IMAGES_PER_SHARD = 1250

FLAGS = flags.FlagValues()
flags.DEFINE_string("data_dir", None, "A folder of images or of Parquet files.", required=True, flag_values=FLAGS)
flags.DEFINE_string("output", None, "A folder that does not exist yet, or is empty.", required=True, flag_values=FLAGS)
flags.DEFINE_integer("shards", None, "Shards a split. Default: 1,250 images each.", lower_bound=1, flag_values=FLAGS)
flags.DEFINE_integer("seed", 0, "Of the shuffle.", lower_bound=0, upper_bound=2**32 - 1, flag_values=FLAGS)
flags.DEFINE_bool("skip_bad_images", False, "Leave out, and count, images that do not decode.", flag_values=FLAGS)
flags.DEFINE_string("image_column", "", "Of Parquet files, where they have several.", flag_values=FLAGS)
flags.DEFINE_string("label_column", "", "Of Parquet files, where they have several.", flag_values=FLAGS)


def main(arguments: list[str], overrides: dict[str, str]) -> None:
    output = Path(FLAGS.output).expanduser().resolve()
    if arguments or not all(key.startswith("dataset.") and key != "dataset.name" for key in overrides):
        raise InputError("this command takes only the flags that --help lists. Use --data_dir and --output.")
    if output.exists() and (output.is_file() or any(output.iterdir())):
        raise InputError(f"{output} exists and is not empty. Choose another --output.")
    parquet = find_parquet_splits(Path(FLAGS.data_dir).expanduser())
    if overrides if parquet else FLAGS.image_column or FLAGS.label_column:
        raise InputError("--image_column and --label_column are for Parquet, and --config.dataset.* for image files.")
    with locked(output.with_name(f".{output.name}.lock"), wait=False), atomic_folder(output) as partial:
        names = _write_parquet(parquet, partial) if parquet else _write_image_folder(overrides, partial)
        if names:
            write_json(partial / "classes.json", names)
    log.info("Wrote %s.", output)


def _write_image_folder(overrides: dict[str, str], folder: Path) -> Sequence[str]:
    section = {"name": "image_folder", "data_dir": FLAGS.data_dir, "skip_bad_images": FLAGS.skip_bad_images}
    config = framework.resolve_config({"dataset": section, "model": "linear"}, overrides)
    dataset = framework.Experiment(config).stored_dataset
    # Under these names `imagenet` gives each split the role that it had in the folder.
    splits = (
        {"test": dataset.test, "validation": dataset.validation} if dataset.validation else {"validation": dataset.test}
    )
    for name, split in ({"train": dataset.train} | splits).items():
        if len(split):
            _write_split(split, folder, name)
    return dataset.class_names


def _write_parquet(splits: dict[str, list[Path]], folder: Path) -> Sequence[str]:
    dataset = ParquetDataset(splits, FLAGS.image_column, FLAGS.label_column)
    for name, files in splits.items():
        labels = dataset.labels(files)
        if "train" not in name and set(labels) <= {None, -1}:
            log.info("The split '%s' is left out, since it has no labels.", name)
        else:
            _write_rows(dataset.examples(files), len(labels), folder, name)
    return dataset.class_names


def _write_rows(examples: Iterator[tuple[str, bytes, int]], total: int, folder: Path, name: str) -> None:
    skipped: list[str] = []

    def records(count: int) -> Iterator[bytes]:
        for place, image, label in itertools.islice(examples, count):
            advance(1)
            if not (problem := framework.image_problem(image)):
                yield make_record(image, label)
            elif FLAGS.skip_bad_images:
                skipped.append(place.rstrip(","))
            else:
                raise InputError(f"{place} cannot be decoded: {problem}. Remove it, or pass --skip_bad_images.")

    if not total:
        raise InputError(f"the split '{name}' has no row. Download it again.")
    with progress(f"writing {name}", total, "images") as advance:
        write_shards(folder, name, [records(len(rows)) for rows in _dealt(np.arange(total))])
    if skipped:
        log.warning("Skipped %d bad image(s) of %d. The first is %s.", len(skipped), total, skipped[0])


def _dealt(rows: np.ndarray) -> list[np.ndarray]:
    """The rows of each shard."""
    return np.array_split(rows, min(FLAGS.shards or math.ceil(len(rows) / IMAGES_PER_SHARD), len(rows)))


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

    order = np.random.RandomState(FLAGS.seed).permutation(len(split))
    with progress(f"writing {name}", len(split), "images") as advance:
        write_shards(folder, name, [records(indices) for indices in _dealt(order)])


if __name__ == "__main__":
    run_command(main, FLAGS)
