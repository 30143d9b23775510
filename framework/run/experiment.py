"""A config turned into its parts. Each part is built on first use, so evaluating builds no loss and no optimizer."""

import contextlib
import copy
import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import keras

from ..base.console import log, silenced
from ..base.errors import InputError
from ..base.files import Arrays
from ..config.options import NestedExperiment, Section
from ..config.registry import Plugin, find
from ..config.resolve import ENGINE_OPTIONS, Config, ConfigOfTrained, Unresolved, resolve_config, teacher_user, walk
from ..config.settings import INHERITED, Settings
from ..contracts import Dataset, Evaluator, Optimizer, Plan, Pruner, Schedule, Split, Teacher, Tracker
from ..data.batches import Batches
from ..data.subsets import Rows, choose_rows, with_test_split
from ..engine.evaluators import Classifier
from ..engine.inference import Inference
from ..engine.objective import Objective
from ..engine.step import Step
from ..hardware.cluster import join_cluster
from ..hardware.devices import configure_kernels
from ..nets.building import building, own_seed
from ..nets.features import freeze
from ..nets.network import Network
from ..nets.precision import pinned_layers
from ..storage.fitting import Start, as_narrow_as
from ..storage.identity import version_1
from ..storage.identity.record import Identity
from ..storage.model_files import check_fits, copy_network, load_network
from .evaluation import evaluate_arrays, try_evaluators
from .identities import identity_of
from .vetting import Verdict, vet_teacher

MAX_BATCH_VALUES = 2**33


