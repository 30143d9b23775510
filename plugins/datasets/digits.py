from pathlib import Path

import numpy as np

from framework import ArraySplit, Dataset, register


@register("dataset")
def digits() -> Dataset:
    """The 1,797 UCI handwritten digits of 8x8 pixels, shipped with the package. Every fifth is a test image.

    By E. Alpaydin and C. Kaynak, under CC BY 4.0; see digits.LICENSE.
    """
    table = np.loadtxt(Path(__file__).with_name("digits.csv.gz"), delimiter=",", dtype=np.int64)
    images = np.round(table[:, :64] * (255 / 16)).astype(np.uint8).reshape(-1, 8, 8, 1)
    is_test = np.arange(len(table)) % 5 == 4
    train, test = (ArraySplit(images[rows], table[rows, 64], "digits") for rows in (~is_test, is_test))
    return Dataset.from_arrays(train, test)
