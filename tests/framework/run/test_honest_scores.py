"""No reported row has chosen anything, or has been trained on."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import framework
from framework import ArraySplit, Experiment
from framework.data.subsets import choose_rows
from tests.known_teachers import arrays, distilling, folders
from tests.support import DATA, command, dataset, logged, refused, tiny


@pytest.mark.parametrize("lone", ["test", "val", "holdout"])
def test_rows_that_are_reported_never_choose_the_best_epoch(lone):
    evaluation = {} if lone == "holdout" else {f"x_{lone}": DATA["x_test"], f"y_{lone}": DATA["y_test"]}
    np.savez("lone.npz", x_train=DATA["x_train"], y_train=DATA["y_train"], **evaluation)
    # The last epoch climbs the loss, so it is not the best by any measure.
    framework.register("schedule", "turning")(lambda: lambda step: 0.05 if step < 12 else -0.5)
    data = {"name": "npz", "path": "lone.npz"}
    summary = framework.train(tiny(dataset=data, epochs=5, schedule="turning", holdout=16 * (not evaluation)), "run")
    assert max(logged("run", "eval", "accuracy")) > summary["final"]["accuracy"]
    assert summary["best"] == summary["final"] and "validation_accuracy" not in summary["final"]
    assert [(role, split["name"]) for role, split in summary["splits"].items()] == [("test", lone)]


@pytest.mark.parametrize("holdout", [0.2, 40])
@pytest.mark.parametrize("seed", range(3))
def test_no_added_or_moved_image_takes_another_from_training_into_the_holdout(holdout, seed):
    generator = np.random.default_rng(seed)
    images, labels = generator.integers(0, 256, (300, 2, 2, 3), np.uint8), np.arange(300) % 3
    before = choose_rows(ArraySplit(images[:200], labels[:200]), holdout, 0)
    order = generator.permutation(300)
    after = choose_rows(ArraySplit(images[order], labels[order]), holdout, 0)
    assert 20 < len(before.held_out) < 60 and not set(before.train) & set(order[after.held_out])


def test_train_examples_takes_the_same_share_of_every_class():
    labels = np.repeat([0, 1, 2], [100, 60, 40])
    rows = choose_rows(ArraySplit(np.zeros((200, 2, 2), np.uint8), labels), 0, 50).train
    assert rows.tolist() == [*range(25), *range(100, 115), *range(160, 170)]


@pytest.mark.slow
def test_no_run_is_scored_on_rows_that_a_network_before_it_has_trained_on():
    data = arrays()
    framework.train(tiny(dataset=data, keep_every_epochs=1), "all")
    framework.train(tiny(dataset=data, holdout=48), "part")
    framework.train(tiny(dataset=data, init_from="all", epochs=1, train_examples=16), "heir")

    def uses(run):
        framework.make_bank(Experiment(tiny(dataset=data)), run, f"{run}.npy")
        checkpoint = str(max(Path(run, "checkpoints").glob("*.npz")))
        yield from (tiny(dataset=data, init_from=each) for each in (run, f"{run}/model.keras", checkpoint))
        yield tiny(dataset=data, model={"name": "keras", "path": f"{run}/model.keras"})
        yield distilling(data, run)
        yield distilling(data, path=f"{run}.npy")

    snapshot = distilling(data, "all/snapshots/epoch_0002.keras")
    command("--workdir=all", "--output=exported.keras", module="tools.export")
    peer = tiny(dataset=data, loss={"name": "mutual", "peer": {"name": "keras", "path": "all/model.keras"}})
    for config in (
        *uses("all"),
        snapshot,
        peer,
        *(tiny(dataset=data, init_from=n) for n in ("heir", "exported.keras")),
    ):
        framework.check(config)
        with refused("has trained on 48 of the 48 images of the split 'holdout'"):
            framework.check(config | {"holdout": 48})
    for config in uses("part"):
        framework.check(config | {"holdout": 48})
        with refused("has trained on 12 of the 60"):
            framework.check(config | {"holdout": 60})
    with refused("has trained on 48"):
        framework.evaluate(tiny(dataset=data, init_from="all", holdout=48))


def test_copies_of_training_images_are_refused_in_folders_and_can_be_dropped():
    data = folders(range(3))
    original = next(Path("images/train/ant").iterdir())
    shutil.copy(original, "images/val/ant/copy.png")
    with refused("1 of the 7 images of 'val' are copies", "copy.png", "dataset.drop_copies=true"):
        framework.check(tiny(dataset=data))
    kept = dataset(**data, drop_copies=True)
    assert len(kept.test) == 6 and not kept.objections
    assert original.read_bytes() not in kept.test.read(np.arange(6)).tolist()


def test_copies_in_arrays_are_counted_and_uneven_classes_get_a_balanced_accuracy():
    images, labels = (np.concatenate([DATA[f"{each}_test"], DATA[f"{each}_train"][:1]]) for each in "xy")
    np.savez("copies.npz", **DATA | {"x_test": images, "y_test": labels})
    summary = framework.train(tiny(dataset={"name": "npz", "path": "copies.npz"}), "run")
    assert summary["splits"]["test"] == {"name": "test", "examples": 38, "copies": 1}
    right = np.argmax(framework.load_network("run")(images.astype("float32")), 1) == labels
    expected = np.mean([right[labels == label].mean() for label in set(labels)])
    assert summary["final"]["balanced_accuracy"] == pytest.approx(expected) != right.mean()
    assert "balanced_accuracy" in Path("run/train.log").read_text()
    assert "balanced_accuracy" not in framework.train(tiny(dataset=arrays(), epochs=1), "even")["final"]


def test_a_run_is_not_evaluated_on_its_training_images_in_another_dataset():
    framework.train(tiny(epochs=1), "run")
    swapped = {
        f"{axis}_{new}": DATA[f"{axis}_{old}"] for axis in "xy" for new, old in (("train", "test"), ("test", "train"))
    }
    np.savez("swapped.npz", **swapped)
    with refused("the run run has trained on 64 of the 64"):
        framework.evaluate(tiny(epochs=1, dataset={"name": "npz", "path": "swapped.npz"}), "run")


@pytest.mark.parametrize(("own", "expected"), [(9, 9), (0, None)])
def test_test_images_among_the_validation_ones_do_not_choose(own, expected):
    validation = {
        f"{axis}_val": np.concatenate([DATA[f"{axis}_test"][:20], DATA[f"{axis}_train"][:own]]) for axis in "xy"
    }
    np.savez("overlap.npz", **DATA, **validation)
    split = Experiment(tiny(dataset={"name": "npz", "path": "overlap.npz"})).validation_split
    assert (split and len(split)) == expected
