import tensorflow as tf

from framework import Fraction, Loss, NonNegative, Plan, Teacher, register

from ._relations import Grouping, GroupSize, relation_loss, unit

EPSILON = 1e-7


@register("loss")
def pkt(
    plan: Plan,
    teacher: Teacher,
    *,
    feature: str = "pool",
    teacher_feature: str = "",
    ce_weight: NonNegative = 1.0,
    pkt_weight: NonNegative = 30000.0,
    group_size: GroupSize = 64,
    label_smoothing: Fraction = 0.0,
) -> Loss:
    """Probabilistic knowledge transfer: matches each example's distribution over its neighbours in a group.

    Passalis and Tefas, arXiv:1803.10837. With p[i, j] proportional to 1 + cos(f_i, f_j), and summing to 1 over j:

        loss = ce_weight * CE + pkt_weight * mean_ij p_teacher * log(p_teacher / p_student)
    """

    def neighbours(vectors: tf.Tensor) -> tf.Tensor:
        likeness = 1 + tf.matmul(unit(vectors), unit(vectors), transpose_b=True)
        return likeness / tf.reduce_sum(likeness, -1, keepdims=True)

    def compare(own: tf.Tensor, other: tf.Tensor) -> dict[str, tf.Tensor]:
        own, other = neighbours(own), neighbours(other)
        return {"pkt": tf.reduce_mean(other * tf.math.log((other + EPSILON) / (own + EPSILON)), -1)}

    return relation_loss(
        compare, Grouping(plan, group_size), (feature, teacher_feature), (ce_weight, label_smoothing), pkt=pkt_weight
    )
