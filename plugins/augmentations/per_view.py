from typing import Annotated

import numpy as np
import tensorflow as tf

from framework import Augmentation, Dataset, Draws, InputError, Plan, Section, as_bytes, register
from framework.internal import as_evaluated


@register("augmentation")
def per_view(
    dataset: Dataset,
    plan: Plan,
    *,
    first: Annotated[Augmentation, Section("augmentation")],
    others: Annotated[Augmentation, Section("augmentation")],
) -> Augmentation:
    """One augmentation for each example's first view and another for the rest, such as a weak and a strong one."""
    if plan.views < 2:
        raise InputError("the augmentation per_view needs several views. Set views=2.")
    if first.for_teacher or others.for_teacher:
        raise InputError("an augmentation with views for the teacher cannot be within per_view. Put it around it.")

    def apply(images: tf.Tensor, draws: Draws) -> tf.Tensor:
        places = np.arange(images.shape[0]).reshape(-1, plan.views)

        def views_by(augmentation: Augmentation, own: np.ndarray) -> tf.Tensor:
            given, own_draws = tf.cast(tf.gather(as_bytes(images), own), images.dtype), draws.subset(own)
            # Each augmentation counts only its own views of an example.
            epoch, view = tf.gather(draws.visits, own) // plan.views, own % plan.views
            own_draws.visits = epoch * (len(own) // len(places)) + tf.maximum(view - 1, 0)
            given = given if augmentation.decodes else as_evaluated(dataset, given, rounded=True)
            return tf.cast(augmentation.apply(given, own_draws), tf.float32)

        firsts, rest = places[:, 0], places[:, 1:].ravel()
        parts = views_by(first, firsts), views_by(others, rest)
        both = tf.concat([tf.ensure_shape(as_bytes(each, *parts), [None, *dataset.image_shape]) for each in parts], 0)
        return tf.cast(tf.gather(both, np.argsort(np.concatenate([firsts, rest]))), tf.float32)

    return Augmentation(apply, decodes=first.decodes or others.decodes)
