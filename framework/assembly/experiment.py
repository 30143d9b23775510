"""An experiment: a config, and what its run has decided, turned into parts."""

import contextlib
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, NamedTuple

import keras
import numpy as np

from ..base.errors import InputError
from ..base.files import Arrays, digest
from ..config.registry import find
from ..config.resolve import ENGINE_OPTIONS, Config, Unresolved, plugins_in, teacher_user
from ..config.settings import Settings
from ..contracts import Dataset, Given, Optimizer, Plan, Replaying, Schedule, Split, Teacher, Tracker
from ..data.batches import Batches
from ..data.leaks import refuse_seen
from ..data.order import Order
from ..data.subsets import HeldOut, Rows
from ..engine.evaluators import Classifier
from ..engine.inference import Inference
from ..engine.learner import Learner
from ..engine.probe import HessianProbe
from ..engine.step import Step
from ..hardware.cluster import join_cluster, on_chief
from ..hardware.devices import configure_for_images, configure_kernels
from ..hardware.processor import automatic_precision
from ..nets.features import layers_by_path
from ..nets.network import Network
from ..nets.resizing import input_shape
from ..storage.copying import as_loaded
from ..storage.decisions import Decisions
from ..storage.fitting import InitialNetwork
from ..storage.identity.code import Code
from ..storage.identity.graphs import graph_digest
from ..storage.identity.networks import initializers_digest
from ..storage.identity.record import Identity, automatic_keys, contents_of_paths, settings_of
from ..storage.stored_network import StoredNetwork
from .checks import check_can_be_loaded, check_inputs, check_what_is_learned_from
from .computation import Computation, computation_of, evaluator_digests, file_digests, title_of_views
from .data import Data, build_data, build_plan, choose_micro_batch_size
from .evaluation import Evaluation
from .given import note_loaded, resolve_with
from .method import Method, build_method
from .networks import Student, build_student, build_teacher, load_initial_network, with_teachers_classes
from .plugins import Plugins
from .vetting import put_best_first, teachers_classes_of

# These plugins get the dataset at one of the `Sizes`.
SIZE_OF_KIND = {"augmentation": "cut", "mix": "cut", "teacher": "teacher"}
# A second derivative takes several times the memory of a training step.
MAX_PROBED_AT_ONCE = 32


class CachedRun(NamedTuple):
    """A run that a plugin has taken from the cache."""

    # Today's, which differs from the run's own by its `changes`.
    code: dict[str, Code]
    changes: list[str]


