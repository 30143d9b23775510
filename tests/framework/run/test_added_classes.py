"""A folder gains a class after a network was trained on it."""

import numpy as np
import pytest

import framework
from tests.known_teachers import NAMES, folders, nearest_colour, stored
from tests.support import refused, tiny


def old_network():
    return stored(nearest_colour(range(3)), "old.keras", NAMES[:3])


def test_a_new_head_keeps_the_classes_whose_names_remain():
    config = tiny(dataset=folders(range(1, 5)), model="pretrained", init_from=old_network(), new_head=True)
    experiment = framework.Experiment(config)
    assert experiment.dataset.class_names == ("ant", "bee", "cat", "owl")
    (kernel, bias), (old_kernel, old_bias) = (
        each.get_layer("fc").get_weights() for each in (experiment.student.model, nearest_colour(range(3)))
    )
    np.testing.assert_array_equal(kernel[:, [0, 3]], old_kernel[:, [1, 2]])
    np.testing.assert_array_equal(bias[[0, 3]], old_bias[[1, 2]])
    assert not np.isin(kernel[:, [1, 2]], old_kernel).any()


def test_a_new_head_for_the_same_classes_starts_afresh():
    config = tiny(dataset=folders(range(3)), model="pretrained", init_from=old_network(), new_head=True)
    kernel = framework.Experiment(config).student.model.get_layer("fc").get_weights()[0]
    assert not np.isin(kernel, nearest_colour(range(3)).get_weights()[2]).any()


def test_the_old_network_is_scored_on_its_own_classes(notes):
    result = framework.evaluate(tiny(dataset=folders(range(5)), model="pretrained", init_from=old_network()))
    assert result["accuracy"] == 1 and "lacks 2 of the classes" in notes()


@pytest.mark.slow
def test_the_old_run_is_scored_on_its_own_classes():
    config = tiny(dataset=folders(range(3)))
    before = framework.train(config, "run")["final"]
    folders(range(3, 5))
    assert framework.evaluate(config, "run")["loss"] == before["loss"]


def test_a_renamed_class_is_not_taken_for_an_added_one():
    data = folders(range(3), ("zebras", *NAMES[1:]))
    with refused("other class names"):
        framework.evaluate(tiny(dataset=data, model="pretrained", init_from=old_network()))


@pytest.mark.slow
def test_a_run_keeps_a_class_whose_name_would_now_mark_unlabelled_images():
    names = ("untagged", *NAMES[1:3])
    framework.train(tiny(dataset=folders(range(3), names) | {"class_names": names}), "run", stop_at_step=1)
    config = tiny(dataset=folders(range(3), names))
    assert framework.train(config, "run")["final"]["examples"] == framework.evaluate(config, "run")["examples"] == 6
