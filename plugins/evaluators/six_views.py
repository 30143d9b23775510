import numpy as np

from framework import Classify, Evaluator, register

from ._softmax import log_softmax


@register("evaluator")
def six_views(*, every_epoch: bool = False) -> Evaluator:
    """Test-time augmentation: `six_views_accuracy` and `six_views_loss` of a weighted mean of logits.

    Jordan, arXiv:2404.00498. The image and its mirror image weigh a quarter each. Both are also moved by one pixel
    along the diagonal, in either direction, and those four views weigh an eighth each. They cost five more passes
    over the test split, so a training takes them only at its end, unless `every_epoch` is set.
    """

    def measure(classify: Classify, images: np.ndarray, labels: np.ndarray) -> dict[str, np.ndarray]:
        padded = np.pad(images, [(0, 0), (1, 1), (1, 1), (0, 0)], "reflect")
        views = [(1 / 4, images), (1 / 8, padded[:, :-2, :-2]), (1 / 8, padded[:, 2:, 2:])]
        logits = np.sum([weight * (classify(view) + classify(view[:, :, ::-1])) for weight, view in views], 0)
        log_p = log_softmax(logits)
        return {
            "six_views_accuracy": log_p.argmax(1) == labels,
            "six_views_loss": -log_p[np.arange(len(labels)), labels],
        }

    return Evaluator(measure, skips_interim=not every_epoch)
