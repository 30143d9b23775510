import keras
import numpy as np

from framework import Count, Dataset, InputError, Rows, register

from ._layers import normalised_input
from ._whitening import whitened


@register("model")
def airbench(dataset: Dataset, rows: Rows, *, widths: tuple[Count, ...] = (64, 256, 256)) -> keras.Model:
    """A shallow, wide network that learns in few epochs, behind a frozen stem that whitens the images' 2x2 patches.

    Jordan, arXiv:2404.00498. Each width is a stage of two convolutions with a max pool between them. They start as
    the identity on as many channels as they are given. The stem lacks the authors' trained bias, so that no gradient
    has to reach it. The features are stem, stage1, stage2, ... and pool.
    """
    if min(dataset.image_shape[:2]) <= 2 ** len(widths) or not widths:
        raise InputError(
            f"model.widths has {len(widths)} stages, which images of {dataset.image_shape} do not allow. "
            "Give one or more, and fewer than it takes to halve the images to one pixel."
        )
    pixels, x = normalised_input(dataset)
    x = keras.layers.Activation("gelu", name="stem")(whitened(x, dataset, rows.train, 2, "whiten"))
    for stage, width in enumerate(widths, 1):
        x = keras.layers.MaxPooling2D(2, name=f"block{stage}_pool")(_convolve(x, width, f"block{stage}_conv1"))
        x = _activate(x, f"block{stage}_bn1", f"block{stage}_gelu")
        x = _activate(_convolve(x, width, f"block{stage}_conv2"), f"block{stage}_bn2", f"stage{stage}")
    # A plain pool, since the gradient of a global one is shared among ties.
    x = keras.layers.Flatten(name="pool")(keras.layers.MaxPooling2D(x.shape[1:3], name="last_pool")(x))
    # The paper's 1 / 256 at its width. With the square root, the classifier's learning rate suits other widths too.
    x = keras.layers.Rescaling(1 / (16 * widths[-1] ** 0.5), name="shrink")(x)
    start = keras.initializers.RandomUniform(-(3**0.5), 3**0.5)
    logits = keras.layers.Dense(dataset.classes, use_bias=False, kernel_initializer=start, name="fc")(x)
    return keras.Model(pixels, logits, name="airbench")


def _convolve(x: keras.KerasTensor, filters: int, name: str) -> keras.KerasTensor:
    start = keras.initializers.VarianceScaling(1 / 3, "fan_in", "uniform")
    layer = keras.layers.Conv2D(filters, 3, padding="same", use_bias=False, kernel_initializer=start, name=name)
    outputs, kernel, copied = layer(x), layer.kernel.numpy(), min(x.shape[-1], filters)
    kernel[..., :copied] = 0
    kernel[1, 1, :copied, :copied] = np.eye(copied)
    layer.kernel.assign(kernel)
    return outputs


def _activate(x: keras.KerasTensor, norm: str, output: str) -> keras.KerasTensor:
    x = keras.layers.BatchNormalization(momentum=0.6, epsilon=1e-5, scale=False, name=norm)(x)
    return keras.layers.Activation("gelu", name=output)(x)
