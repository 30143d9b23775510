"""Writing TFRecord shards in the layout that the dataset `imagenet` reads."""

from collections.abc import Iterable, Sequence
from pathlib import Path


def make_record(image: bytes, label: int) -> bytes:
    import tensorflow as tf

    example = tf.train.Example()
    example.features.feature["image/encoded"].bytes_list.value.append(image)
    example.features.feature["image/class/label"].int64_list.value.append(label)
    return example.SerializeToString()


def write_shards(folder: Path, split: str, shards: Sequence[Iterable[bytes]]) -> None:
    import tensorflow as tf

    folder.mkdir(exist_ok=True)
    try:
        for number, records in enumerate(shards):
            with tf.io.TFRecordWriter(str(folder / f"{split}-{number:05d}-of-{len(shards):05d}")) as writer:
                for record in records:
                    writer.write(record)
    except tf.errors.OpError as error:
        raise OSError(error.message) from None
