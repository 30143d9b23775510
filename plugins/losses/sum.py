import dataclasses
from collections.abc import Mapping
from typing import Annotated, Any

import tensorflow as tf

from framework import Loss, LossInputs, NonNegative, Section, register


@register("loss", "sum")
def weighted_sum(
    *,
    first: Annotated[Loss, Section("loss", "cross_entropy")],
    second: Annotated[Loss, Section("loss", "kd")],
    first_weight: NonNegative = 1.0,
    second_weight: NonNegative = 1.0,
) -> Loss:
    """The weighted sum of any two losses, either of which may be a sum again.

        loss = first_weight * first + second_weight * second

    Most losses include the cross-entropy, so set `ce_weight=0` in one of them to count it once. Terms, weights and
    state go by the names `first.NAME` and `second.NAME`.
    """
    parts = {"first": first, "second": second}

    def joined(field: str) -> dict[str, Any]:
        return {f"{part}.{name}": each for part, loss in parts.items() for name, each in getattr(loss, field).items()}

    def terms(batch: LossInputs) -> dict[str, tf.Tensor]:
        named = {
            f"{part}.{name}": term
            for part, loss in parts.items()
            for name, term in loss.terms(_as_seen_by(f"{part}.", batch)).items()
        }
        for part in (part for part, loss in parts.items() if loss.labels_only):
            if not any(name.startswith(f"{part}.") and name.endswith((".ce", "_ce")) for name in named):
                named[f"{part}.ce"] = named[f"{part}.loss"]  # So that an optimizer finds the labels' terms by one name.
            # The other part may have asked for unlabelled examples.
            named[f"{part}.loss"] = tf.where(tf.reduce_any(batch.labels > 0, 1), named[f"{part}.loss"], 0.0)
        return {"loss": first_weight * named["first.loss"] + second_weight * named["second.loss"], **named}

    return Loss(
        terms,
        student_features=list(dict.fromkeys([*first.student_features, *second.student_features])),
        teacher_features=list(dict.fromkeys([*first.teacher_features, *second.teacher_features])),
        classifiers=[f"{part}.{name}" for part, loss in parts.items() for name in loss.classifiers],
        objections=[*first.objections, *second.objections],
        labels_only=first.labels_only and second.labels_only,
        **{field: joined(field) for field in ("weights", "modules", "statistics", "memory")},
    )


def _as_seen_by(prefix: str, batch: LossInputs) -> LossInputs:
    def own(values: Mapping[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        return {name.removeprefix(prefix): value for name, value in values.items() if name.startswith(prefix)}

    return dataclasses.replace(
        batch,
        weights=own(batch.weights),
        state=own(batch.state),
        propose=lambda name, value: batch.propose(prefix + name, value),
        recall=lambda name, indices: batch.recall(prefix + name, indices),
    )
