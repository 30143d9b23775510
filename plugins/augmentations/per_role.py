import dataclasses
from typing import Annotated

from framework import Augmentation, InputError, Section, register


@register("augmentation")
def per_role(
    *,
    student: Annotated[Augmentation, Section("augmentation")],
    teacher: Annotated[Augmentation, Section("augmentation")],
) -> Augmentation:
    """One augmentation for the student's views and another for the teacher's, such as a strong and a weak one.

    Both get the same random draws. So two that differ only in colour jitter, RandAugment or cutout take the same crop
    and flip, also within `per_view`. Two that crop in other ways show other parts of the image.
    """
    if student.for_teacher or teacher.for_teacher:
        raise InputError("the augmentation per_role cannot be within itself. Choose others for its two roles.")
    return dataclasses.replace(student, for_teacher=teacher)
