"""The text tower of a model for images and texts."""

import numpy as np
import torch

from .hub import LOCAL, load_transformers
from .networks import refusing

TEXTS_AT_ONCE = 64


def embedded(folder: str, texts: list[list[str]]) -> np.ndarray:
    """For each class, the mean direction of its texts, at the length that makes a product with an image a logit."""
    import transformers

    with refusing("cannot read texts"), torch.no_grad():
        model, tokenizer = (
            load_transformers(folder)[0].eval(),
            transformers.AutoTokenizer.from_pretrained(folder, **LOCAL),
        )
        # SigLIP reads the last position, so its texts must be padded as they were in training.
        length = min(model.config.text_config.max_position_embeddings, tokenizer.model_max_length)
        flat, vectors = [text for own in texts for text in own], []
        for start in range(0, len(flat), TEXTS_AT_ONCE):
            options = {"padding": "max_length", "max_length": length, "truncation": True, "return_tensors": "pt"}
            outputs = model.get_text_features(**tokenizer(flat[start : start + TEXTS_AT_ONCE], **options))
            vectors.append(outputs if torch.is_tensor(outputs) else outputs.pooler_output)
        units = torch.nn.functional.normalize(torch.cat(vectors), dim=1).reshape(len(texts), len(texts[0]), -1)
        return (torch.nn.functional.normalize(units.mean(1), dim=1) * model.logit_scale.exp()).numpy()
