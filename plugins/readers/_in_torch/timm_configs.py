"""Reading timm's `pretrained_cfg`. Both Pythons use this file."""

from collections.abc import Mapping
from typing import Any


def reading_of_timm(config: Mapping[str, Any], is_tested: bool = False) -> dict[str, Any]:
    """As timm's own validation reads images, at the model's training resolution or its test resolution."""
    return {
        "crop": min((is_tested and config.get("test_crop_pct")) or config.get("crop_pct") or 0.875, 1.0),
        "crop_mode": "squash" if config.get("crop_mode") == "squash" else "torchvision",
        "interpolation": "bicubic" if config.get("interpolation") == "bicubic" else "bilinear",
    }
