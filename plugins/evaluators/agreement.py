import numpy as np

from framework import Classify, Evaluator, InputError, Teacher, register

from ._softmax import log_softmax


@register("evaluator")
def agreement(teacher: Teacher | None, *, every_epoch: bool = True) -> Evaluator:
    """How faithful the student is to a teacher that runs networks: `agreement`, `teacher_kl` and `teacher_accuracy`.

    Stanton et al., arXiv:2106.05945. With t the mean of the teachers' logits and z the student's:

        agreement  = mean (argmax t == argmax z)
        teacher_kl = mean KL(softmax(t) || softmax(z))

    Without `every_epoch`, a costly teacher is run only in the last evaluation.
    """
    if teacher is None:
        raise InputError("the evaluator agreement needs a teacher, and there is none. Set teacher.name=online.")
    if not teacher.has_logits:
        raise InputError("the evaluator agreement needs logits, and the teacher has features only. Turn it off.")

    def measure(classify: Classify, images: np.ndarray, labels: np.ndarray) -> dict[str, np.ndarray]:
        own, theirs = log_softmax(classify(images)), log_softmax(classify(images, by="teacher"))
        return {
            "agreement": own.argmax(1) == theirs.argmax(1),
            "teacher_kl": np.sum(np.exp(theirs) * (theirs - own), 1),
            "teacher_accuracy": theirs.argmax(1) == labels,
        }

    return Evaluator(measure, skips_interim=not every_epoch)
