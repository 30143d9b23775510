"""How the student is trained: the loss, the optimizer, the schedule, and the order and views of the examples."""

from dataclasses import dataclass

from ..base.errors import InputError, within
from ..config.settings import Settings
from ..contracts import Loss, Optimizer, Plan, Replaying, Schedule, Teacher
from ..data.batches import Batches
from ..data.order import Order
from ..data.views import Views
from ..engine.objective import Objective
from ..engine.parts import terms_of_parts
from ..hardware.cluster import Cluster
from ..nets.building import building, own_seed
from ..nets.network import Network
from .data import Data
from .networks import at_train_size
from .plugins import Plugins


@dataclass(frozen=True)
class Method:
    objective: Objective
    optimizer: Optimizer
    schedule: Schedule
    order: Order
    views: Views

    @property
    def loss(self) -> Loss:
        return self.objective.loss

    def batches(self, data: Data, cluster: Cluster) -> Batches:
        objective = self.objective
        parts = self.order, self.views, objective.teacher, objective.plan, objective.examples
        return Batches(data.sizes.cut, *parts, cluster, objective.seed_count)


def build_method(
    plugins: Plugins,
    settings: Settings,
    data: Data,
    plan: Plan,
    micro_batch_size: int,
    student: Network,
    teacher: Teacher | None,
    schedule: Schedule,
) -> Method:
    """`teacher` is None if only an evaluator asks for one."""
    loss = plugins.build("loss", building(settings.seed, own_seed(settings.seed, "loss")))
    for name in loss.classifiers if settings.train_size else ():
        at_train_size(loss.modules[name], f"the loss's {name}", settings, data)
    seed, labelled = own_seed(settings.seed, "the loss's first call"), len(data.labelled_rows)
    with within(f"the loss {settings.loss['name']}"), building(settings.seed, seed):
        is_any_trained = (teacher and not teacher.follows) or settings.init_from or plugins.loaded_networks
        if not labelled and (loss.labels_only or not is_any_trained):
            raise InputError(
                "it needs labels, and no training example has one. Label some, as in train/CLASS/, or distil from a "
                "trained teacher."
            )
        has_unlabelled = labelled < len(data.rows.train)
        objective = Objective(student, loss, teacher, plan, micro_batch_size, data.sizes.student, has_unlabelled)
    optimizer = _build_optimizer(plugins, settings, objective)
    order = _build_order(plugins, settings, data, objective)
    return Method(objective, optimizer, schedule, order, _build_views(plugins, data, teacher))


def _build_optimizer(plugins: Plugins, settings: Settings, objective: Objective) -> Optimizer:
    optimizer = plugins.build("optimizer", weight_names=objective.weight_names)
    with within(f"the optimizer {settings.optimizer['name']}, with the loss {settings.loss['name']}"):
        terms_of_parts(optimizer.parts, objective.metric_names)
        if optimizer.evaluated and settings.ema_decay:
            raise InputError("it says which weights are evaluated, and so does ema_decay. Set ema_decay=0.")
    return optimizer


def _build_order(plugins: Plugins, settings: Settings, data: Data, objective: Objective) -> Order:
    sampler = plugins.build("sampler", loss=objective.loss)
    if settings.sampler and not settings.shuffle:
        raise InputError("a sampler sets the order, so shuffle=false cannot. Leave out either one.")
    of_the_loss = objective.loss.labels_only, objective.loss.memory
    return Order(data.dataset.train, data.rows.train, objective.plan, sampler, settings.shuffle, *of_the_loss)


def _build_views(plugins: Plugins, data: Data, teacher: Teacher | None) -> Views:
    augmentation, mix = plugins.build("augmentation"), plugins.build("mix")
    if augmentation.for_teacher and teacher and not teacher.sees_images:
        raise InputError("the augmentation makes views for a teacher that has stored logits. Set teacher.name=online.")
    return Views(data.sizes, augmentation, mix, has_teacher=bool(teacher) and not isinstance(teacher, Replaying))
