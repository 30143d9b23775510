"""Views that differ from each other, and between the student and the teacher."""

from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

import framework
from framework import Augmentation, Experiment, register
from framework.nets.resizing import resizer
from plugins.augmentations.crop_flip import crop_flip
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
    expected = np.floor(np.asarray(original.resize((16, 16), Image.BILINEAR)) + 0.5)
    np.testing.assert_array_equal(first_share(config)[0][0, ..., 0], expected)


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


def noise_arrays(dtype):
    images, labels = np.random.default_rng(0).integers(0, 256, (20, 8, 8, 3)).astype(dtype), np.arange(20) % 2
    np.savez("noise.npz", x_train=images[:16], y_train=labels[:16], x_test=images[16:], y_test=labels[16:])
    return {"name": "npz", "path": "noise.npz"}


JITTER = {"name": "crop_flip", "padding": 1, "contrast": 0.4}
SHIPPED = [
    {"augmentation": "none"},
    {"augmentation": JITTER | {"cutout": 2, "pad_with": "zeros"}, "mix": "cutmix"},
    {"augmentation": {"name": "inception_crop", "randaugment_operations": 1}, "mix": "mixup"},
    {"augmentation": {"name": "per_view", "first": "none", "others": JITTER}, "views": 2},
    {"augmentation": {"name": "per_view", "first": JITTER, "others": "inception_crop"}, "views": 2},
    {"augmentation": JITTER, "train_size": 5, "model": RESNET},
]


@pytest.mark.slow
@pytest.mark.parametrize("changes", SHIPPED)
def test_shipped_views_of_8_bit_images_are_bytes_near_the_views_of_floats(changes):
    exact, rounded = (first_share(tiny(dataset=noise_arrays(each), **changes))[0] for each in (np.float32, np.uint8))
    assert (exact.dtype, rounded.dtype) == (np.float32, np.uint8)
    assert np.median(np.abs(rounded - exact)) < 0.5 and abs(np.mean(rounded - exact)) < 0.1
    assert first_share(tiny(dataset=fine_photos(), **changes))[0].dtype == np.uint8


@pytest.mark.slow
@pytest.mark.parametrize("changes", [{}, {"mix": "mixup"}, {"mix": "cutmix"}, {"train_size": 5, "model": RESNET}])
def test_a_users_augmentation_is_neither_rounded_nor_clipped_by_what_follows(changes):
    @register("augmentation")
    def wrapping(dataset, plan):
        inner = crop_flip(dataset, plan, padding=1)

        def apply(images, draws):
            views = inner.apply(images, draws)
            assert views.dtype == tf.float32
            return inner.apply(2.01 * views - 300, draws)

        return Augmentation(apply)

    config = tiny(augmentation={"name": "per_view", "first": "none", "others": "wrapping"}, views=2, **changes)
    views, exact = (first_share(config | {"dataset": noise_arrays(each)})[0] for each in (np.uint8, np.float32))
    np.testing.assert_array_equal(views, exact)
    for each in (views, first_share(config | {"dataset": fine_photos(8)})[0]):
        assert each.min() < -100 and (each % 1).any()


def test_a_users_plugins_get_floats_and_may_return_bytes():
    @register("augmentation")
    def inverted():
        return Augmentation(lambda images, _: tf.cast(255.0 - images, tf.uint8))

    @register("mix")
    def thirds():
        return lambda images, partners, _: ((2 * images + partners) / 3, tf.fill([16], 2 / 3))

    config = tiny(dataset=fine_photos(), shuffle=False)
    views = first_share(config | {"augmentation": "inverted"})[0]
    np.testing.assert_array_equal(views, 255 - first_share(config)[0], strict=True)
    blends = first_share(config | {"augmentation": "inverted", "mix": "thirds"})[0]
    np.testing.assert_allclose(blends, (2.0 * views + np.roll(views, 1, 0)) / 3, atol=1e-4)


def test_the_centre_crop_is_rounded_for_training_but_not_for_evaluation():
    experiment = Experiment(tiny(dataset=fine_photos(), shuffle=False))
    evaluated = experiment.inference.images(experiment.dataset.train, np.arange(16)).numpy()
    assert (evaluated % 1).any()
    np.testing.assert_array_equal(experiment.batches.at(0)[0].images[0], np.floor(evaluated + 0.5))


@pytest.mark.parametrize("target", [(13, 17, 3), (45, 61, 3)])
def test_bytes_are_resized_as_pillow_resizes_them_in_any_batch(target):
    images = np.random.default_rng(0).integers(0, 256, (37, 31, 40, 3), np.uint8)
    resize = resizer(images.shape[1:], target, keep_bytes=True)
    resized = resize(tf.constant(images)).numpy()
    errors = resized.astype(int) - [Image.fromarray(each).resize(target[1::-1], Image.BILINEAR) for each in images]
    assert resized.dtype == np.uint8 and np.abs(errors).max() <= 1 and np.mean(errors != 0) < 0.01
    np.testing.assert_array_equal([resize(tf.constant(each[None]))[0] for each in images], resized)
    assert resizer(images.shape[1:], target)(tf.constant(images)).dtype == tf.float32
