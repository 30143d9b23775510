"""Names as people and their systems spell them."""

import re
import unicodedata
from pathlib import Path

from .errors import InputError

MAX_NAMES_BYTES = 16 << 20


def composed(name: str) -> str:
    """The name in Unicode's composed form. macOS decomposes accents where other systems do not."""
    return unicodedata.normalize("NFC", name)


def class_name(text: str) -> str:
    """Composed and stripped, with an escape such as \\xe9 for each byte of a file's name that is not UTF-8."""
    return composed(re.sub(r"[\ud800-\udfff]", lambda byte: f"\\x{ord(byte[0]) & 0xFF:02x}", text)).strip()


def natural_order(name: str) -> tuple[list[str | int], str]:
    """The sort key of class names and file names: 9 comes before 10."""
    pieces = re.split(r"([0-9]+)", composed(name))
    return [int(piece) if position % 2 else piece for position, piece in enumerate(pieces)], name


def read_class_names(file: Path) -> list[str]:
    """From a text file with one on each line."""
    try:
        if file.stat().st_size > MAX_NAMES_BYTES:
            raise InputError(f"{file} is above the limit of 16 MiB for class names. Check the path.")
        text = file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        text = "\0"
    except OSError as error:
        raise InputError(f"cannot read {file}: {error.strerror}. Check the path and its permissions.") from None
    if "\0" in text:
        raise InputError(f"{file} is not UTF-8 text. Save it as UTF-8, with a class's name on each line.")
    return list(filter(None, map(class_name, text.split("\n"))))
