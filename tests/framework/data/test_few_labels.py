"""Unlabelled examples, hidden and noisy labels, and samplers."""

import json
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import framework
from framework import Experiment, Loss, register
from tests.known_teachers import CLASSES, arrays, distilling, draw, expected_logits, folders, nearest_colour, stored
from tests.support import (
    BANK,
    DATA,
    command,
    dataset,
    encoded,
    examples_of,
    logged,
    picture,
    put_file,
    refused,
    saved,
    tiny,
)
from tools.records import make_record, write_shards
from tools.reports.arms import collect_arms

HIDDEN = np.where(np.arange(64) % 4 < 3, -1, DATA["y_train"])


def npz(labels, **changes):
    np.savez("few.npz", **DATA | {"y_train": labels} | changes)
    return {"name": "npz", "path": "few.npz", "classes": 10}


def softmax(logits):
    return np.exp(logits - np.logaddexp.reduce(logits, -1, keepdims=True))


@pytest.mark.parametrize("split", [{}, {"micro_batch_size": 4, "replicas": 2}], ids=str)
def test_label_terms_skip_unlabelled_rows_and_teacher_terms_use_them(split):
    loss, sgd = {"name": "kd", "ce_weight": 0.5, "label_smoothing": 0.2}, {"name": "sgd", "momentum": 0}
    config = tiny(
        dataset=npz(HIDDEN), loss=loss, teacher=BANK | {"scan": False}, optimizer=sgd, shuffle=False, epochs=1
    )
    framework.train(config | split, "run")
    kernel, bias, hits = np.zeros((108, 10)), np.zeros(10), []
    for rows in np.arange(64).reshape(4, 16):
        x, labels, theirs = (
            DATA["x_train"][rows].reshape(16, -1) / 255,
            HIDDEN[rows],
            np.load(BANK["path"])[rows].mean(-1),
        )
        z = x @ kernel + bias
        by_label = (labels >= 0)[:, None] * (softmax(z) - 0.8 * np.eye(10)[labels] - 0.02)
        slope = (0.5 * by_label + 0.9 * 4 * (softmax(z / 4) - softmax(theirs / 4))) / 16
        kernel, bias = kernel - 0.05 * x.T @ slope, bias - 0.05 * slope.sum(0)
        hits.append(np.mean((z.argmax(1) == labels)[labels >= 0]))
    np.testing.assert_allclose(saved("run")["model/fc/kernel"], kernel, atol=1e-6)
    assert logged("run", key="accuracy") == pytest.approx(hits) and logged("run", key="labelled_share") == [0.25] * 4


def test_a_loss_on_labels_alone_fills_its_epochs_with_the_labelled_and_refuses_to_have_none():
    experiment = Experiment(tiny(dataset=npz(HIDDEN)))
    assert np.bincount(experiment.method.order(0), minlength=64).tolist() == [0, 0, 0, 4] * 16
    with refused("the loss cross_entropy", "needs labels"):
        framework.check(tiny(dataset=npz(np.full(64, -1))))


@pytest.mark.parametrize(
    ("term", "fault"),
    [
        (lambda z, y: tf.nn.sparse_softmax_cross_entropy_with_logits(tf.argmax(y, 1), z), "for the first class"),
        (lambda z, y: tf.reduce_sum(z * y, 1) / tf.reduce_sum(y), "not finite"),
    ],
)
def test_a_loss_that_misreads_unlabelled_rows_is_refused(term, fault):
    register("loss", "mine")(lambda: Loss(lambda batch: {"loss": term(batch.logits[:, 0], batch.labels)}))
    framework.check(tiny(loss="mine"))
    with refused("the loss mine", fault):
        framework.check(tiny(loss="mine", dataset=npz(HIDDEN)))


def test_dkd_takes_the_teachers_class_for_a_missing_label():
    guesses, config = np.load(BANK["path"]).mean(-1).argmax(1), tiny(teacher=BANK | {"scan": False}, epochs=1)
    for name, labels in {"hidden": HIDDEN, "guessed": np.where(HIDDEN < 0, guesses, HIDDEN)}.items():
        framework.train(config | {"dataset": npz(labels), "loss": {"name": "dkd", "ce_weight": 0}}, name)
    assert logged("hidden") == pytest.approx(logged("guessed"))