class Experiment:
    """A config turned into its parts. Nothing here trains or writes to a workdir.

    A `dataset` that is already loaded may be passed in. Besides the members shown here, `config` and `settings` are
    public, and so are `identity.digest`, `cluster.replicas`, `cluster.is_chief` and `cluster.together()`. The other
    members hand out the engine's own objects, which may change.
    """

    _PUBLIC = (
        *("dataset", "rows", "plan", "micro_batch_size", "xla", "initial", "student", "teacher", "optimizer"),
        *("schedule", "weight_names", "replace", "validate", "evaluate", "stored_dataset"),
    )

    def __init__(self, config: Mapping[str, Any], dataset: Dataset | None = None) -> None:
        self.config: Config = resolve_config(config)
        self.settings = Settings(**self.config)
        self.cluster = join_cluster(self.settings.replicas, self.settings.peer_timeout_seconds)
        self._dataset = dataset
        # Whoever sets this weighs the dataset's objections, once it is known whether the run has begun.
        self.defers_objections = dataset is not None or isinstance(self.config, ConfigOfTrained)
        self.recorded_micro_batch_size = 0
        self._under_version_1: dict[Any, Experiment] = {}
        self.kept_faults: list[str] = []
        configure_kernels(self.settings.deterministic)

    def replace(self, **changes: Any) -> "Experiment":
        """This experiment, on the same data, with some of the engine's keys changed."""
        return Experiment(self.config | changes, self.stored_dataset)

    def with_micro_batch_size(self, recorded: int) -> "Experiment":
        """A copy for a run that has `recorded` its size. It shares the parts that are already built."""
        bound = copy.copy(self)
        bound.keep_micro_batch_size(recorded)
        return bound

    def without_validation_split(self) -> "Experiment":
        """A copy for a run that began without one. It shares the parts that are already built."""
        bound = copy.copy(self)
        bound.validation_split = None
        vars(bound).pop("identity", None)
        bound._under_version_1 = {}
        return bound

    def keep_micro_batch_size(self, recorded: int) -> None:
        """Takes over the size that a resumed run recorded, and forgets the parts that were built for another."""
        if recorded != self.recorded_micro_batch_size:
            self.recorded_micro_batch_size = recorded
            for part in ("objective", "batches"):
                vars(self).pop(part, None)

    def validate(self) -> None:
        """Builds every part, and so raises an InputError for whatever would stop the run."""
        _ = self.micro_batch_size, self.objective, self.optimizer, self.schedule, self.batches, self.identity
        if not self.student.parameters:
            raise InputError(
                "the student has nothing to train: every layer is frozen. Unfreeze some, or change freeze."
            )
        _ = self.trackers
        if self.evaluators:
            try_evaluators(self)

    @property
    def xla(self) -> bool:
        """`auto` is on for GPUs and off for CPUs, where oneDNN's convolutions are faster than XLA's."""
        return self.settings.xla == "on" or (self.settings.xla == "auto" and self.cluster.has_gpus)

    @property
    def micro_batch_size(self) -> int:
        batch, replicas = self.settings.batch_size, self.cluster.replicas
        size = self.settings.micro_batch_size or self.recorded_micro_batch_size
        if not size and batch % replicas:
            raise InputError(f"batch_size {batch} does not divide among {replicas} replicas. Change either one.")
        if size and batch % size:
            raise InputError(f"micro_batch_size {size} does not divide batch_size {batch}. Choose a divisor, or 0.")
        if size and batch // size % replicas:
            possible = [count for count in range(1, batch // size + 1) if batch // size % count == 0]
            raise InputError(
                f"batch_size {batch} makes {batch // size} micro-batch(es) of micro_batch_size {size}, which do not "
                f"divide among {replicas} replicas. Set replicas to one of {possible}, or start a run with smaller "
                "micro-batches."
            )
        return size or batch // replicas

    @cached_property
    def stored_dataset(self) -> Dataset:
        """The dataset as its plugin gives it, which may be without a test split."""
        return self._dataset or self._build("dataset", self.settings.dataset)

    @cached_property
    def dataset(self) -> Dataset:
        if self.stored_dataset.objections and not self.defers_objections:
            raise InputError(self.stored_dataset.objections[0])
        return with_test_split(self.stored_dataset, self.settings.holdout)

    @cached_property
    def validation_split(self) -> Split | None:
        """A `holdout` takes its place."""
        return None if self.settings.holdout else self.dataset.validation

    @cached_property
    def rows(self) -> Rows:
        return choose_rows(self.dataset.train, self.settings.holdout, self.settings.train_examples)

    @cached_property
    def plan(self) -> Plan:
        settings, examples = self.settings, len(self.rows.train)
        if settings.batch_size > examples:
            raise InputError(
                f"batch_size {settings.batch_size} is more than the {examples} training examples. Lower it."
            )
        values = settings.batch_size * settings.views * math.prod(self.dataset.image_shape)
        if values > MAX_BATCH_VALUES:
            raise InputError(
                f"a batch would hold {values:,} pixel values, above the limit of {MAX_BATCH_VALUES:,}. "
                "Lower batch_size, views or the image size."
            )
        return Plan(
            epochs=settings.epochs,
            steps_per_epoch=examples // settings.batch_size,
            batch_size=settings.batch_size,
            views=settings.views,
            seed=settings.seed,
            precision=settings.precision,
            mixed=settings.mix is not None,
        )

    @cached_property
    def start(self) -> Start | None:
        source, new_head = self.settings.init_from, self.settings.new_head
        if not source:
            if new_head:
                raise InputError(
                    "new_head replaces the classifier of init_from, which is not set. Set both or neither."
                )
            return None
        stored, dataset = load_network(source), self.dataset
        with building(self.settings.seed):
            return Start(stored, dataset, f"init_from {source}", new_head)

    @cached_property
    def initial(self) -> keras.Model | None:
        """The network of `init_from`, for the dataset's image size and classes."""
        return self.start.model if self.start else None

    @cached_property
    def student(self) -> Network:
        # Loading these must not use up the seeded numbers.
        _ = self.dataset, self.initial, self._asks("model", "teacher") and self.teacher
        with building(self.settings.seed):
            model = self._build("model", self.settings.model)
            check_fits(model, self.dataset, f"the model {self.settings.model['name']}")
        if self.initial:
            with building(self.settings.seed):
                model = as_narrow_as(model, self.initial, self.dataset.image_shape)
            copy_network(self.initial, model, f"init_from {self.settings.init_from}")
        freeze(model, self.settings.freeze)
        try:
            model.to_json()
        except (NotImplementedError, TypeError, ValueError) as error:
            raise InputError(f"the model could not be saved after training. Give it a get_config(). {error}") from None
        if self.settings.precision != "float32" and (pinned := pinned_layers(model)):
            log.info(
                "These layers have their own dtype, and stay in float32: %s.", ", ".join(each.name for each in pinned)
            )
        return Network(model)

    @cached_property
    def teacher(self) -> Teacher | None:
        if self.settings.teacher is None and (user := teacher_user(self.config, ENGINE_OPTIONS)):
            raise InputError(
                f"the {user.kind} {user.name} needs a teacher, and there is none. Set teacher.name and its options."
            )
        if self._asks("teacher", "student") and self._asks("model", "teacher"):
            raise InputError("the teacher is made from the student, and the model from the teacher. Change either one.")
        return self._build("teacher", self.settings.teacher)

    @property
    def training_teacher(self) -> Teacher | None:
        """A teacher that only an evaluator asks for is no part of the step, nor of the identity."""
        return self.teacher if self.trains_with_teacher else None

    @property
    def trains_with_teacher(self) -> bool:
        return isinstance(self.settings.loss, Unresolved) or teacher_user(self.config, ENGINE_OPTIONS) is not None

    def _asks(self, section: str, need: str) -> bool:
        keys = walk(self.config, {section: ENGINE_OPTIONS[section]})
        own = (key.schema for key in keys if isinstance(key.schema, Plugin) and key.schema.kind == section)
        return any(need in plugin.needs for plugin in own)

    @cached_property
    def verdict(self) -> Verdict:
        return vet_teacher(self)

    @cached_property
    def objective(self) -> Objective:
        data, seed, _ = self.dataset, self.settings.seed, (self.student, self.teacher)
        with building(seed, own_seed(seed, "loss")) as has_drawn:
            loss = self._build("loss", self.settings.loss)
            if has_drawn() and not loss.modules:  # Such a loss has always drawn from the run's own seed.
                with building(seed), silenced():
                    loss = self._build("loss", self.settings.loss)
            return Objective(self.student, loss, self.training_teacher, self.plan, self.micro_batch_size, data)

    @property
    def weight_names(self) -> list[str]:
        """Of the weights that an optimizer gets, in order: the model's, then the loss's under `loss/`."""
        return self.objective.weight_names

    @cached_property
    def evaluators(self) -> dict[str, Evaluator]:
        return self._build_each("evaluator", self.settings.evaluators)

    @cached_property
    def trackers(self) -> dict[str, Tracker]:
        return self._build_each("tracker", self.settings.trackers)

    @cached_property
    def optimizer(self) -> Optimizer:
        if self.settings.ema_decay**self.plan.total_steps > 0.01:
            log.warning("At the end, over 1% of the average will still be the initial weights. Lower ema_decay.")
        return self._build("optimizer", self.settings.optimizer)

    @cached_property
    def pruner(self) -> Pruner | None:
        return self._build("pruner", self.settings.pruner)

    @cached_property
    def schedule(self) -> Schedule:
        return self._build("schedule", self.settings.schedule)

    @cached_property
    def batches(self) -> Batches:
        settings = self.settings
        return Batches(
            self.dataset,
            self.rows.train,
            settings.shuffle,
            self._build("augmentation", settings.augmentation),
            self._build("mix", settings.mix),
            self.training_teacher,
            self.plan,
            self.micro_batch_size,
            self.cluster,
            self.objective.seed_count,
        )

    @cached_property
    def inference(self) -> Inference:
        return Inference(self.dataset, self.settings.eval_batch_size, self.cluster, self.xla)

    @cached_property
    def identity_without_teacher(self) -> Identity:
        """For evaluation. Of the plugins' code, it has only the dataset's and the model's."""
        return identity_of(self, "evaluation")

    @cached_property
    def identity(self) -> Identity:
        return identity_of(self, "training")

    def under_version_1(self, copies: Sequence[bytes] = (), parts: tuple[str, ...] = ()) -> "Experiment":
        """A copy with the identity of that format, for a run with these `copies` of its sources.

        The `parts`, of "student" and "teacher", are built again as they were then, so every worker must make the first
        call. Its `kept_faults` are those in their networks that are otherwise corrected.
        """
        key = tuple(copies), tuple(parts)
        if key not in self._under_version_1:
            again = copy.copy(self)
            derived = (
                ("start", "initial", "objective", "optimizer", "batches", "verdict", "evaluators") if parts else ()
            )
            for name in (*parts, *derived, "identity", "identity_without_teacher"):
                vars(again).pop(name, None)
            with version_1.rules(copies) as again.kept_faults, silenced():
                _ = again.student, again.identity_without_teacher if parts == ("student",) else again.identity
            self._under_version_1[key] = again
        return self._under_version_1[key]

    def make_step(self) -> Step:
        """A training step, with its state at the start of the run."""
        configure_kernels(self.settings.deterministic)  # A nested experiment may have set its own since.
        with self.cluster.watching_peers():
            return Step(self.objective, self.optimizer, self.settings, self.cluster, self.xla)

    def evaluate(
        self,
        arrays: Arrays,
        ema: Arrays | None = None,
        teacher: Arrays | None = None,
        others: Mapping[str, Classifier] | None = None,
        is_interim: bool = False,
    ) -> dict[str, Any]:
        """The test metrics of the model, or of its average if there is one, with any validation ones.

        `teacher` has the weights of a teacher that follows the student, and `others` the loss's classifiers.
        """
        return evaluate_arrays(self, arrays, ema, teacher, others or {}, is_interim)

    def _build_each(self, kind: str, sections: Config | None) -> dict[str, Any]:
        return {name: self._build(kind, options | {"name": name}) for name, options in (sections or {}).items()}

    def _build(self, kind: str, section: Config | None, key: str = "") -> Any:
        if section is None:
            return None
        if isinstance(section, Unresolved):
            raise section.cause
        plugin = find(kind, section["name"])
        options = {name: section[name] for name in plugin.options}
        for name, option in plugin.options.items():
            if inner := option.mark(Section):
                place = f"{key or kind}.{name}"
                # A model within another kind of plugin is a second network, and must not be the student's twin.
                is_second = inner.kind == "model" != kind
                with building(own_seed(self.settings.seed, place)) if is_second else contextlib.nullcontext():
                    options[name] = self._build(inner.kind, options[name], place)
            elif option.mark(NestedExperiment):
                options[name] = Experiment(options[name] | {own: self.config[own] for own in INHERITED}, self.dataset)
        return plugin.build({need: getattr(self, need) for need in plugin.needs}, options)
