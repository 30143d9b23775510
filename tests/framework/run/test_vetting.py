"""A wrong teacher is caught before training, and a right one never is."""

import json
from pathlib import Path

import keras
import numpy as np
import pytest

import framework
from framework.data.predictions import Predictions
from framework.modes.training import train_alone
from tests.known_teachers import CLASSES, NAMES, arrays, distilling, folders, nearest_colour, stored
from tests.support import command, config_flag, refused, tiny

AS_TEXT = sorted(range(CLASSES), key=str)


def constant():
    model = nearest_colour()
    model.get_layer("fc").kernel.assign(np.zeros((3, CLASSES)))
    return model


@pytest.mark.slow
def test_the_accuracy_is_logged_and_kept_and_the_scan_is_no_part_of_the_identity(notes):
    one_class_wrong = nearest_colour([*range(CLASSES - 1), 0])
    config = distilling(arrays(), stored(nearest_colour()), stored(one_class_wrong, "weaker.keras"))
    assert framework.train(config, "run")["teacher_accuracy"] == pytest.approx([1, 11 / 12])
    assert "teacher.keras scores 100.0%" in notes()
    assert json.loads(Path("run/summary.json").read_text())["teacher_accuracy"][0] == 1
    unscanned = config | {"teacher": config["teacher"] | {"scan": False}}
    assert framework.Experiment(unscanned).identity.digest == framework.Experiment(config).identity.digest
    assert "teacher_accuracy" not in framework.train(unscanned, "other")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("teacher", "causes"),
    [
        (constant, ["8.3%", "where chance is", "normalisation"]),
        (
            lambda: nearest_colour(scale=1 / 255),
            ["100.0% on pixels that are divided by 255", "--mean=0,0,0 --deviation=1,1,1"],
        ),
        (lambda: nearest_colour(scale=1 / 127.5, offset=-1), ["scaled to -1 to 1"]),
        (lambda: nearest_colour(AS_TEXT), ["16.7%", "but 100.0%", "sorted as text", "0,1,4,5,6,7,8,9,10,11,2,3"]),
        (lambda: nearest_colour([1, 2, 0, *range(3, CLASSES)]), ["75.0%", "another order", "2,0,1,3,4"]),
    ],
)
def test_a_wrong_network_is_refused_with_its_cause_before_anything_is_written(teacher, causes):
    config = distilling(arrays(), stored(nearest_colour(), "good.keras"), stored(teacher()))
    for mode in (framework.check, framework.train):
        with refused("teacher.keras", "teacher.scan=false", *causes):
            mode(config, "run")
    assert not Path("run/config.json").exists()


@pytest.mark.slow
def test_the_remedies_work():
    order = np.argsort(AS_TEXT).tolist()
    config = distilling(arrays(), stored(nearest_colour(AS_TEXT)), classes=order)
    assert framework.train(config, "ordered")["teacher_accuracy"] == [1]
    mended = keras.Sequential([keras.Input((8, 8, 3)), keras.layers.Rescaling(1 / 255), nearest_colour(scale=1 / 255)])
    assert framework.train(distilling(arrays(), stored(mended)), "scaled")["teacher_accuracy"] == [1]


@pytest.mark.slow
def test_a_run_that_has_begun_still_resumes(notes):
    config = distilling(folders(), stored(constant(), names=[f"other {name}" for name in NAMES]))
    train_alone(framework.Experiment(config), "run", stop_at_step=1, checks_inputs=False)
    framework.check(config, "run")
    assert framework.train(config, "run")["steps"] == 6
    assert "scores 8.3%" in notes()


