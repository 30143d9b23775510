"""Which folder serves for what."""

from pathlib import Path

import numpy as np
import pytest

import framework
from tests.support import DATA, command, dataset, encoded, examples_of, logged, picture, put_file, refused, tiny

SECTION = {"name": "image_folder", "data_dir": "data", "image_size": 4}


def write(*folders, count=2):
    for folder in folders:
        for number in range(count):
            seed = [number, *folder.encode()]
            put_file(f"data/{folder}/{'ab'[number % 2]}/{number}.png", encoded(picture(seed, 4, 4)))


def folder_of(split):
    return split and str(Path(split.describe(0)).parents[1].relative_to(Path("data").absolute()))


@pytest.mark.parametrize(
    ("folders", "options", "reported", "validation"),
    [
        ("train valid test", {}, "test", "valid"),
        ("TRAIN Dev Testing", {}, "Testing", "Dev"),
        ("train valid", {}, "valid", None),
        ("Training Testing", {}, "Testing", None),
        ("train val test", {}, "test", "val"),
        ("train val test", {"test_split": "val"}, "val", None),
        ("train val test", {"test_split": "test"}, "test", "val"),
        ("train val test", {"validation_split": "val"}, "test", "val"),
        ("train valid test", {"test_split": "valid"}, "valid", None),
        ("train/train val/val", {"train_split": "train/train", "validation_split": "val/val"}, "val/val", None),
        ("x y z", {"train_split": "x", "validation_split": "y", "test_split": "z"}, "z", "y"),
    ],
)
def test_the_roles_of_folders(folders, options, reported, validation, notes):
    write(*folders.split())
    loaded = dataset(**SECTION, **options)
    assert folder_of(loaded.train) == folders.split()[0]
    assert (folder_of(loaded.test), folder_of(loaded.validation)) == (reported, validation)
    assert f"'{reported.lower()}' is reported" in notes() and ("picks the best" in notes()) == bool(validation)


def test_a_test_folder_without_labels_is_passed_over_unless_it_is_asked_for(notes):
    write("train", "valid")
    put_file("data/test/unknown/0.png", encoded(picture(0)))
    assert folder_of(dataset(**SECTION).test) == "valid" and "'test' is not used" in notes()
    with refused("'unknown'", "dataset.test_labels"):
        dataset(**SECTION, test_split="test")


@pytest.mark.parametrize(
    ("folders", "fragments"),
    [
        ("train/images val/images", ["one class", "dataset.train_split=train/images", "dataset.train_labels"]),
        ("unpacked/train unpacked/val", ["one class", "dataset.data_dir=", "data/unpacked"]),
        ("seg_train seg_test", ["dataset.train_split"]),
        ("first second", ["do not look like classes"]),
        (". test", ["no folder train"]),
    ],
)
def test_folders_that_are_not_classes_are_refused(folders, fragments):
    write(*folders.split())
    with refused(*fragments):
        framework.check(tiny(dataset=SECTION, holdout=1, batch_size=1))


@pytest.mark.slow
@pytest.mark.parametrize("folder", ["train", "."])
def test_without_an_evaluation_split_the_holdout_serves(folder):
    write(folder, count=12)
    with refused("no labelled evaluation split", "holdout"):
        dataset(**SECTION)
    experiment = framework.Experiment(tiny(dataset=SECTION, holdout=3, batch_size=3))
    loaded = experiment.dataset
    whole, tested = examples_of(loaded, loaded.train), examples_of(loaded, loaded.test)
    trained = [whole[row] for row in experiment.rows.train]
    assert len(tested) == 3 and sorted(trained + tested) == sorted(whole) and len(set(whole)) == 12
    assert framework.train(experiment, "run")["final"]["examples"] == 3
    assert len(experiment.replace(holdout=5).dataset.test) == 5
    assert len(framework.Experiment(experiment.config | {"holdout": 5}, loaded).dataset.test) == 5


@pytest.mark.slow
@pytest.mark.parametrize("folders", ["train valid test", "train"])
def test_shards_keep_the_roles_of_the_folders(folders):
    write(*folders.split())
    command("--data_dir=data", "--output=shards", "--config.dataset.train_split=train", module="tools.make_tfrecords")
    original, packed = (
        framework.Experiment(tiny(dataset=section)).stored_dataset
        for section in (SECTION, {"name": "imagenet", "data_dir": "shards"})
    )
    for before, after in ((original.test, packed.test), (original.validation, packed.validation)):
        assert bool(before) == bool(after) == (folders != "train")
        assert not before or sorted(examples_of(original, before)) == sorted(examples_of(packed, after))


def with_validation(labels):
    np.savez("data.npz", **DATA, x_val=DATA["x_train"] ^ 1, y_val=labels)
    return tiny(dataset={"name": "npz", "path": "data.npz"}, epochs=4)


@pytest.mark.slow
def test_the_validation_split_chooses_the_best_epoch_and_changes_nothing_else():
    plain = framework.train(tiny(epochs=4), "plain")
    # The first epoch's own answers are the labels on which no other epoch can do as well.
    framework.train(tiny(epochs=4, keep_every_epochs=1), "kept")
    answers = np.argmax(framework.load_network("kept/snapshots/epoch_0001.keras")(DATA["x_train"] / 1.0), 1)
    config = with_validation(answers)
    summary = framework.train(config, "run")
    assert (summary["best"]["step"], summary["best"]["validation_accuracy"]) == (4, 1) and plain["best"]["step"] != 4
    assert logged("run", "eval", "accuracy") == logged("plain", "eval", "accuracy")
    assert "64 images of the val split, at the last epoch. It ranks" in command("run", module="tools.report").stdout
    with refused("validation_data: changed"):
        framework.train(with_validation(DATA["y_train"]), "run")
    assert len(framework.Experiment(config | {"holdout": 8}).validation_split) == 8


@pytest.mark.slow
def test_a_validation_split_that_is_added_makes_another_run():
    framework.train(tiny(epochs=4))
    (workdir,) = Path("runs").iterdir()
    config = with_validation(DATA["y_train"])
    with refused("validation_data: changed"):
        framework.train(config, workdir)
    assert "validation_loss" in framework.train(config)["best"]


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["valid/a/bad.png", "valid/c/0.png"])
def test_a_begun_run_can_leave_a_faulty_validation_split_unread(fault, notes):
    write("train", "test", count=4)
    config = tiny(dataset=SECTION, batch_size=2, epochs=2)
    whole = framework.train(config, "whole")
    framework.train(config, stop_at_step=1)
    write("valid")
    put_file(f"data/{fault}", b"?")
    with refused(fault, "dataset.read_validation=false"):
        framework.train(config | {"seed": 1})
    framework.check(config | {"seed": 1, "dataset": SECTION | {"read_validation": False}})
    resumed = framework.train(config)
    assert "Resuming from step 1" in notes() and resumed["final"] == whole["final"]


@pytest.mark.slow
@pytest.mark.parametrize("split", ["train", "test"])
def test_an_empty_class_folder_stops_a_new_run_but_not_one_that_has_begun(split, notes):
    write("train", "test", count=4)
    config = tiny(dataset=SECTION, batch_size=2, epochs=1)
    framework.train(config, stop_at_step=1)
    Path(f"data/{split}/aa").mkdir()
    with refused(f"{split}/aa holds no image"):
        framework.check(config | {"seed": 1})
    framework.train(config)
    assert "Resuming from step 1" in notes()
