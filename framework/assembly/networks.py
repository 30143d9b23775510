"""The student and the teacher of an experiment."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import keras

from ..base.console import log
from ..base.errors import InputError, within
from ..config.options import MayBeAddress, Option
from ..config.resolve import ENGINE_OPTIONS, Config, teacher_user, walk
from ..config.settings import Settings
from ..contracts import Dataset, Teacher
from ..nets.building import building
from ..nets.features import freeze
from ..nets.network import Network
from ..nets.outputs import check_fits, count_outputs
from ..nets.precision import pinned_layers
from ..nets.resizing import input_shape
from ..pruning.cutting import is_cut_from, shapes_digest, with_widths_of
from ..storage.copying import copy_network
from ..storage.fitting import InitialNetwork
from ..storage.loading import load_stored
from ..storage.stored_network import StoredNetwork
from .data import Data
from .plugins import Plugins


class Student(NamedTuple):
    network: Network
    # Whether it has taken the widths of a pruned `init_from`.
    takes_widths: bool
    # See `StoredNetwork`.
    cut_from: str
    original: Mapping[str, Any] | None


def load_initial_network(settings: Settings, dataset: Dataset) -> InitialNetwork | None:
    source, new_head = settings.init_from, settings.new_head
    if new_head and not source:
        raise InputError("new_head replaces the classifier of init_from, which is not set. Set both or neither.")
    if not source:
        return None
    height, width, _ = dataset.image_shape
    stored = load_stored(source, side=height if height == width else 0)
    with building(settings.seed):
        return InitialNetwork(stored, dataset, f"init_from {source}", new_head)


def build_student(
    plugins: Plugins,
    settings: Settings,
    data: Data,
    initial: InitialNetwork | None,
    precision: str,
    takes_widths: bool | None,
) -> Student:
    model, title = plugins.build("model", building(settings.seed)), f"the model {settings.model['name']}"
    if stored := StoredNetwork.of(model):
        stored.refuse_headless()
    check_fits(model, data.dataset, title)
    # Taking any narrower network's widths would make a sweep over widths train one network again and again.
    takes_widths = bool(initial and (takes_widths or is_cut_from(initial, model)))
    whole, start = model, initial or next(iter(plugins.loaded_networks), None)
    if initial:
        with building(settings.seed):
            model = with_widths_of(initial, model, data.dataset.image_shape) if takes_widths else model
        copy_network(initial.model, model, initial.title)
    freeze(model, settings.freeze)
    try:
        model.to_json()
    except (NotImplementedError, TypeError, ValueError) as error:
        raise InputError(f"the model could not be saved after training. Give it a get_config(). {error}") from None
    if precision != "float32" and (pinned := [layer.name for layer in pinned_layers(model)]):
        log.info("These layers have their own dtype, and stay in float32: %s.", ", ".join(pinned))
    cut_from = start.stored.cut_from if start else ""
    cut_from = cut_from if model is whole else shapes_digest([each.shape for each in whole.weights])
    return Student(
        at_train_size(model, title, settings, data), takes_widths, cut_from, start.stored.original if start else None
    )


def at_train_size(model: keras.Model, title: str, settings: Settings, data: Data) -> Network:
    if data.sizes.student is data.dataset:
        return Network(model)
    network = Network(model, data.sizes.student.image_shape)
    with within(f"train_size={settings.train_size}, which needs a model that pools over any size"):
        check_fits(model, data.sizes.student, title)
    return network


def with_teachers_classes(dataset: Dataset, config: Config, given: keras.Model | None) -> Dataset:
    """A dataset that has no classes takes those of the first network that the teacher's options name."""
    if dataset.class_names:
        return dataset
    keys = (key for key in walk(config, ENGINE_OPTIONS) if key.key.startswith("teacher.") and key.value)
    sources = next((key.value for key in keys if isinstance(key.schema, Option) and key.schema.mark(MayBeAddress)), ())
    stored = (StoredNetwork.of(given) or StoredNetwork(given)) if given is not None else None
    if sources:
        stored = load_stored(sources[0] if isinstance(sources, tuple) else sources)
    if not stored or not stored.has_head:
        raise InputError(
            "no image of the dataset has a label, and no teacher has classes to give it. Label some images, as in "
            "train/CLASS/, or distil from a trained teacher and list the classes in dataset.class_names."
        )
    count = max(count_outputs(stored.model, input_shape(stored.model, dataset.image_shape), str(stored.source)), 2)
    log.info("No image has a label, so the classes are the %d of %s.", count, stored.source)
    return dataclasses.replace(dataset, class_names=stored.class_names or tuple(map(str, range(count))))


def build_teacher(plugins: Plugins, config: Config) -> Teacher | None:
    if config["teacher"] is None:
        if user := teacher_user(config, ENGINE_OPTIONS):
            raise InputError(
                f"the {user.kind} {user.name} needs a teacher, and there is none. Set teacher.name and its options."
            )
        return None
    if plugins.asks_for("teacher", "student") and plugins.asks_for("model", "teacher"):
        raise InputError("the teacher is made from the student, and the model from the teacher. Change either one.")
    teacher = plugins.build("teacher")
    if not isinstance(teacher, Teacher):
        raise InputError(f"the teacher's factory returned a {type(teacher).__name__}. Subclass framework.Teacher.")
    if config["teacher_size"] and (teacher.follows or not teacher.sees_images):
        raise InputError("teacher_size is for a teacher with networks of its own. Set teacher.name=online, or 0.")
    return teacher