def test_kept_and_noisy_labels_follow_the_seed_and_spare_the_scored_rows():
    data, (_, clean) = arrays(), draw(192)

    def labels(**changes):
        experiment = Experiment(tiny(dataset=data, holdout=32, **changes))
        assert experiment.validation_split.labels.tolist() == clean[experiment.rows.held_out].tolist()
        assert experiment.dataset.test.labels.tolist() == draw(48)[1].tolist()
        assert experiment.dataset.train.fingerprint == experiment.stored_dataset.train.fingerprint
        return experiment.dataset.train.labels[experiment.rows.train], clean[experiment.rows.train]

    kept, true = labels(labels_per_class=3)
    assert np.bincount(kept[kept >= 0]).tolist() == [3] * CLASSES and np.all((kept == true) | (kept == -1))
    assert np.array_equal(labels(labels_per_class=3, seed=1, label_seed=0)[0], kept)
    assert not np.array_equal(labels(labels_per_class=3, seed=1)[0], kept)
    noisy, _ = labels(label_noise=0.4)
    assert np.sum(noisy != true) == 64 and set((noisy - true) % CLASSES) == set(range(CLASSES))
    assert not np.array_equal(labels(label_noise=0.4, seed=1)[0], noisy)
    both, _ = labels(labels_per_class=3, label_noise=0.5)
    assert np.array_equal(both < 0, kept < 0) and np.sum(both != kept) == 18


def test_only_labelled_rows_are_held_out_and_a_subset_keeps_its_share_of_unlabelled_ones():
    rows = Experiment(tiny(dataset=npz(HIDDEN), holdout=8, train_examples=28)).rows
    assert np.all(HIDDEN[rows.held_out] >= 0) and len(rows.held_out) == 8
    assert np.sum(HIDDEN[rows.train] < 0) in range(20, 25)


@pytest.mark.slow
def test_a_nested_teacher_has_the_students_labels_and_the_seeds_are_one_arm():
    teacher = {
        "name": "snapshots",
        "count": 2,
        "scan": False,
        "experiment": {"model": "linear", "batch_size": 16, "epochs": 1},
    }
    for seed in (1, 2):
        experiment = Experiment(
            tiny(dataset=arrays(), loss="kd", teacher=teacher, labels_per_class=2, seed=seed, epochs=1)
        )
        assert np.array_equal(experiment.teacher._experiment.dataset.train.labels, experiment.dataset.train.labels)
        framework.train(experiment, f"runs/{seed}")
    assert [len(arm.finished) for arm in collect_arms([Path("runs")])] == [2]


@pytest.mark.slow
def test_teachers_are_checked_on_the_labelled_rows_and_can_teach_without_any():
    right, shifted = stored(nearest_colour()), stored(nearest_colour(np.roll(range(CLASSES), 1)), "shifted.keras")
    few = {"labels_per_class": 6}
    assert framework.train(distilling(arrays(), right) | few, "few")["teacher_accuracy"] == [1]
    with refused("72 training images", "another order"):
        framework.check(distilling(arrays(), shifted) | few)
    np.save("bank.npy", expected_logits(draw(192)[0]))
    framework.check(distilling(arrays(), path="bank.npy") | few)
    np.savez("none.npz", **dict(np.load("data.npz")) | {"y_train": np.full(192, -1)})
    assert dataset(name="npz", path="none.npz").classes == CLASSES
    config = distilling({"name": "npz", "path": "none.npz", "classes": CLASSES}, right, shifted)
    framework.check(config)
    config["teacher"]["sources"] = [right]
    assert framework.train(config | {"epochs": 4}, "none")["final"]["accuracy"] > 0.8


@pytest.mark.slow
def test_a_search_judges_on_labelled_rows():
    model = {"model": "pretrained", "init_from": stored(nearest_colour(features=8))}
    config = tiny(dataset=arrays(), pruner={"name": "ekg", "keep": 0.8}, labels_per_class=4, **model)
    assert framework.prune(config, "search")["rounds"] > 0
    assert len(saved("search")["judged/logits"]) == 4 * CLASSES


def test_arrays_and_shards_mark_an_unlabelled_example_with_minus_one():
    with refused("only the labels -1 and 1"):
        dataset(**npz(np.arange(64) % 2 * 2 - 1))
    with refused("only a training image"):
        dataset(**npz(HIDDEN, y_test=np.r_[-1, DATA["y_test"][1:]]))

    def shards(*labels, **options):
        for split, own in (("train", labels), ("validation", [1])):
            records = [make_record(encoded(picture(len(own) + n)), label) for n, label in enumerate(own)]
            write_shards(Path("shards"), split, [records])
        return dataset(name="imagenet", data_dir="shards", crop="whole", **options).train.labels.tolist()

    assert shards(-1, 0, 1, 2) == [-1, 0, 1, 2] and shards(-1, 1, 2, 3, 3) == [-1, 0, 1, 2, 2]
    with refused("has the label 0"):
        shards(-1, 0, 1, 2, first_label=1)
    with refused("only the labels -1 and 1"):
        shards(-1, 1, 1)


