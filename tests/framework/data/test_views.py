"""Views that differ from each other, and between the student and the teacher."""

from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

import framework
from framework import Experiment
from tests.known_teachers import NAMES, arrays, distilling, folders, nearest_colour, stored
from tests.support import BANK, DATA, encoded, logged, put_file, refused, tiny

RESNET = {"name": "resnet", "depth": 8, "width": 0.25}


def first_share(config):
    (share,) = Experiment(config).batches.at(0)
    return share.images[0].numpy(), share.teacher_images[0].numpy()


def fine_photos(size=32):
    """Noise, of which a smaller view loses most."""
    for number, pixels in enumerate(np.random.default_rng(0).integers(0, 256, (20, size, size, 3), np.uint8)):
        put_file(f"photos/{'train' if number < 16 else 'val'}/{number % 2}/{number}.png", encoded(pixels))
    return {"name": "image_folder", "data_dir": "photos", "image_size": 8}


def test_each_view_has_its_own_augmentation_and_draws():
    views = {
        "name": "per_view",
        "first": "none",
        "others": {"name": "crop_flip", "padding": 0, "brightness": 0.5, "flip": False},
    }
    images = first_share(tiny(views=3, augmentation=views, shuffle=False))[0].reshape(16, 3, -1)
    np.testing.assert_array_equal(images[:, 0], DATA["x_train"][:16].reshape(16, -1))
    factors = images[:, 1:].mean(-1) / images[:, :1].mean(-1)
    assert len(np.unique(factors.round(5))) == 32
    assert min(np.corrcoef(*own)[0, 1:].min() for own in zip(images[:, 0], images[:, 1:], strict=True)) > 0.9


def test_the_teacher_sees_the_same_crop_and_blend_without_the_students_cutout():
    weak = {"name": "crop_flip", "padding": 2}
    config = tiny(loss="kd", teacher="ema", mix="mixup")
    own, theirs = first_share(
        config | {"augmentation": {"name": "per_role", "student": weak | {"cutout": 2}, "teacher": weak}}
    )
    np.testing.assert_array_equal(theirs, first_share(config | {"augmentation": weak})[0])
    assert 0.7 < np.mean(own == theirs) < 0.99


@pytest.mark.parametrize("augmentation", ["inception_crop", "crop_flip"])
def test_the_teachers_view_is_cut_from_the_original(augmentation):
    config = distilling(fine_photos(64), stored(nearest_colour(range(2), size=32)), scan=False)
    config |= {"augmentation": augmentation}
    own, theirs = first_share(config | {"teacher_size": 32})
    np.testing.assert_array_equal(theirs, first_share(config | {"dataset": config["dataset"] | {"image_size": 32}})[0])
    shrunk = [Image.fromarray(each[..., 0]).resize((8, 8), Image.BILINEAR) for each in theirs]
    np.testing.assert_allclose(own[..., 0], shrunk, atol=1e-2)
    assert theirs.std() > 2 * own.std()


def test_an_image_of_the_datasets_size_stays_whole_at_any_other():
    config = tiny(dataset=fine_photos(8), model=RESNET, train_size=16, shuffle=False)
    original = Image.open(min(Path("photos/train/0").iterdir())).convert("RGB").getchannel(0).convert("F")
    np.testing.assert_allclose(first_share(config)[0][0, ..., 0], original.resize((16, 16), Image.BILINEAR), atol=1e-2)


@pytest.mark.slow
@pytest.mark.parametrize("data", [arrays, folders])
def test_the_student_trains_at_one_size_and_is_evaluated_and_exported_at_another(data):
    hint = {"name": "fitnet", "feature": "stage1", "hint_weight": 1e-4}
    config = distilling(data(), stored(nearest_colour(size=12), names=NAMES if data is folders else None)) | {
        "model": RESNET,
        "evaluators": ["agreement"],
    }
    config |= {"loss": {"name": "sum", "first": "mutual", "second": hint}, "train_size": 6, "teacher_size": 12}
    experiment = Experiment(config)
    assert experiment.student.feature_shape("stage1") == (6, 6, 4)
    assert [each.shape[1:] for each in first_share(config)] == [(6, 6, 3), (12, 12, 3)]
    summary = framework.train(experiment, "run")
    assert summary["final"]["teacher_accuracy"] == 1 and framework.load_network("run").input_shape == (None, 8, 8, 3)
    assert summary["macs"] == Experiment(config | {"train_size": 0}).student.count_macs((8, 8, 3))
    assert framework.evaluate(config, "run")["loss"] == pytest.approx(logged("run", "eval")[-1], abs=1e-5)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"train_size": 4}, "train_size=4"),
        ({"teacher_size": 12, "loss": "kd", "teacher": BANK}, "teacher_size"),
        ({"teacher_size": 12, "loss": "kd", "teacher": "ema"}, "teacher_size"),
        (
            {"augmentation": {"name": "per_role", "student": "none", "teacher": "none"}, "loss": "kd", "teacher": BANK},
            "stored logits",
        ),
        ({"augmentation": {"name": "per_view", "first": "none", "others": "none"}}, "views=2"),
        ({"augmentation": {"name": "per_role", "student": "inception_crop"}}, "augmentation.teacher.name is not set"),
        (
            {
                "augmentation": {
                    "name": "per_view",
                    "first": {"name": "per_role", "student": "none", "teacher": "none"},
                    "others": "none",
                },
                "views": 2,
            },
            "within per_view",
        ),
        ({"model": RESNET, "train_size": 4, "loss": {"name": "mutual", "peer": "linear"}}, "train_size=4"),
        ({"loss": "mlkd", "teacher": BANK}, "mlkd needs a weak and a strong view"),
    ],
)
def test_what_cannot_work_together_is_refused(changes, cause):
    with refused(cause):
        framework.check(tiny(**changes))


@pytest.mark.parametrize("augmentation", ["inception_crop", "crop_flip"])
def test_an_image_file_is_decoded_in_one_place(augmentation, monkeypatch):
    calls, decode = [], tf.io.decode_and_crop_jpeg
    monkeypatch.setattr(tf.io, "decode_and_crop_jpeg", lambda *given: calls.append(given) or decode(*given))
    first_share(tiny(dataset=fine_photos(), augmentation=augmentation))
    assert len(calls) == 1


def test_the_teacher_sees_the_crop_of_each_view_and_a_weak_view_alternates():
    weak = {"name": "crop_flip", "padding": 2}
    roles = {"name": "per_role", "student": {"name": "per_view", "first": weak, "others": weak}, "teacher": weak}
    np.testing.assert_array_equal(*first_share(tiny(loss="kd", teacher="ema", views=2, augmentation=roles)))
    flipping = {"name": "per_view", "first": weak | {"padding": 0, "alternate": True}, "others": "none"}
    batches = Experiment(tiny(views=2, augmentation=flipping, shuffle=False)).batches
    first, second = (batches.at(step)[0].images[0, ::2].numpy() for step in (0, 4))
    np.testing.assert_array_equal(first, second[:, :, ::-1])


def test_the_training_size_does_not_lower_the_teachers_score():
    teacher = framework.Experiment(tiny()).student
    teacher.assign({name: np.random.default_rng(0).normal(size=each.shape) for name, each in teacher.arrays().items()})
    config = distilling(tiny()["dataset"], stored(teacher.model), scan=False) | {
        "model": RESNET,
        "evaluators": ["agreement"],
    }
    plain, smaller = (
        each.evaluate(each.student.arrays()) for each in map(Experiment, (config, config | {"train_size": 3}))
    )
    assert smaller["teacher_kl"] == pytest.approx(plain["teacher_kl"])
