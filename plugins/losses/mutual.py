import dataclasses
from typing import Annotated

import keras
import numpy as np
import tensorflow as tf

from framework import (
    Dataset,
    Fraction,
    InputError,
    Loss,
    LossInputs,
    Network,
    NonNegative,
    Positive,
    Section,
    divergence,
    label_loss,
    on_views,
    register,
)
from framework.internal import check_fits

from ._logits import softened


@register("loss")
def mutual(
    dataset: Dataset,
    student: Network,
    *,
    temperature: Positive = 1.0,
    kd_weight: NonNegative = 1.0,
    peer: Annotated[keras.Model | None, Section("model")] = None,
    standardise: bool = False,
    label_smoothing: Fraction = 0.0,
) -> Loss:
    """Deep mutual learning: the student and a peer train together, and each also learns from the other's outputs.

    Zhang et al., arXiv:1706.00384. With D(a, b) = T^2 * KL(softmax(a / T) || softmax(b / T)), which trains b only:

        loss = CE(y, z) + kd_weight * D(z_peer, z) + CE(y, z_peer) + kd_weight * D(z, z_peer)

    The peer defaults to the student's layers, with other weights from their initialisers. Name it in `peer` if the
    model's plugin assigns first weights of its own, as `airbench` does. It computes in float32, and is evaluated as
    `peer_accuracy`, without `ema_decay`'s average. `tools.export --classifier=peer` writes it. `standardise` is as
    in `kd`.
    """
    network = peer or _afresh(student.model)
    check_fits(network, dataset, "loss.peer")
    pairs = zip(network.get_weights(), student.model.get_weights(), strict=False)
    if all(np.array_equal(own, other) for own, other in pairs):
        raise InputError("the peer starts with the student's own weights, so it would stay its twin. Set loss.peer.")

    def learning(batch: LossInputs, other: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        gap = divergence(
            *(softened(each, temperature, standardise) for each in (tf.stop_gradient(other), batch.logits))
        )
        return label_loss(batch, label_smoothing), temperature**2 * tf.reduce_mean(gap, 1)

    def terms(batch: LossInputs) -> dict[str, tf.Tensor]:
        peers = dataclasses.replace(batch, logits=on_views(network, batch.views))
        (ce, kd), (peer_ce, peer_kd) = learning(batch, peers.logits), learning(peers, batch.logits)
        total = ce + peer_ce + kd_weight * (kd + peer_kd)
        return {"loss": total, "ce": ce, "kd": kd, "peer_ce": peer_ce, "peer_kd": peer_kd}

    return Loss(terms, modules={"peer": network}, classifiers=["peer"])


def _afresh(layer: keras.Layer) -> keras.Layer:
    """A copy with new weights. A frozen layer keeps its own, since it could never learn any."""
    # These have no weights, and Keras will not make a Lambda from its config.
    if isinstance(layer, keras.layers.Lambda) or not isinstance(layer, keras.Layer):
        return layer
    if isinstance(layer, keras.Model) and hasattr(layer, "inputs"):
        return keras.models.clone_model(layer, clone_function=_afresh)
    copy = type(layer).from_config(layer.get_config())
    if layer.weights and not layer.trainable_weights:
        copy.build_from_config(layer.get_build_config())
        copy.set_weights(layer.get_weights())
        if isinstance(copy, keras.layers.Normalization):
            copy.finalize_state()
    return copy