@pytest.mark.parametrize("ending", ["csv", "jsonl"])
def test_a_label_file_marks_it_with_an_empty_cell(ending):
    def load(*rows):
        lines = [
            json.dumps({"file": f"{n}.png", "label": label, "split": split}) for n, (label, split) in enumerate(rows)
        ]
        cells = [f"{n}.png,{label or ''},{split}" for n, (label, split) in enumerate(rows)]
        put_file(f"data/train.{ending}", "\n".join(lines if ending == "jsonl" else ["file,label,split", *cells]))
        return Experiment(tiny(dataset={"name": "image_folder", "data_dir": "data", "crop": "whole"})).stored_dataset

    for number in range(5):
        put_file(f"data/train/{number}.png", encoded(picture(number)))
    training = (None, "train"), (2, "train"), (1, "train")
    loaded = load(*training, (1, "test"))
    assert [label if label < 0 else loaded.class_names[label] for label in loaded.train.labels] == [-1, "2", "1"]
    assert not len(load(*training, (None, "test")).test)
    with refused("4.png", "only a training image"):
        load(*training, (1, "test"), (None, "test"))
    assert load(*training, ("NaN", "train"), (1, "train")).train.labels.tolist() == [-1, 1, 0, -1, 0]


@pytest.mark.slow
def test_an_image_folder_takes_more_images_but_no_copy_and_shards_keep_them():
    section, more = folders(range(2), each=3), [encoded(picture(number, 8, 8)) for number in range(3)]
    for number, image in enumerate([*more, *(path.read_bytes() for path in Path("images").rglob("0.png"))]):
        put_file(f"more/{number % 2}/{number}.png", image)
    loaded = dataset(**section, unlabelled="more")
    assert sorted(loaded.train.read(np.flatnonzero(loaded.train.labels < 0))) == sorted(more)
    assert examples_of(loaded, loaded.train)[:6] == examples_of(loaded, dataset(**section).train)
    command("--data_dir=images", "--output=shards", "--config.dataset.unlabelled=more", module="tools.make_tfrecords")
    assert sorted(dataset(name="imagenet", data_dir="shards").train.labels) == [-1] * 3 + [0] * 3 + [1] * 3
    with refused("holds no image that the splits lack"):
        dataset(**section, unlabelled="images/train/ant")


@pytest.mark.parametrize(
    ("options", "shares"),
    [({}, [0.5, 0.25, 0.25]), ({"power": 0.5, "labelled_share": 0.8}, [0.2, 0.8 * 0.795, 0.8 * 0.205])],
)
def test_balanced_sampling(options, shares):
    labels = np.repeat([-1, 0, 1], [32, 30, 2])
    order = Experiment(
        tiny(dataset=npz(labels), sampler={"name": "balanced"} | options, loss="kd", teacher="ema")
    ).method.order
    drawn = np.concatenate([order(epoch) for epoch in range(300)])
    assert np.bincount(labels[drawn] + 1) / len(drawn) == pytest.approx(shares, abs=0.015)
    assert np.array_equal(order(0), drawn[:64]) and not np.array_equal(order(0), order(1))


def test_a_sampler_fills_the_epoch_repeats_share_their_memory_and_held_out_rows_are_refused():
    def remembering(dataset):
        def marks(batch):
            batch.propose("marks", drawn := batch.draws.uniform())
            return {"loss": framework.label_loss(batch), "of_five": tf.where(batch.indices == 5, 2 * drawn, 0)}

        return Loss(marks, memory={"marks": np.zeros(len(dataset.train))})

    register("loss")(remembering)
    register("sampler", "two")(lambda: lambda epoch, random: [5, 7])
    framework.train(tiny(sampler="two", loss="remembering", micro_batch_size=4, replicas=2, epochs=1), "run")
    marks = saved("run")["memory/marks"]
    assert marks.nonzero()[0].tolist() == [5, 7] and marks[5] == pytest.approx(logged("run", key="of_five")[-1])
    register("sampler", "all")(lambda dataset: lambda epoch, random: np.arange(len(dataset.train)))
    with refused("the sampler all", "rows.train"):
        framework.check(tiny(sampler="all", holdout=8))
    with refused("shuffle=false"):
        framework.check(tiny(sampler="balanced", shuffle=False))


def test_unlabelled_copies_of_held_out_images_are_not_trained_on():
    twice = npz(np.r_[DATA["y_train"], [-1] * 64], x_train=np.tile(DATA["x_train"], (2, 1, 1, 1)))
    rows = Experiment(tiny(dataset=twice, holdout=16)).rows
    assert len(rows.train) == 96 and not set(rows.train % 64) & set(rows.held_out)


