import os
import pickle
from pathlib import Path

import numpy as np
import pytest

from framework.internal import load_pickle
from tests.support import refused


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_arrays_in_every_protocol_order_and_byte_order(protocol):
    block = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
    arrays = {"c": block, "f": block.T, "turned": block.transpose(1, 0, 2), "big": block.astype(">i2")}
    loaded = load_pickle(pickle.dumps(arrays | {b"labels": [np.int64(3), 4], "empty": block[:0]}, protocol), "file")
    np.testing.assert_equal(loaded, arrays | {"labels": [3, 4], "empty": block[:0]})


def test_python_2():
    data = (
        b"\x80\x02}U\x04datacnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b\x87R(K\x01K\x02\x85"
        b"cnumpy\ndtype\nU\x02u1K\x00K\x01\x87R(K\x03U\x01|NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb\x89U\x02\xfe\x07tbs."
    )
    assert load_pickle(data, "file")["data"].tolist() == [254, 7]


class Payload:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize("value", [{"x": Payload()}, {"x": np.array([Payload()])}, {"x": np.array([1], object)}, [1]])
def test_nothing_but_a_dict_of_plain_arrays_is_loaded(value):
    with refused("weights.pkl"):
        load_pickle(pickle.dumps(value), "weights.pkl")
    assert not Path("ran").exists()
