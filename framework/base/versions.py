"""The stored formats, each with a version of its own. migrate.py turns the earlier versions into these."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .errors import InputError
from .files import read_json


@dataclass(frozen=True)
class Format:
    title: str
    version: int

    def stamp(self, fields: dict[str, Any]) -> dict[str, Any]:
        return {"format_version": self.version} | fields

    def version_of(self, stored: dict[str, Any], path: Path) -> int:
        """A file that states no version has the first."""
        version = stored.get("format_version", 1)
        if type(version) is not int or version < 1:
            raise InputError(f"{path} has the format version {version!r}, so it is damaged. Restore it from a copy.")
        if version > self.version:
            raise InputError(
                f"{path} has format version {version}, and this release reads up to {self.version}. Upgrade Stillhouse."
            )
        return version

    def read(self, path: Path, **required: type) -> dict[str, Any]:
        """A JSON file of this format, with its `format_version`. It must have the `required` keys, of these types."""
        stored = read_json(path)
        if not isinstance(stored, dict):
            raise InputError(f"{path} does not hold {self.title}. Check the path, or restore the file from a copy.")
        version = self.version_of(stored, path)
        for key, kind in required.items():
            if not isinstance(stored.get(key), kind):
                raise InputError(f"{path} has no valid '{key}', so it is not {self.title}. Restore it from a copy.")
        return stored | {"format_version": version}


CONFIG = Format("a config", 1)
IDENTITY = Format("a run's identity", 4)
DECISIONS = Format("a run's decisions", 1)
SUMMARY = Format("a run's summary", 1)
CHECKPOINT = Format("a checkpoint", 1)
BANK = Format("a bank", 2)
NETWORK = Format("a network's record", 2)
