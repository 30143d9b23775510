"""Indexing TFRecord shards. TensorFlow's reader checks every record's checksum on the way."""

import contextlib
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tensorflow as tf
from google.protobuf.message import DecodeError

from framework import InputError, progress

from ._stored_images import ENTRY, Checks, examined

# A record is its length (8 bytes), that length's checksum (4), the data, and the data's checksum (4).
HEADER_BYTES, FOOTER_BYTES = 12, 4
RECORDS_PER_READ = 128


class Keys(NamedTuple):
    image: str
    label: str


def first_features(shards: list[Path]) -> dict[str, str]:
    """The kind of each feature in the first record."""
    for shard in shards:
        for record in _records(shard, per_read=1):
            return {key: value.WhichOneof("kind") for key, value in _parse(record, shard, 0).items()}
    raise InputError(f"the split of {shards[0]} is empty: its shards hold no record. Copy or write them again.")


def index_shards(shards: list[Path], keys: Keys, checks: Checks) -> np.ndarray:
    with progress(f"indexing {shards[0].name}", sum(shard.stat().st_size for shard in shards), "B") as advance:
        parts = [
            np.fromiter(_entries(number, shard, keys, checks, advance), ENTRY) for number, shard in enumerate(shards)
        ]
    counts = [len(part) for part in parts]
    # Writers deal records evenly, so they leave a shard empty only when there are too few to go round.
    if 0 in counts and max(counts) > math.ceil(sum(counts) / len(counts)):
        raise InputError(f"the shard {shards[counts.index(0)]} is empty, as if truncated. Copy it again.")
    return np.concatenate(parts)


def _entries(
    number: int, shard: Path, keys: Keys, checks: Checks, advance: Callable[[int], None]
) -> Iterator[tuple[object, ...]]:
    start, name = 0, str(shard)
    for place, record in enumerate(_records(shard, RECORDS_PER_READ)):
        features = _parse(record, shard, place)
        images, labels = features[keys.image].bytes_list.value, features[keys.label].int64_list.value
        if len(images) != 1 or len(labels) != 1:
            cause = "several labels to an image" if len(labels) > 1 else f"not one '{keys.image}' and '{keys.label}'"
            raise InputError(f"{shard}, record {place}, has {cause}. Write it again, with one class an image.")
        image = images[0]
        # Pointing at the image within the record spares every later read the parsing.
        offset = start + HEADER_BYTES + record.find(image)
        yield number, place, offset, labels[0], *examined(image, name, place, checks)
        start += HEADER_BYTES + len(record) + FOOTER_BYTES
        advance(HEADER_BYTES + len(record) + FOOTER_BYTES)


def _parse(record: bytes, shard: Path, place: int) -> "tf.train.Features.FeatureEntry":
    try:
        return tf.train.Example.FromString(record).features.feature
    except DecodeError:
        raise InputError(f"{shard}, record {place}, is not a tf.train.Example. Write the shard again.") from None


def _records(shard: Path, per_read: int) -> Iterator[bytes]:
    count = size = 0
    cause = "is truncated"
    try:
        for batch in tf.data.TFRecordDataset(str(shard), buffer_size=1 << 20).batch(per_read).as_numpy_iterator():
            for record in batch:
                yield record
                count, size = count + 1, size + HEADER_BYTES + len(record) + FOOTER_BYTES
        if size == shard.stat().st_size:
            return
    except tf.errors.DataLossError as error:
        cause = "is truncated" if "truncated" in error.message else "fails its checksum"
        if per_read > 1:  # Go over it again one record at a time, to name the very one.
            list(map(len, _records(shard, per_read=1)))
    except (tf.errors.OpError, OSError) as error:
        raise InputError(f"cannot read {shard}: {getattr(error, 'message', error)}. Check the file.") from None
    raise InputError(_other_format(shard) or f"{shard}, record {count}, {cause}. Copy or write the shard again.")


def _other_format(shard: Path) -> str | None:
    with contextlib.suppress(OSError), shard.open("rb") as file:
        start = file.read(8)
        if start.startswith(b"\x1f\x8b\x08"):
            return f"{shard} is compressed, so its records cannot be reached by position. Unpack it with gunzip."
        if start == b"\x83\xaf\x70\xd1\x0d\x88\x4a\x3f":
            return f"{shard} is an ArrayRecord file, which is not supported. Prepare the data as tfrecord."
    return None
