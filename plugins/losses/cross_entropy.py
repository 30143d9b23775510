from framework import Fraction, Loss, label_loss, register


@register("loss")
def cross_entropy(*, label_smoothing: Fraction = 0.0) -> Loss:
    """Cross-entropy with the labels, averaged over the views.

    Label smoothing (Szegedy et al., arXiv:1512.00567) trains on (1 - s) * y + s / classes.
    """
    return Loss(lambda batch: {"loss": label_loss(batch, label_smoothing)}, labels_only=True)
