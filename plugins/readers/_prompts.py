"""A classifier from the names of its classes, for a model of images and texts."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from framework import digest, file_digest, log
from framework.internal import cached, read_json, reader_of

from ._repositories import Repository
from ._torch_process import in_torch

TOKENIZERS = ("tokenizer.json", "spiece.model", "tokenizer.model", "vocab.json", "vocab.txt")
BESIDE_A_TOKENIZER = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "merges.txt")


def text_model_of(source: str | Path) -> Repository | None:
    """The repository of a hub model that has a text tower, such as CLIP or SigLIP."""
    reader = reader_of(source)
    if not reader or reader.name not in ("hf://", "json"):
        return None
    repository = Repository(source)
    return repository if "text_config" in read_json(repository.config_file) else None


def text_vectors(repository: Repository, texts: Sequence[Sequence[str]]) -> np.ndarray:
    """[classes, width], from each class's `texts`. Times an image's unit vector, they give its logits."""
    repository.one_of(TOKENIZERS, "Save its tokenizer beside it.")
    files = [repository.config_file, *repository.weights(), *map(repository.find, TOKENIZERS + BESIDE_A_TOKENIZER)]

    def embed(folder: Path) -> None:
        log.info("Reading %d prompts with the text tower of %s.", sum(map(len, texts)), repository.source)
        request = {"folder": str(repository.config_file.parent.absolute()), "texts": texts}
        with in_torch("embed", repository.source, request) as (_, arrays):
            np.savez(folder / "prompts.npz", vectors=arrays["vectors"])

    key = digest([file_digest(file) for file in files if file], texts)
    with np.load(cached("prompts", key[:16], embed) / "prompts.npz") as stored:
        return stored["vectors"]
