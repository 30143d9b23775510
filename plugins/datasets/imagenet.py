from typing import Literal

from framework import Dataset, Location, register

from ._records import load_records
from ._roles import ReadValidation
from ._sizes import BitDepth, Classes, ImageSize
from ._stored_images import DropCopies


@register("dataset")
def imagenet(
    *,
    data_dir: Location,
    image_size: ImageSize = 224,
    classes: Classes | None = None,
    first_label: Literal[0, 1] | None = None,
    image_key: str = "",
    label_key: str = "",
    skip_bad_images: bool = False,
    test_split: str = "",
    bit_depth: BitDepth | None = None,
    read_validation: ReadValidation = True,
    drop_copies: DropCopies = False,
) -> Dataset:
    """TFRecord shards of ImageNet, or of any image set in one of its layouts.

    The feature keys, the class count and the first label are found from the data; the options overrule that.
    """
    return load_records(
        data_dir,
        image_size,
        classes,
        first_label,
        image_key,
        label_key,
        skip_bad_images,
        test_split,
        bit_depth,
        read_validation,
        drop_copies,
    )
