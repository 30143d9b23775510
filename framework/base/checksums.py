"""Sets of images, known by their checksums. A stored set keeps the leading 32 bits of each, which are uniform."""

import base64
import zlib

import numpy as np

NO_IMAGES = np.zeros(0, np.uint64)


def are_among(checksums: np.ndarray, others: np.ndarray) -> np.ndarray:
    return np.isin(_leading(checksums), _leading(others))


def pack_checksums(checksums: np.ndarray) -> str:
    """As text of about three characters an image: the gaps between the sorted values have leading zeros."""
    gaps = np.diff(np.unique(_leading(checksums)), prepend=np.uint32(0)).astype("<u4")
    return base64.b64encode(zlib.compress(gaps.view(np.uint8).reshape(-1, 4).T.tobytes(), 9)).decode()


def unpack_checksums(text: str) -> np.ndarray:
    """Raises a ValueError if the text is damaged."""
    try:
        planes = np.frombuffer(zlib.decompress(base64.b64decode(text)), np.uint8)
    except zlib.error as error:
        raise ValueError(error) from None
    gaps = np.frombuffer(planes.reshape(4, -1).T.tobytes(), "<u4")
    return np.cumsum(gaps, dtype=np.uint64) << np.uint64(32)


def _leading(checksums: np.ndarray) -> np.ndarray:
    return (np.asarray(checksums, np.uint64) >> np.uint64(32)).astype(np.uint32)
