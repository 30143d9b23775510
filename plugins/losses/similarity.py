import tensorflow as tf

from framework import Fraction, Loss, NonNegative, Plan, Teacher, register

from ._relations import Grouping, GroupSize, relation_loss, unit


@register("loss")
def similarity(
    plan: Plan,
    teacher: Teacher,
    *,
    feature: str = "stage3",
    teacher_feature: str = "",
    ce_weight: NonNegative = 1.0,
    similarity_weight: NonNegative = 3000.0,
    group_size: GroupSize = 64,
    label_smoothing: Fraction = 0.0,
) -> Loss:
    """Similarity-preserving distillation (SP): matches the inner products among the examples of a group.

    Tung and Mori, arXiv:1907.09682. With F the flattened features, and G = F F^T with each row scaled to length 1:

        loss = ce_weight * CE + similarity_weight * mean_ij (G_student - G_teacher)^2
    """

    def compare(own: tf.Tensor, other: tf.Tensor) -> dict[str, tf.Tensor]:
        own, other = (unit(tf.matmul(vectors, vectors, transpose_b=True)) for vectors in (own, other))
        return {"similarity": tf.reduce_mean(tf.square(own - other), -1)}

    return relation_loss(
        compare,
        Grouping(plan, group_size),
        (feature, teacher_feature),
        (ce_weight, label_smoothing),
        similarity=similarity_weight,
    )
