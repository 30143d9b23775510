"""Damage within a JPEG's data, which decoders fill in with grey or noise."""

import re

import simplejpeg

_LOST = re.compile("premature end of data|bad Huffman|bad arithmetic|instead of RST")
# Where the first code of the luminance's AC table does not end a block, a run of zero bits is no picture.
_ZEROS_ARE_NOISE = re.compile(rb"\xff\xc4..\x10.{16}[^\0]|\x10\x00\x02\x01\x03\x03\x02\x04\x03", re.DOTALL)
_ZEROS = bytes(64)


def is_garbled(file: bytes) -> bool:
    """Whether data is cut out or zeroed. Padding, which libjpeg warns of too, is harmless."""
    try:
        warning, colours = "", "CMYK" if "K" in simplejpeg.decode_jpeg_header(file)[2] else "GRAY"
        simplejpeg.decode_jpeg(file, colours, min_height=1, min_width=1)  # At an eighth of the size.
    except ValueError as error:
        warning = str(error)
    start, tables = 2, b""
    while (marker := file[start : start + 2]).startswith(b"\xff") and marker != b"\xff\xda":
        start, segment = (end := start + 2 + int.from_bytes(file[start + 2 : start + 4])), file[start:end]
        tables += segment if marker == b"\xff\xc4" else b""
    padding = re.search(r"(\d+) extraneous bytes before marker 0xd9", warning)
    has_zeros = _ZEROS in file[start : file.find(b"\xff\xd9", start) - int(padding[1] if padding else 0)]
    return bool(_LOST.search(warning) or (has_zeros and ("extraneous" in warning or _ZEROS_ARE_NOISE.search(tables))))