class Experiment:
    """A config turned into its parts. Each is built on first use, and nothing here trains or writes to a workdir.

    A `dataset`, and Keras models as the `student` and the `teacher`, may be passed in place of the config's. The
    config then names them `in_memory`. Besides the members shown here, `config` and `settings` are public, and so are
    `identity.digest`, `cluster.replicas`, `cluster.is_chief` and `cluster.together()`. The other members hand out the
    engine's own objects, which may change. The engine passes the `decisions` of a run that it resumes.
    """

    _PUBLIC = (
        *("dataset", "rows", "plan", "micro_batch_size", "xla", "initial", "student", "teacher", "optimizer"),
        *("schedule", "weight_names", "replace", "validate", "evaluate", "stored_dataset", "validation_split"),
        "fingerprints",
    )

    def __init__(
        self,
        config: Mapping[str, Any],
        dataset: Dataset | None = None,
        *,
        student: keras.Model | StoredNetwork | None = None,
        teacher: keras.Model | StoredNetwork | None = None,
        decisions: Decisions | None = None,
        accept_code_change: bool = False,
    ) -> None:
        models = (each.bare_model() if isinstance(each, StoredNetwork) else each for each in (student, teacher))
        self.given, self.decisions = Given(dataset, *models), decisions or Decisions()
        self.config: Config = resolve_with(config, self.given)
        self.settings, self.accept_code_change = Settings(**self.config), accept_code_change
        self.cluster = join_cluster(self.settings.replicas, self.settings.peer_timeout_seconds)
        self.plugins = Plugins(self.config, self._provide, self._nested)
        # By their folders' names. A nested experiment notes its own in the enclosing one's.
        self.cached_runs: dict[str, CachedRun] = {}
        self._is_nested = False
        configure_kernels(self.settings.deterministic)

    def replace(self, **changes: Any) -> "Experiment":
        """This experiment, on the same data, with some of the engine's keys changed."""
        other = self.rebuilt(self.config | changes, self.decisions)
        if self._is_nested:
            other.cached_runs, other._is_nested = self.cached_runs, True
        return other

    def rebuilt(self, config: Config, decisions: Decisions) -> "Experiment":
        """Another config, with this experiment's objects where it has the same sections."""
        dataset = self.stored_dataset if config["dataset"] == self.config["dataset"] else None
        student = self.given.student if config["model"] == self.config["model"] else None
        teacher = self.given.teacher if config["teacher"] == self.config["teacher"] else None
        objects = {"student": student, "teacher": teacher}
        return Experiment(config, dataset, **objects, decisions=decisions, accept_code_change=self.accept_code_change)

    # The data

    @cached_property
    def stored_dataset(self) -> Dataset:
        """The dataset as its plugin gives it, which may be without a test split."""
        if self.given.dataset is not None:
            return self.given.dataset
        dataset = self.plugins.build("dataset")
        note_loaded(self.config["dataset"], dataset)
        return dataset

    @cached_property
    def data(self) -> Data:
        dataset = with_teachers_classes(self.stored_dataset, self.config, self.given.teacher)
        data = build_data(dataset, self.settings, self.decisions)
        configure_for_images(data.sizes.student.image_shape, data.sizes.teacher.image_shape)
        return data

    @property
    def dataset(self) -> Dataset:
        return self.data.dataset

    @property
    def rows(self) -> Rows:
        return self.data.rows

    @property
    def validation_split(self) -> Split | None:
        """The examples that pick the best epoch. A `holdout` comes before the dataset's own validation split."""
        return self.data.validation

    @cached_property
    def plan(self) -> Plan:
        return build_plan(self.data, self.settings, self.precision)

    # The hardware

    @property
    def micro_batch_size(self) -> int:
        decided = None if self.settings.micro_batch_size else self.decisions.micro_batch_size
        return decided or choose_micro_batch_size(self.settings, self.cluster.replicas)

    @cached_property
    def precision(self) -> str:
        if self.settings.precision != "auto":
            return self.settings.precision
        return self.decisions.precision or automatic_precision()

    @property
    def xla(self) -> bool:
        """`auto` is on for GPUs and off for CPUs, where oneDNN's convolutions are faster than XLA's."""
        return self.settings.xla == "on" or (self.settings.xla == "auto" and self.cluster.has_gpus)

    # The networks

    @cached_property
    def initial_network(self) -> InitialNetwork | None:
        return load_initial_network(self.settings, self.dataset)

    @property
    def initial(self) -> keras.Model | None:
        """The network of `init_from`, for the dataset's image size and classes."""
        return self.initial_network.model if self.initial_network else None

    @property
    def student(self) -> Network:
        return self._student.network

    @cached_property
    def _student(self) -> Student:
        parts = self.settings, self.data, self.initial_network, self.precision, self.decisions.takes_widths
        return build_student(self.plugins, *parts)

    @property
    def teacher(self) -> Teacher | None:
        return self._ordered_teacher[0]

    @cached_property
    def _ordered_teacher(self) -> tuple[Teacher | None, list[int] | None]:
        if (teacher := build_teacher(self.plugins, self.config)) is None:
            return None, None
        is_the_runs = self.decisions.ordered_teachers in (None, teacher.fingerprint)
        kept = self.decisions.teacher_order if is_the_runs else None
        return teacher, put_best_first(self.teacher_inference, self.data.labelled_rows, teacher, kept)

    @property
    def training_teacher(self) -> Teacher | None:
        return self.teacher if teacher_user(self.config, ENGINE_OPTIONS) else None

    # The method

    @cached_property
    def schedule(self) -> Schedule:
        return self.plugins.build("schedule")

    @cached_property
    def method(self) -> Method:
        networks = self.student, self.training_teacher
        sizes = self.plan, self.micro_batch_size
        return build_method(self.plugins, self.settings, self.data, *sizes, *networks, self.schedule)

    @property
    def order(self) -> Order:
        return self.method.order

    @property
    def optimizer(self) -> Optimizer:
        return self.method.optimizer

    @property
    def weight_names(self) -> list[str]:
        """Of the weights that an optimizer gets, in order: the model's, then the loss's under `loss/`."""
        return self.method.objective.weight_names

    @cached_property
    def batches(self) -> Batches:
        return self.method.batches(self.data, self.cluster)

    def prepare_teacher(self) -> None:
        if self.teacher:
            self.teacher.prepare()
        if isinstance(teacher := self.training_teacher, Replaying):
            views = self.batches.traced_teachers_views()
            teacher.preview(self.batches.teachers_views, graph_digest(views), self.method.loss.teacher_features)

    def make_learner(self, taught_like: Learner | None = None) -> Learner:
        """With the state of the run's start."""
        method = self.method
        configure_kernels(self.settings.deterministic)  # A nested experiment may have set its own since.
        with self.cluster.watching_peers():
            parts = method.objective, method.optimizer, method.schedule
            return Learner(*parts, self.settings, self.cluster, self.xla, taught_like)

    def make_step(self) -> Step:
        """The training step of this run alone."""
        return Step([self.make_learner()])

    # Evaluation

    @cached_property
    def trackers(self) -> dict[str, Tracker]:
        return self.plugins.build_each("tracker")

    @cached_property
    def inference(self) -> Inference:
        return Inference(self.dataset, self.settings.eval_batch_size, self.cluster, self.xla)

    @cached_property
    def teacher_inference(self) -> Inference:
        if self.data.sizes.teacher is self.dataset:
            return self.inference
        return Inference(self.data.sizes.teacher, self.settings.eval_batch_size, self.cluster, self.xla)

    @cached_property
    def evaluation(self) -> Evaluation:
        evaluators = self.plugins.build_each("evaluator")
        teacher = self.teacher if any("teacher" in find("evaluator", name).needs for name in evaluators) else None
        if teacher and teacher.follows and not self.counted_config["teacher"]:
            raise InputError(
                "the teacher follows the student only while a loss uses it, so an evaluator has nothing to compare "
                "with. Turn that evaluator off for this loss."
            )
        probe = HessianProbe(self.inference, self.student, min(self.settings.eval_batch_size, MAX_PROBED_AT_ONCE))
        for_teacher = self.teacher_inference if self.settings.teacher_size else self.inference
        splits = self.test_split, self.validation_split
        return Evaluation(self.inference, self.student, *splits, evaluators, teacher, for_teacher, probe)

    @cached_property
    def test_split(self) -> Callable[[], Split]:
        """Where no image has a label, the held-out ones get the teacher's classes, when they are first scored."""
        if self.dataset.test.has_labels:
            return lambda: self.dataset.test
        if not (teacher := self.teacher) or teacher.follows or not teacher.has_logits:
            raise InputError(
                "no image has a label, so the student can only be compared with a trained teacher that has a "
                "classifier, and there is none. Set teacher.name, or give the dataset a labelled test split."
            )
        split = HeldOut(self.dataset.train, self.rows.held_out)

        def labelled_by_teacher() -> Split:
            if not split.has_labels:
                split.labels = on_chief(
                    lambda: teachers_classes_of(self.teacher_inference, self.rows.held_out, teacher)
                )
            return split

        return labelled_by_teacher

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
        return self.evaluation.score(arrays, ema, teacher, others or {}, is_interim)

    def teacher_test_accuracy(self) -> float | None:
        """None unless the teacher is fixed, and either knows it or can be run on the test split."""
        teacher = self.training_teacher
        if not teacher or teacher.follows or not teacher.has_logits or not self.dataset.test.has_labels:
            return None
        if not teacher.sees_images:
            return on_chief(teacher.test_accuracy)
        inference = self.teacher_inference
        return inference.evaluate(inference.teacher_classifier(teacher), self.dataset.test)["accuracy"]

    # Checks

    def validate(self) -> None:
        """Builds every part, and so raises an InputError for whatever would stop the run."""
        self.try_parts()
        self.check_inputs()

    def check_inputs(self) -> None:
        """The checks of a run that is being created. They cover the networks that plugins have loaded so far."""
        seen = self.seen_by_others()
        if self.given.student is not None:
            check_can_be_loaded(self.student.model)
        check_what_is_learned_from(self.data, self.stored_networks(), self.teacher)
        check_inputs(self.data, self.inference, self.stored_networks(), seen)

    def refuse_seen(self, title: str, trained_on: np.ndarray) -> None:
        """Refuses to score a network on the test split if it has `trained_on` those images."""
        refuse_seen(title, trained_on, self.dataset, None, self.rows)

    def try_parts(self) -> None:
        """Runs each part once, so that one that does not work shows before training."""
        self.batches.try_out(title_of_views(self.config))
        if not self.student.parameters:
            raise InputError(
                "the student has nothing to train: every layer is frozen. Unfreeze some, or change freeze."
            )
        if self.settings.patience and not self.validation_split:
            raise InputError(
                "patience needs validation examples, since the test split is never used to pick the best epoch. Give "
                "the dataset both a validation and a test split, or set a holdout beside its test split."
            )
        self.evaluation.try_evaluators()

    def stored_networks(self) -> list[InitialNetwork]:
        """`init_from`, and the models that the plugins which are built so far have loaded from files."""
        return list(filter(None, [self.initial_network, *self.plugins.loaded_networks]))

    def seen_by_others(self) -> dict[str, np.ndarray]:
        """The checksums of the images that the teacher and each stored network have trained on."""
        teacher = self.training_teacher
        seen = {each.title: each.stored.seen_images(self.dataset.train) for each in self.stored_networks()}
        return seen | ({"the teacher": teacher.trained_on} if teacher else {})

    @cached_property
    def trained_on(self) -> np.ndarray:
        """Those checksums, and the ones of the images that this run trains on."""
        own = self.dataset.train.checksums[self.rows.train]
        return np.unique(np.concatenate([own, *self.seen_by_others().values()]))

    def student_as_stored(self) -> StoredNetwork:
        """The student with the record that its run keeps."""
        dataset = self.dataset
        looks = dataset.class_names, dataset.image_shape[:2], dataset.reading
        training: dict[str, Any] = {"trained_on": self.trained_on, "label_seed": dataset.label_seed}
        training |= {"cut_from": self._student.cut_from, "original": self._student.original}
        return StoredNetwork(self.student.model, *looks, **training)

    def teacher_as_stored(self) -> StoredNetwork:
        """The best teacher as a classifier of the dataset's classes, with its probe or its prompts."""
        if not (teacher := self.teacher) or not teacher.has_logits:
            raise InputError("the run has no teacher with a classifier. Leave out --classifier=teacher.")
        dataset, seen = self.data.sizes.teacher, [teacher.trained_on]
        seen += [dataset.train.checksums[self.data.labelled_rows]] if teacher.is_fitted else []
        model, seed = teacher.keras_models()[0], dataset.label_seed if teacher.is_fitted else teacher.label_seed
        looks = dataset.class_names, input_shape(model, dataset.image_shape)[:2], dataset.reading
        return StoredNetwork(model, *looks, True, np.concatenate(seen), seed, source="the run's teacher")

    # Identity

    @cached_property
    def counted_config(self) -> Config:
        """Without what plays no part in training: the pruner, and a teacher that only an evaluator asks for."""
        is_taught = isinstance(self.settings.loss, Unresolved) or teacher_user(self.config, ENGINE_OPTIONS)
        return self.config | {"pruner": None, "teacher": self.settings.teacher if is_taught else None}

    @cached_property
    def fingerprints(self) -> dict[str, str]:
        """Of the data, the stored networks and the files that training reads."""
        loss, teacher, validation = self.method.loss, self.training_teacher, self.validation_split
        stored = [self.initial] if self.initial else []
        with contextlib.suppress(InputError):  # A bank has no networks.
            stored += teacher.keras_models() if teacher else []
        reads_features, order = loss.student_features or loss.teacher_features, self._teacher_order or []
        prints = {
            "teacher": teacher.fingerprint if teacher else "",
            "teacher_order": "" if order == sorted(order) else " ".join(map(str, order)),
            "layer_names": digest([list(layers_by_path(each)) for each in stored if reads_features]),
        }
        if validation or not self.stored_dataset.validation:
            prints["validation_data"] = validation.fingerprint if validation and not self.settings.holdout else ""
        return self.fingerprints_of_start(self.counted_config) | prints

    def fingerprints_of_start(self, config: Config) -> dict[str, str]:
        """What training and a search have in common: the data, `init_from`, and the files that `config` names."""
        prints = self.data.fingerprints | contents_of_paths(config) | {"init_from": "", "initializers": ""}
        if initial := self.initial_network:
            frozen = [path for path, layer in layers_by_path(self.student.model).items() if not layer.trainable]
            prints |= {"init_from": initial.fingerprint(), "initializers": initializers_digest(initial.model)}
            prints["frozen_layers"] = digest(frozen)
        return prints

    @cached_property
    def computation(self) -> Computation:
        return computation_of(self.method, self.data, self.settings, self.counted_config)

    @cached_property
    def identity(self) -> Identity:
        config, code = self.counted_config, dict(self.computation.code)
        nested = [run.code for run in self.cached_runs.values()] if self.plugins.nested else []
        for own in (nested or [each.identity.code for each in self.plugins.nested]) if config["teacher"] else ():
            code |= {f"in the nested experiment, {name}": part for name, part in own.items()}
        settings, at_default = settings_of(config)
        settings |= {"micro_batch_size": self.micro_batch_size, "precision": self.precision}
        about_code = code, evaluator_digests(self.config), file_digests(plugins_in(config))
        return Identity(settings, at_default, automatic_keys(config), self.fingerprints, *about_code)

    def decided(self) -> Decisions:
        """What this experiment has decided, for its run to keep."""
        return Decisions(
            rows=self.rows,
            test_split=self.data.test_split,
            validation_split=self.data.validation_split,
            micro_batch_size=self.micro_batch_size,
            precision=self.precision,
            teacher_order=self._teacher_order,
            ordered_teachers=teacher.fingerprint if (teacher := self.training_teacher) else None,
            cached_runs=sorted(self.cached_runs),
            takes_widths=self._student.takes_widths,
        )

    @property
    def _teacher_order(self) -> list[int] | None:
        return self._ordered_teacher[1] if self.training_teacher else None

    def _provide(self, need: str, kind: str) -> Any:
        if need == "dataset" and kind in SIZE_OF_KIND:
            return getattr(self.data.sizes, SIZE_OF_KIND[kind])
        return self._copies_of_given(kind) if need == "given" else getattr(self, need)

    def _copies_of_given(self, kind: str) -> Given:
        """The caller's own models are never changed."""
        dataset, student, teacher = self.given
        student = as_loaded(student) if student is not None and kind == "model" else None
        return Given(dataset, student, as_loaded(teacher) if teacher is not None and kind == "teacher" else None)

    def _nested(self, config: Config) -> "Experiment":
        """It trains on this experiment's examples."""
        own = self.decisions
        shared = Decisions(self.rows, own.test_split, own.validation_split, cached_runs=own.cached_runs)
        nested = Experiment(config, self.stored_dataset, decisions=shared, accept_code_change=self.accept_code_change)
        nested.cached_runs, nested._is_nested = self.cached_runs, True
        return nested
