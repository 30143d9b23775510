from pathlib import Path

import numpy as np
import pytest

import framework
from framework import ArraySplit, Bank, Dataset, InputError, Stopped
from framework.base import stopping
from tests.support import DATA, REFERENCE, mutations, refused, signal_self, small, tiny, watched_dataset


def labelled(labels, classes=10):
    split = ArraySplit(np.zeros((len(labels), 1, 1, 1), np.uint8), labels)
    return Dataset.from_arrays(split, split, [str(label) for label in range(classes)])


def teacher_of(labels, strength, classes=10, seed=0):
    noise = np.random.default_rng(seed).normal(size=(len(labels), classes, 2))
    return (noise + strength * np.eye(classes)[labels][..., None]).astype(np.float32)


@pytest.fixture
def networks():
    framework.train(small(keep_every_epochs=1), "run")
    return sorted(Path("run/snapshots").iterdir())


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_our_bank_is_a_plain_npy_that_knows_its_dataset(networks, dtype):
    experiment = framework.Experiment(tiny(eval_batch_size=7, train_examples=16))
    framework.make_bank(experiment, networks, Path("bank.npy"), dtype)
    expected = np.stack([framework.load_network(path)(DATA["x_train"].astype("float32")) for path in networks], -1)
    assert np.load("bank.npy").dtype == dtype
    np.testing.assert_allclose(np.load("bank.npy"), expected, atol=1e-5, rtol=1e-3 if dtype == "float16" else 0)
    assert Bank(Path("bank.npy"), experiment.dataset).count == 2

    # Two images of one class change places, which no label could reveal.
    first, second = np.flatnonzero(DATA["y_train"] == DATA["y_train"][0])[:2]
    images = DATA["x_train"].copy()
    images[[first, second]] = images[[second, first]]
    other = Dataset.from_arrays(ArraySplit(images, DATA["y_train"]), experiment.dataset.test)
    with refused("another order"):
        Bank(Path("bank.npy"), other, scan=False)


def test_an_interrupted_bank_resumes(networks):
    read, stop_at = [], [12_000]

    def on_read(indices):
        read.append(indices[0])
        if indices[0] in stop_at:
            signal_self(stop_at.pop())

    experiment = framework.Experiment(tiny(eval_batch_size=1000), watched_dataset(on_read, copies=250))
    with stopping.listening(), pytest.raises(Stopped):
        framework.make_bank(experiment, networks, Path("bank.npy"), scan="off")
    assert not Path("bank.npy").exists()
    read.clear()
    framework.make_bank(experiment, networks, Path("bank.npy"), scan="off")
    assert min(read) in (5000, 10_000)  # It is written in pieces of 5,000 rows, and the last piece again.
    framework.make_bank(experiment, networks, Path("whole.npy"), scan="off")
    assert Path("bank.npy").read_bytes() == Path("whole.npy").read_bytes()


def test_a_mutated_bank_of_ours_is_read_right_or_refused(networks):
    experiment, rows = framework.Experiment(tiny()), np.arange(64)
    framework.make_bank(experiment, networks, Path("bank.npy"), scan="off")
    expected, refusals = np.load("bank.npy"), 0
    for number, data in enumerate(mutations(Path("bank.npy").read_bytes(), seed=1, count=300)):
        Path(f"{number}.npy").write_bytes(data)
        try:
            np.testing.assert_array_equal(Bank(Path(f"{number}.npy"), experiment.dataset).read(rows), expected)
        except InputError as error:
            refusals += f"{number}.npy" in str(error)
    assert refusals > 250


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda logits: logits[:-1], "shape (2999, 10, 2)"),
        (lambda logits: logits.transpose(0, 2, 1), "10 classes"),
        (lambda logits: logits.astype(int), "floats"),
        (lambda logits: np.where(np.arange(3000)[:, None, None] == 2999, np.inf, logits), "row 2999"),
        (lambda logits: np.exp(logits) / np.exp(logits).sum(1, keepdims=True), "probabilities"),
        (lambda logits: np.roll(logits, 1, 0), "other images"),
        (lambda logits: np.concatenate([logits[:2500], logits[:2499:-1]]), "rows 2"),
    ],
)
def test_a_foreign_bank_that_is_wrong(edit, message):
    labels = np.random.default_rng(0).integers(10, size=3000)
    np.save("bank.npy", edit(teacher_of(labels, 3)))
    with refused("bank.npy", message):
        Bank(Path("bank.npy"), labelled(labels))


@pytest.mark.parametrize("seed", range(12))
def test_an_honest_foreign_bank_is_accepted_however_weak_sorted_or_stored(seed):
    generator = np.random.default_rng(seed)
    classes, strength = int(generator.choice([2, 10, 100])), float(generator.choice([0.7, 2, 6]))
    labels = generator.integers(classes, size=4000)
    labels = np.sort(labels) if seed % 2 else labels
    logits = teacher_of(labels, strength, classes, seed)
    if classes > 2:
        logits[labels == 1, 1] -= 99  # One class is never recognised.
    logits = [logits, np.asfortranarray(logits), logits.astype(">f8"), logits[..., 0]][seed % 4]
    np.save("bank.npy", logits)
    rows = generator.integers(4000, size=9)
    np.testing.assert_array_equal(
        Bank(Path("bank.npy"), labelled(labels, classes)).read(rows), np.atleast_3d(logits)[rows]
    )


def test_the_verdict_is_cached_until_the_file_changes_and_the_scan_can_be_turned_off():
    dataset = labelled(DATA["y_train"])
    np.save("bank.npy", np.load(REFERENCE / "bank.npy"))
    fingerprint = Bank(Path("bank.npy"), dataset).fingerprint
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(Bank, "_scan")
        assert Bank(Path("bank.npy"), dataset).fingerprint == fingerprint
    np.save("bank.npy", np.load("bank.npy")[::-1])
    assert Bank(Path("bank.npy"), dataset, scan=False).count == 5
    with refused("other images"):
        Bank(Path("bank.npy"), dataset)
