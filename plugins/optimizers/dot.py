import tensorflow as tf

from framework import Fraction, InputError, Optimizer, Tensors, Update, register

Buffers = list[tuple[tf.Tensor, tf.Tensor]]


@register("optimizer")
def dot(*, momentum: Fraction = 0.9, delta: Fraction = 0.075, task_terms: tuple[str, ...] = ("ce",)) -> Optimizer:
    """The distillation-oriented trainer: SGD with more momentum for distillation than for the labels.

    Zhao et al., arXiv:2307.08436. The task is the loss's `task_terms`, with the model's own regularisation, and all
    the rest is distillation:

        v_task = (momentum - delta) * v_task + g_task + weight_decay * w
        v_kd   = (momentum + delta) * v_kd + g_kd
        w     -= lr * (v_task + v_kd)

    A weight that only one of the two reaches has the plain momentum and decays, as in the authors' code.
    """
    if not delta <= momentum < 1 - delta:
        raise InputError(
            f"the momenta {momentum} - {delta} and {momentum} + {delta} must be from 0 to below 1. Lower delta."
        )

    def update(weights: Tensors, _: Tensors, buffers: Buffers, now: Update) -> tuple[Tensors, Buffers]:
        if all(gradient is None for gradient in now.parts["rest"]):
            raise InputError("the optimizer dot needs a teacher's term beside the labels'. Choose a loss that distils.")
        moved, new_buffers = [], []
        for w, (v_task, v_kd), task, kd, decay in zip(
            weights, buffers, now.parts["task"], now.parts["rest"], now.weight_decay, strict=True
        ):
            if task is not None:
                v_task = (momentum if kd is None else momentum - delta) * v_task + task + decay * w
            if task is not None and kd is not None:
                v_kd = (momentum + delta) * v_kd + kd
            elif kd is not None:  # The authors' buffer starts from the gradient alone.
                v_kd = momentum * v_kd + kd + tf.where(now.step > 0, decay, 0.0) * w
            moved.append(w - now.learning_rate * (v_task + v_kd))
            new_buffers.append((v_task, v_kd))
        return moved, new_buffers

    def init(weights: Tensors) -> Buffers:
        return [(tf.zeros_like(w), tf.zeros_like(w)) for w in weights]

    return Optimizer(init, update, parts={"task": (*task_terms, "regularisation")})
