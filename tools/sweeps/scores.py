"""How runs are compared on the validation split, by a search and by the report alike."""

from typing import Any

from framework import RunFolder

# So small that the loss only breaks ties, which are common on a small validation split.
WEIGHT_OF_LOSS, LARGEST_LOSS = 1e-7, 10.0


def accuracy_in(evaluation: dict[str, Any]) -> float:
    """On the test split. A run without labels has its agreement with the teacher instead."""
    return evaluation["accuracy" if "accuracy" in evaluation else "agreement"]


def validates(evaluation: dict[str, Any]) -> bool:
    """Whether it has validation metrics of other examples than those that it reports."""
    return "validation_accuracy" in evaluation and evaluation["validation_loss"] != evaluation["loss"]


def ranking_evaluation(folder: RunFolder) -> dict[str, Any]:
    """Of a finished run: its last. Under `patience` that is by design past its peak, so it is the best."""
    return folder.summary()["best" if folder.identity()["settings"].get("patience") else "final"]


def validation_score(evaluation: dict[str, Any]) -> float:
    return evaluation["validation_accuracy"] - WEIGHT_OF_LOSS * min(evaluation["validation_loss"], LARGEST_LOSS)
