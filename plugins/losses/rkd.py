import tensorflow as tf

from framework import Fraction, Loss, NonNegative, Plan, Teacher, register

from ._relations import Grouping, GroupSize, relation_loss


@register("loss")
def rkd(
    plan: Plan,
    teacher: Teacher,
    *,
    feature: str = "pool",
    teacher_feature: str = "",
    ce_weight: NonNegative = 1.0,
    distance_weight: NonNegative = 25.0,
    angle_weight: NonNegative = 50.0,
    group_size: GroupSize = 64,
    label_smoothing: Fraction = 0.0,
) -> Loss:
    """Relational distillation: matches the distances and the angles among the examples of a group.

    Park et al., arXiv:1904.05068. With d[i, j] = |f_i - f_j| over the mean of those distances, a[i, j, k] the cosine
    between f_j - f_i and f_k - f_i, and h the Huber loss:

        loss = ce_weight * CE + distance_weight * mean h(d_student - d_teacher)
                              + angle_weight * mean h(a_student - a_teacher)
    """

    def geometry(vectors: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        offsets = vectors[:, None] - vectors[:, :, None]
        squares = tf.reduce_sum(tf.square(offsets), -1)
        apart = squares > 1e-12
        lengths = tf.where(apart, tf.sqrt(tf.where(apart, squares, 1.0)), 0.0)
        mean = tf.reduce_sum(lengths, [1, 2], keepdims=True) / max(lengths.shape[1] * (lengths.shape[1] - 1), 1)
        directions = tf.math.divide_no_nan(offsets, lengths[..., None])
        return tf.math.divide_no_nan(lengths, mean), tf.matmul(directions, directions, transpose_b=True)

    def huber(error: tf.Tensor) -> tf.Tensor:
        return tf.where(tf.abs(error) < 1, tf.square(error) / 2, tf.abs(error) - 0.5)

    def compare(own: tf.Tensor, other: tf.Tensor) -> dict[str, tf.Tensor]:
        distance, angle = (huber(a - b) for a, b in zip(geometry(own), geometry(other), strict=True))
        return {"distance": tf.reduce_mean(distance, 2), "angle": tf.reduce_mean(angle, [2, 3])}

    return relation_loss(
        compare,
        Grouping(plan, group_size),
        (feature, teacher_feature),
        (ce_weight, label_smoothing),
        distance=distance_weight,
        angle=angle_weight,
    )
