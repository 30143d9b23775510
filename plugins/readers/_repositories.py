"""The files of a model of timm or transformers, on the Hugging Face Hub or in a folder."""

import re
from collections.abc import Sequence
from pathlib import Path

from framework import InputError
from framework.internal import is_dry_run, read_json

from ._extras import optional

# A repository has one of each. No other file is fetched.
WEIGHTS = (
    *("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json"),
    *("open_clip_model.safetensors", "open_clip_pytorch_model.bin"),
)
PROCESSORS = ("preprocessor_config.json", "processor_config.json")


class Repository:
    """`source` is hf://OWNER/NAME, a folder, or its config.json."""

    def __init__(self, source: str | Path) -> None:
        self._is_on_hub = str(source).startswith("hf://")
        self.source = source = Path(source, "config.json") if Path(source).is_dir() else source
        if self._is_on_hub and not re.fullmatch(r"hf://[\w.-]+/[\w.-]+(@.+)?", str(source)):
            raise InputError(f"{source} is no name of a model. Write it like hf://timm/resnet18.a1_in1k.")
        if not self._is_on_hub and Path(source).name != "config.json":
            raise InputError(f"{source} is not the config.json of a model of timm or transformers. Give that file.")
        # Why the Hub could not be asked, if so. The files that are in its cache still serve.
        self._failure = ""
        self.config_file = self.one_of(["config.json"])

    def find(self, name: str) -> Path | None:
        if self._is_on_hub:
            return self._download(name)
        return file if (file := Path(self.source).with_name(name)).is_file() else None

    def one_of(self, names: Sequence[str], remedy: str = "Check the name, and that it is a model of images.") -> Path:
        if found := next(filter(None, map(self.find, names)), None):
            return found
        if is_dry_run() and self._is_on_hub:
            raise InputError(
                f"{self.source} has not been downloaded, and a check downloads nothing. First run: python -m "
                f"tools.convert {self.source} --output=model.keras"
            )
        if self._failure:
            raise InputError(
                f"cannot get {names[0]} of {self.source} ({self._failure}). Check the name. A private model needs "
                "HF_TOKEN, and a machine without a network needs the output of python -m tools.convert from one that "
                "has it."
            )
        raise InputError(f"{self.source} has no {' or '.join(names[:3])}. {remedy}")

    def weights(self) -> list[Path]:
        """The file of weights, or their index and then its shards."""
        first = self.one_of(WEIGHTS)
        shards = sorted(set(read_json(first)["weight_map"].values())) if first.suffix == ".json" else ()
        return [first, *(self.one_of([name]) for name in shards)]

    def _download(self, file: str) -> Path | None:
        hub, errors = (optional(name, "hub", self.source) for name in ("huggingface_hub", "huggingface_hub.errors"))
        name, _, revision = str(self.source).removeprefix("hf://").partition("@")
        is_local = is_dry_run() or bool(self._failure)
        try:
            return Path(hub.hf_hub_download(name, file, revision=revision or None, local_files_only=is_local))
        except Exception as error:  # The library passes on the errors of its HTTP client.
            is_absent = hub.try_to_load_from_cache(name, file, revision=revision or None)
            if not (is_local or is_absent or isinstance(error, errors.RemoteEntryNotFoundError)):
                self._failure = " ".join(str(error).split())[:300]
            return None