@pytest.mark.slow
def test_a_bank_of_ours_is_judged_when_it_is_made_and_when_it_is_used():
    base = tiny(dataset=arrays())
    with refused("sorted as text"):
        framework.make_bank(framework.Experiment(base), [stored(nearest_colour(AS_TEXT))], "bank.npy")
    framework.make_bank(framework.Experiment(base), "teacher.keras", "bank.npy", scan="off")
    with refused("bank.npy", "sorted as text", "--classes"):
        framework.check(distilling(base["dataset"], path="bank.npy"))
    flags = [config_flag(base), "--output=mended.npy", "teacher.keras"]
    assert "--noscan" in command(*flags, module="tools.make_bank", status=2).stderr
    command(*flags, "--classes=0,1,4,5,6,7,8,9,10,11,2,3", module="tools.make_bank")
    assert framework.train(distilling(base["dataset"], path="mended.npy"), "run")["teacher_accuracy"] == [1]


@pytest.mark.parametrize("step", [1, -1])
def test_no_teacher_of_a_bank_may_be_at_chance(step):
    base, teachers = tiny(dataset=arrays()), [stored(nearest_colour()), stored(constant(), "weak.keras")][::step]
    with refused("weak.keras", "where chance is"):
        framework.make_bank(framework.Experiment(base), teachers, Path("bank.npy"))
    assert not Path("bank.npy").exists()
    framework.make_bank(framework.Experiment(base), teachers, Path("bank.npy"), scan="off")
    with refused(f"teacher {max(step, 0)} of the bank", "where chance is"):
        framework.check(distilling(base["dataset"], path="bank.npy"))


def test_a_sigmoid_that_cannot_be_left_out_is_refused():
    model = nearest_colour()
    with refused("between 0 and 1", "sigmoid"):
        framework.check(distilling(arrays(), stored(keras.Model(model.input, keras.ops.sigmoid(model.output / 10)))))


@pytest.mark.slow
def test_names_that_differ_are_refused_and_a_list_settles_it():
    names = ["lion", *NAMES[1:]]
    config = distilling(folders(), stored(nearest_colour(), names=names))
    with refused("its class 0 is 'lion', but the dataset's is 'ant'", "teacher.classes"):
        framework.check(config)
    config["teacher"]["classes"] = [*sorted(NAMES)[:-1], "lion"]
    assert framework.train(config, "run")["teacher_accuracy"] == [1]


@pytest.mark.parametrize("seed", range(40))
def test_an_honest_teacher_is_never_taken_for_a_wrong_one(seed):
    generator = np.random.default_rng(seed)
    classes, count = generator.choice([2, 3, 10, 100, 1000]), generator.choice([4, 30, 200, 512])
    shares = generator.dirichlet(np.full(classes, generator.choice([0.5, 50])))
    labels, errors = generator.choice(classes, count, p=shares), generator.integers(classes, size=count)
    guesses = Predictions(
        np.where(generator.random(count) < generator.uniform(0.55, 1), labels, errors), labels, classes
    )
    assert not guesses.is_near_chance
    assert guesses.better_order() is None and guesses.order_as_text(list(map(str, range(classes)))) is None


@pytest.mark.parametrize("classes", [2, 10, 100, 1000])
def test_guessing_and_shuffling_are_seen_for_any_number_of_classes(classes):
    generator = np.random.default_rng(0)
    labels, order = generator.integers(classes, size=512), np.roll(np.arange(classes), 1)
    assert Predictions(generator.integers(classes, size=512), labels, classes).is_near_chance
    np.testing.assert_equal(Predictions(order[labels], labels, classes).better_order()[labels], order[labels])


def test_a_weak_teacher_of_many_classes_is_not_near_chance():
    labels = np.arange(512) % 100
    assert not Predictions(
        np.where(np.arange(512) < 40, labels, (labels + 1 + np.arange(512) // 7) % 100), labels, 100
    ).is_near_chance


def test_an_untrained_start_is_not_taken_for_one_with_other_classes():
    """It tells four of the twelve colours apart, under the wrong numbers."""
    model = nearest_colour([1, 2, 3, 0] * 3)
    assert framework.check(tiny(dataset=arrays(), model="pretrained", init_from=stored(model)))["plan"]["steps"] == 24
    with refused("another order"):
        framework.check(
            tiny(dataset=arrays(), model="pretrained", init_from=stored(nearest_colour([*range(1, 12), 0])))
        )
