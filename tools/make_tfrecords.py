"""Turns an image folder, Parquet files or WebDataset's tars into TFRecord shards that the dataset `imagenet` reads.

python -m tools.make_tfrecords --data_dir=IMAGES --output=SHARDS

IMAGES is anything that the dataset `image_folder` reads, and --config.dataset.OPTION=VALUE sets that dataset's options.
Its images are shuffled. Archives keep their order and their splits' names. Image files are stored as they are,
with the class names in classes.json. The output folder appears whole or not at all.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from absl import flags

import framework
from framework import InputError, internal, log, progress
from framework.internal import atomic_folder, local_path, locked, run_command, write_json

from .archives.parquet import Parquet
from .archives.series import find_series
from .archives.webdataset import WebDataset
from .records import make_record, write_shards

IMAGES_PER_SHARD = 1250
# A competition's test split has one label throughout.
PLACEHOLDER_ROWS = 10

FLAGS = flags.FlagValues()
flags.DEFINE_string("data_dir", None, "A folder of images, Parquet files or tars.", required=True, flag_values=FLAGS)
flags.DEFINE_string("output", None, "A folder that does not exist yet, or is empty.", required=True, flag_values=FLAGS)
flags.DEFINE_integer("shards", None, "Shards a split. Default: 1,250 images each.", lower_bound=1, flag_values=FLAGS)
flags.DEFINE_integer("seed", 0, "Of the shuffle.", lower_bound=0, upper_bound=2**32 - 1, flag_values=FLAGS)
flags.DEFINE_bool("skip_bad_images", False, "Leave out, and count, images that do not decode.", flag_values=FLAGS)
flags.DEFINE_bool("joined_labels", False, "Take a text such as 'cat, dog' for a class.", flag_values=FLAGS)
flags.DEFINE_list("class_names", [], "The classes, in order. Default: by the labels.", flag_values=FLAGS)
flags.DEFINE_string("image_column", "", "Of several: a Parquet column, or an ending in tars.", flag_values=FLAGS)
flags.DEFINE_string("label_column", "", "A Parquet column, or an ending or a JSON key in tars.", flag_values=FLAGS)


def main(arguments: list[str], overrides: dict[str, str]) -> None:
    output = local_path(FLAGS.output).resolve()
    if arguments or not all(key.startswith("dataset.") and key != "dataset.name" for key in overrides):
        raise InputError("this command takes only the flags that --help lists. Use --data_dir and --output.")
    if output.exists() and (output.is_file() or any(output.iterdir())):
        raise InputError(f"{output} exists and is not empty. Choose another --output.")
    archives = find_series(local_path(FLAGS.data_dir))
    if overrides if archives else FLAGS.image_column or FLAGS.label_column:
        raise InputError("--image_column and --label_column are for archives, and --config.dataset.* for image files.")
    with locked(output.with_name(f".{output.name}.lock"), wait=False), atomic_folder(output) as partial:
        names = _write_archives(archives, partial) if archives else _write_image_folder(overrides, partial)
        if names:
            write_json(partial / "classes.json", names)
    log.info("Wrote %s.", output)


def _write_image_folder(overrides: dict[str, str], folder: Path) -> Sequence[str]:
    section = {"name": "image_folder", "data_dir": FLAGS.data_dir, "skip_bad_images": FLAGS.skip_bad_images}
    section |= {"crop": "whole", "class_names": FLAGS.class_names, "joined_labels": FLAGS.joined_labels}
    config = framework.resolve_config({"dataset": section, "model": "linear"}, overrides)
    dataset = framework.Experiment(config).stored_dataset
    if dataset.objections:
        raise InputError(dataset.objections[0])
    # Under these names `imagenet` gives each split the role that it had in the folder.
    splits = (
        {"test": dataset.test, "validation": dataset.validation} if dataset.validation else {"validation": dataset.test}
    )
    for name, split in ({"train": dataset.train} | splits).items():
        if len(split):
            _write_split(split, folder, name)
    return dataset.class_names


def _write_archives(splits: dict[str, list[Path]], folder: Path) -> Sequence[str]:
    """Each split is read twice, first for its labels alone."""
    training = splits.get("train") or splits["training"]
    given, root = (training[0], FLAGS.image_column, FLAGS.label_column), local_path(FLAGS.data_dir)
    archive = Parquet(*given) if training[0].suffix == ".parquet" else WebDataset(*given, root)
    labels = {name: archive.labels(files) for name, files in splits.items()}
    known = labels.get("train") or labels["training"]
    if set(known.values) <= {internal.ABSENT} and not FLAGS.class_names:
        raise InputError(
            f"{training[0]} has no labelled image. Name the labels with --label_column, or if there are none, the "
            "classes with --class_names. If it is a packed folder of images, unpack it."
        )
    for name, own in list(labels.items()):
        is_placeholder = len(own.texts) == 1 and len(own.values) >= PLACEHOLDER_ROWS
        if own is not known and (is_placeholder or own.are_withheld):
            cause = "no labels, or all the same one"
            log.info("The split '%s' is left out, since its %d images have %s.", name, len(own.values), cause)
            del labels[name]
    # "test" comes before "val" and "validation", as it does when the shards are read.
    evaluation = next((labels[name] for name in sorted(labels) if labels[name] is not known), None)
    classes = internal.find_classes(known, evaluation, archive.class_names, FLAGS.class_names, FLAGS.joined_labels)
    if classes.objections:
        raise InputError(classes.objections[0])
    numbers = {name: classes.numbers(own, is_training=own is known) for name, own in labels.items()}
    for name, own_numbers in numbers.items():
        pairs = zip(archive.records(splits[name], images=True), own_numbers, strict=True)
        _write_rows(((place, image, number) for (place, image, _), number in pairs), len(own_numbers), folder, name)
    return classes.names


def _write_rows(examples: Iterator[tuple[str, bytes, int]], total: int, folder: Path, name: str) -> None:
    skipped: list[str] = []

    def records(count: int) -> Iterator[bytes]:
        for place, image, label in itertools.islice(examples, count):
            advance(1)
            if not (problem := internal.image_problem(image)):
                yield make_record(image, label)
            elif FLAGS.skip_bad_images:
                skipped.append(place.rstrip(","))
            else:
                raise InputError(f"{place} cannot be decoded: {problem}. Remove it, or pass --skip_bad_images.")

    with progress(f"writing {name}", total, "images") as advance:
        write_shards(folder, name, [records(size) for size in _shard_sizes(total)])
    if skipped:
        log.warning("Skipped %d bad image(s) of %d. The first is %s.", len(skipped), total, skipped[0])


def _shard_sizes(total: int) -> list[int]:
    count = min(FLAGS.shards or math.ceil(total / IMAGES_PER_SHARD), total)
    return [total // count + (number < total % count) for number in range(count)]


def _write_split(split: "framework.Split", folder: Path, name: str) -> None:
    def record(index: int) -> bytes:
        (image,) = split.read(np.array([index]))
        if problem := internal.image_problem(image):
            raise InputError(
                f"{split.describe(index)} cannot be decoded: {problem}. Remove it, or pass --skip_bad_images."
            )
        return make_record(image, split.labels[index])

    def records(indices: np.ndarray) -> Iterator[bytes]:
        for data in internal.prefetched(record, indices.tolist(), threads=8):
            yield data
            advance(1)

    order = np.random.RandomState(FLAGS.seed).permutation(len(split))
    with progress(f"writing {name}", len(split), "images") as advance:
        write_shards(
            folder, name, [records(indices) for indices in np.split(order, np.cumsum(_shard_sizes(len(order)))[:-1])]
        )


if __name__ == "__main__":
    run_command(main, FLAGS)
