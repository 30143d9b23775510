from collections.abc import Sequence

import tensorflow as tf

from framework import Fraction, Network, Plan, Teacher, TeacherOutputs, Tensors, Update, register


@register("teacher", "ema")
class MeanTeacher(Teacher):
    """The moving average of the student, which sees the student's views.

    Tarvainen and Valpola, arXiv:1703.01780. After t updates, with d = min(t / (t + 1), decay):

        teacher = d * teacher + (1 - d) * student

    The moving statistics are averaged too, and the teacher runs in inference mode. The authors' runs in training mode,
    on a view of its own.
    """

    # It follows from the student, which the identity covers.
    fingerprint, count = "the student's average", 1

    def __init__(self, student: Network, plan: Plan, *, decay: Fraction = 0.999) -> None:
        self._student, self._precision, self._decay = student, plan.precision, decay
        self.weights = list(student.arrays().values())

    def follow(self, weights: Tensors, student: Tensors, now: Update) -> Tensors:
        share = tf.maximum(1 / (now.step + 2), 1 - self._decay)
        return [own + share * (new - own) for own, new in zip(weights, student, strict=True)]

    def feature_shapes(self, name: str) -> list[tuple[int, ...]]:
        return [self._student.feature_shape(name)]

    def predict(self, weights: Tensors, views: tf.Tensor, stored: tf.Tensor, features: Sequence[str]) -> TeacherOutputs:
        images = tf.reshape(views, [-1, *views.shape[2:]])
        forward = self._student(weights, images, precision=self._precision, features=features, leading=views.shape[:2])
        return TeacherOutputs(forward.logits[..., None], {name: [each] for name, each in forward.features.items()})