@pytest.mark.slow
def test_nothing_passes_on_the_labels_of_another_seed():
    few = tiny(dataset=arrays(), labels_per_class=2, epochs=4, schedule={"name": "constant", "learning_rate": 0.5})
    framework.train(few, "first")
    framework.make_bank(Experiment(few), "first", "bank.npy")
    Path("copy.keras").write_bytes(Path("first/model.keras").read_bytes())
    teachers = [{"name": "online", "sources": [each]} for each in ("first", "copy.keras")]
    uses = [{"loss": "kd", "teacher": each} for each in (*teachers, {"name": "bank", "path": "bank.npy"})]
    for use in (*uses, {"init_from": "first"}):
        framework.check(few | use | {"seed": 1, "label_seed": 0})
        with refused("Set label_seed=0"):
            framework.check(few | use | {"seed": 1})


def test_few_labels_move_only_a_first_teacher_that_is_far_behind():
    data, labels = arrays(), draw(192)[1]

    def order(*accuracies, seed):
        noise = np.random.default_rng(0).random((192, len(accuracies)))
        np.save("bank.npy", np.eye(CLASSES)[(labels[:, None] + (noise > accuracies)) % CLASSES].swapaxes(1, 2) * 5)
        experiment = Experiment(distilling(data, path="bank.npy") | {"labels_per_class": 4, "seed": seed})
        return experiment.identity.fingerprints["teacher_order"]

    assert {order(0.89, 0.85, 0.84, seed=seed) for seed in range(5)} == {""} and order(0.3, 1.0, seed=0) == "1 0"


@pytest.mark.slow
def test_a_part_of_a_sum_that_needs_labels_counts_only_those():
    def argmax(batch):
        return {"loss": tf.nn.sparse_softmax_cross_entropy_with_logits(tf.argmax(batch.labels, 1), batch.logits[:, 0])}

    register("loss", "mine")(lambda: Loss(argmax, labels_only=True))
    for first in ("mine", "cross_entropy"):
        loss = {"name": "sum", "first": {"name": "sum", "first": first, "second": "cross_entropy"}, "second": "kd"}
        config = tiny(dataset=npz(HIDDEN), loss=loss, teacher=BANK | {"scan": False}, optimizer="dot", epochs=1)
        framework.train(config, first)
    assert logged("mine") == pytest.approx(logged("cross_entropy"))


@pytest.mark.parametrize("methods", [{"loss": "mutual", "model": "resnet"}, {"loss": "kd", "teacher": "ema"}], ids=str)
def test_without_labels_a_trained_network_must_teach(methods):
    with refused(f"the loss {methods['loss']}", "needs labels"):
        framework.check(tiny(dataset=npz(np.full(64, -1)), **methods))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("train.csv", "file,label\n0.png,\n1.png,0.0\n2.png,1.0\n"),
        ("train.csv", "0.png,\n1.png,0\n2.png,1\n"),
        ("train.csv", "0.png\n1.png,0\n2.png,1\n"),
        ("train.jsonl", '{"file": "0.png"}\n{"file": "1.png", "label": 0}\n{"file": "2.png", "label": 1}\n'),
    ],
)
def test_gaps_as_people_save_them(name, text):
    for number in range(3):
        put_file(f"data/train/{number}.png", encoded(picture(number)))
    put_file(f"data/{name}", text)
    loaded = Experiment(tiny(dataset={"name": "image_folder", "data_dir": "data"})).stored_dataset
    assert loaded.class_names == ("0", "1") and loaded.train.labels.tolist() == [-1, 0, 1]


@pytest.mark.parametrize("kept", [1, 2])
def test_gaps_beside_class_folders_and_marks_among_names_are_not_passed_over(kept):
    section, files = folders(range(3), each=3), sorted(Path("images/train").rglob("*.png"))
    rows = [f"{file.parent.name}/{file.name},{file.parent.name * (n % 3 < kept)}" for n, file in enumerate(files)]
    put_file("images/train.csv", "\n".join(["file,label", *rows]))
    with refused("train_labels"):
        framework.check(tiny(dataset=section, batch_size=2))
    np.savez("names.npz", x=DATA["x_train"], y=np.array(["cat", "dog", -1, -1] * 16, object).astype(str))
    loaded = Experiment(tiny(dataset={"name": "npz", "path": "names.npz"})).stored_dataset
    assert loaded.class_names == ("cat", "dog") and loaded.train.labels[:4].tolist() == [0, 1, -1, -1]


def test_statistics_are_estimated_on_all_that_a_sampler_gives():
    register("sampler", "in_order")(lambda rows: lambda epoch, random: rows.train)
    views = [each.numpy() for each in Experiment(tiny(sampler="in_order")).batches.views_of(0)]
    rows = [np.abs(DATA["x_train"] - image).sum((1, 2, 3)).argmin() for batch in views for image in batch]
    assert sorted(rows) == list(range(64)) and np.mean(rows[:16]) > 20
