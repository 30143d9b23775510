from typing import Annotated, Literal

import keras

from framework import Dataset, Fraction, InputError, Range, register

from ._layers import MAX_DEPTH, normalised_input

# Depth, width and heads.
SIZES = {"mini": (6, 192, 3), "tiny": (12, 192, 3), "small": (12, 384, 6), "base": (12, 768, 12)}
SMALLEST_LARGE_IMAGE = 128
Override = Annotated[int, Range(at_least=0, at_most=100_000)]


@register("model")
def vit(
    dataset: Dataset,
    *,
    size: Literal["auto", "mini", "tiny", "small", "base"] = "auto",
    patch: Override = 0,
    depth: Annotated[Override, Range(at_most=MAX_DEPTH)] = 0,
    width: Override = 0,
    heads: Override = 0,
    drop_path: Fraction = 0.0,
    distillation_token: bool = False,
) -> keras.Model:
    """A vision transformer, as DeiT builds and initialises it.

    Dosovitskiy et al., arXiv:2010.11929, and Touvron et al., arXiv:2012.12877. From 128 pixels on, `auto` is DeiT's
    `tiny` with patches of 16. Below, it is `mini`, which is half as deep, with patches of an eighth of the side.
    `patch`, `depth`, `width` and `heads` overrule that. `drop_path` is the last block's stochastic depth.

    With a `distillation_token`, the logits are the mean of two heads, which the loss `deit` trains apart. The features
    are stem, block1, block2, ... and stage1 to stage3, which are tokens, and pool.
    """
    sides = dataset.image_shape[:2]
    is_large = min(sides) >= SMALLEST_LARGE_IMAGE
    usual = SIZES[("tiny" if is_large else "mini") if size == "auto" else size]
    depth, width, heads = (own or each for own, each in zip((depth, width, heads), usual, strict=True))
    patch = patch or (16 if is_large else max(min(sides) // 8, 1))
    if any(side % patch for side in sides):
        raise InputError(f"patches of {patch} pixels do not tile images of {sides}. Set model.patch to a divisor.")
    if width % heads:
        raise InputError(f"a width of {width} does not divide among {heads} heads. Change model.width or model.heads.")

    layers, (pixels, x) = keras.layers, normalised_input(dataset)
    bound = (patch**2 * x.shape[-1]) ** -0.5
    uniform = {f"{name}_initializer": keras.initializers.RandomUniform(-bound, bound) for name in ("kernel", "bias")}
    x = layers.Reshape((-1, width), name="patches")(layers.Conv2D(width, patch, patch, name="embed", **uniform)(x))
    tokens = _learned(x, 1 + distillation_token, "tokens")
    x = layers.Concatenate(1, name="with_tokens")([tokens, x])
    x = layers.Add(name="stem")([x, _learned(x, x.shape[1], "positions")])
    for number in range(1, depth + 1):
        x = _block(x, heads, drop_path * (number - 1) / max(depth - 1, 1), f"block{number}")
        for stage in (stage for stage in (1, 2, 3) if number == -(-stage * depth // 3)):
            x = layers.Identity(name=f"stage{stage}")(x)
    x = _norm(x, "norm")
    logits = _dense(layers.Identity(name="pool")(x[:, 0]), dataset.classes, "fc")
    if distillation_token:
        logits = layers.Average(name="both_heads")([logits, _dense(x[:, 1], dataset.classes, "fc_distillation")])
    return keras.Model(pixels, logits, name="vit")


def _learned(x: keras.KerasTensor, count: int, name: str) -> keras.KerasTensor:
    """A trained table [images, count, width]. Looking up its rows for each image needs no layer of our own."""
    numbers = keras.ops.cumsum(keras.ops.tile(keras.ops.ones_like(x[:, :1, 0], "int32"), (1, count)), 1) - 1
    return keras.layers.Embedding(count, x.shape[-1], _normal(), name=name)(numbers)


def _block(x: keras.KerasTensor, heads: int, drop_path: float, name: str) -> keras.KerasTensor:
    layers, (_, count, width) = keras.layers, x.shape

    def added(x: keras.KerasTensor, branch: keras.KerasTensor, name: str) -> keras.KerasTensor:
        branch = layers.Dropout(drop_path, (None, 1, 1), name=f"{name}_drop")(branch) if drop_path else branch
        return layers.Add(name=name)([x, branch])

    def by_head(role: str, order: tuple[int, int, int]) -> keras.KerasTensor:
        values = layers.Reshape((count, heads, -1), name=f"{name}_{role}_heads")(
            _dense(normed, width, f"{name}_{role}")
        )
        return layers.Permute(order, name=f"{name}_{role}_order")(values)

    normed = _norm(x, f"{name}_norm1")
    scores = keras.ops.matmul(by_head("query", (2, 1, 3)) * (width // heads) ** -0.5, by_head("key", (2, 3, 1)))
    attended = keras.ops.matmul(layers.Softmax(name=f"{name}_softmax")(scores), by_head("value", (2, 1, 3)))
    attended = layers.Reshape((count, width), name=f"{name}_join")(keras.ops.transpose(attended, (0, 2, 1, 3)))
    x = added(x, _dense(attended, width, f"{name}_project"), f"{name}_attended")
    hidden = layers.Activation("gelu", name=f"{name}_gelu")(_dense(_norm(x, f"{name}_norm2"), 4 * width, f"{name}_up"))
    return added(x, _dense(hidden, width, f"{name}_down"), name)


def _dense(x: keras.KerasTensor, units: int, name: str) -> keras.KerasTensor:
    return keras.layers.Dense(units, kernel_initializer=_normal(), name=name)(x)


def _norm(x: keras.KerasTensor, name: str) -> keras.KerasTensor:
    return keras.layers.LayerNormalization(epsilon=1e-6, name=name)(x)


def _normal() -> keras.Initializer:
    return keras.initializers.RandomNormal(0, 0.02)
