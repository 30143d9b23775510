"""Downloading a dataset that the user named."""

import hashlib
import http.client
import os
import urllib.request
from collections.abc import Callable, Sequence
from pathlib import Path

from framework import InputError, log, progress
from framework.internal import CacheEntry, cached, is_dry_run

TIMEOUT_SECONDS = 30
MAX_BYTES = 1 << 30


def keras_datasets() -> Path:
    return Path(os.environ.get("KERAS_HOME") or "~/.keras", "datasets").expanduser()


def earlier_download(title: str) -> list[Path]:
    """The dataset's folder in the cache, unless it is damaged. Files that were put there by hand serve too."""
    entry = CacheEntry("downloads", title.lower())
    return [] if entry.is_damaged() else [entry.folder]


def downloaded(title: str, fetch: Callable[[Path], None]) -> Path:
    """The dataset's folder in the cache, which `fetch` fills once."""
    if is_dry_run():
        raise InputError(f"{title} is not on this machine, and a check writes nothing. Set dataset.data_dir, or train.")
    return cached("downloads", title.lower(), fetch)


def download(urls: Sequence[str], target: Path, sha256: str) -> None:
    """Tries each address until one gives the right file. The caller removes `target` after a failure."""
    failures = []
    for url in urls:
        log.info("Downloading %s", url)
        try:
            _fetch(url, target, sha256)
            return
        except (OSError, http.client.HTTPException, ValueError) as error:
            failures.append(f"  {url}: {error}")
    raise InputError(
        "\n".join(["the download failed:", *failures, "Fetch the file yourself and set dataset.data_dir."])
    )


def _fetch(url: str, target: Path, sha256: str) -> None:
    hasher = hashlib.sha256()
    with urllib.request.urlopen(url, timeout=TIMEOUT_SECONDS) as response, target.open("wb") as file:
        with progress(target.name, response.length, "B") as advance:
            while (chunk := response.read1(1 << 18)) and file.tell() < MAX_BYTES:
                file.write(chunk)
                hasher.update(chunk)
                advance(len(chunk))
        if response.length:
            raise ValueError(f"it was cut off after {file.tell()} bytes")
    if hasher.hexdigest() != sha256:
        raise ValueError("it has the wrong checksum")
