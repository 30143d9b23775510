"""Both guarantees, for every released loss and optimizer, through whole runs."""

import keras
import numpy as np
import pytest

import framework
from tests.support import (
    config_flag,
    documented,
    finish,
    group,
    logged,
    saved,
    small,
    start,
    tf_configs,
    without_timing,
)

ON_STAGE1, IN_GROUPS = {"feature": "stage1"}, {"group_size": 4}
LOSSES = {
    **{name: {} for name in ("cross_entropy", "multi_view_kd", "kd", "dkd", "mutual")},
    "dist": IN_GROUPS,
    "attention_transfer": {"features": ["stage1"]},
    "fitnet": ON_STAGE1 | {"hint_weight": 1.0},
    "review_kd": {"features": ["stage1"], "warmup_epochs": 1},
    "crd": ON_STAGE1 | {"negatives": 16, "size": 8, "temperature": 0.5},
    "rkd": ON_STAGE1 | IN_GROUPS,
    "pkt": ON_STAGE1 | IN_GROUPS,
    "similarity": ON_STAGE1 | IN_GROUPS | {"similarity_weight": 30},
    "mlkd": IN_GROUPS | {"standardise": True},
    "deit": {},
    "sum": {"first": "kd", "second": {"name": "fitnet", "hint_weight": 1.0, "adapter": "linear"} | ON_STAGE1},
}
OPTIMIZERS = {
    **{name: {} for name in ("sgd", "nesterov", "scheduled_momentum", "adamw", "sam", "asam", "gsam")},
    "look_sam": {"k": 2},
    "muon": {"base": "look_sam"},
    "swa": {"start": 0.3, "period_epochs": 0.5, "base": "sam"},
    "schedule_free": {},
    "dot": {},
    "groups": {"rates": ["dense=2"], "decays": ["gamma=0"]},
}
STATE = ("model", "loss", "loss_statistics", "optimizer", "optimizer_statistics", "teacher", "memory")


@pytest.fixture(scope="module")
def online(tmp_path_factory):
    keras.utils.set_random_seed(1)
    pixels = keras.Input((6, 6, 3))
    x = keras.layers.Conv2D(5, 3, padding="same", name="stage1")(keras.layers.Rescaling(1 / 64, -2)(pixels))
    path = tmp_path_factory.mktemp("teacher") / "teacher.keras"
    keras.Model(pixels, keras.layers.Dense(10)(keras.layers.Flatten()(x))).save(path)
    return {"name": "online", "sources": [str(path)], "scan": False}  # It is untrained.


def section(table, name):
    return {"name": name} | table[name]


def run(**changes):
    """Two epochs of three steps, so that every example's memory is read again. Each step has four micro-batches."""
    schedule = {"name": "cosine", "learning_rate": 0.01}
    return small(train_examples=48, micro_batch_size=4, clip_norm=5, schedule=schedule) | changes


def everything_with_state(**changes):
    inner = {"name": "sum", "first": "mutual", "second": section(LOSSES, "review_kd")}
    loss = {"name": "sum", "first": section(LOSSES, "crd"), "second": inner}
    return (
        run(loss=loss, teacher={"name": "ema", "decay": 0.5}, optimizer=section(OPTIMIZERS, "look_sam"), views=2)
        | changes
    )


def assert_close(workdir, other, tolerance=1e-5):
    np.testing.assert_allclose(
        group(saved(workdir), *STATE), group(saved(other), *STATE), atol=tolerance, rtol=tolerance
    )
    assert logged(workdir) == pytest.approx(logged(other), abs=tolerance, rel=tolerance)


def assert_both_guarantees(config, tolerance=1e-5):
    framework.train(config, "whole")
    framework.train(config, "stopped", stop_at_step=3)
    first = saved("stopped", step=0)
    framework.train(config, "stopped")
    np.testing.assert_equal(saved("stopped"), saved("whole"))
    assert without_timing("stopped") == without_timing("whole")
    for name in {key.partition("/")[0] for key in first} & set(STATE):
        assert not np.array_equal(group(first, name), group(saved("whole"), name)), f"the {name} never changed"
    framework.train(config | {"replicas": 2}, "two")
    assert set(logged("two", key="replicas")) == {2}
    assert_close("two", "whole", tolerance)


def test_the_tables_are_complete():
    assert set(LOSSES) == documented("loss") and set(OPTIMIZERS) == documented("optimizer")


# Each loss with another optimizer, until both lists are used up.
@pytest.mark.parametrize(
    ("loss", "optimizer"),
    [
        pytest.param(*pair, marks=[pytest.mark.slow] * (pair[0] != "multi_view_kd"))
        for pair in zip(LOSSES, [*OPTIMIZERS] * 2, strict=False)
    ],
)
def test_two_replicas_equal_one_and_a_stop_loses_nothing(online, loss, optimizer):
    assert len(OPTIMIZERS) <= len(LOSSES) <= 2 * len(OPTIMIZERS)
    methods = {"loss": section(LOSSES, loss), "optimizer": section(OPTIMIZERS, optimizer), "teacher": online}
    assert_both_guarantees(run(**methods, views=1 + (loss == "mlkd")))


@pytest.mark.slow
@pytest.mark.parametrize("loss", sorted(LOSSES.keys() - {"cross_entropy"}))
def test_every_loss_learns_from_unlabelled_rows_under_dot_and_a_mix(online, loss):
    config = run(loss=section(LOSSES, loss), teacher=online, optimizer="dot", mix="mixup", views=2, labels_per_class=1)
    framework.train(config, "one", stop_at_step=2)
    assert 0 < np.mean(logged("one", key="labelled_share")) < 0.5
    buffers = [array for name, array in saved("one").items() if name.startswith("optimizer/")]
    assert buffers[0].any() and buffers[1].any() and not np.allclose(buffers[0], buffers[1])


@pytest.mark.slow
@pytest.mark.parametrize("changes", [{}, {"xla": "on"}], ids=str)
def test_unlabelled_rows_repeats_views_parts_and_averages_together(online, changes):
    strong = {"name": "crop_flip", "padding": 1, "cutout": 2}
    views = {"name": "per_view", "first": {"name": "crop_flip", "padding": 1}, "others": strong}
    methods = {
        "labels_per_class": 2,
        "label_noise": 0.2,
        "sampler": {"name": "balanced", "labelled_share": 0.5},
        "views": 2,
        "augmentation": {"name": "per_role", "student": views, "teacher": "none"},
        "mix": "cutmix",
        "loss": {"name": "sum", "first": "multi_view_kd", "second": section(LOSSES, "crd")},
        "optimizer": {"name": "swa", "start": 0.3, "base": {"name": "look_sam", "k": 2, "base": "dot"}},
    }
    assert_both_guarantees(run(**methods, teacher=online, **changes))


@pytest.mark.slow
def test_the_vision_transformer(online):
    vit = {"name": "vit", "patch": 3, "width": 8, "depth": 2, "heads": 2, "distillation_token": True, "drop_path": 0.3}
    assert_both_guarantees(run(model=vit, loss="deit", teacher=online, optimizer="dot"))


@pytest.mark.slow
@pytest.mark.parametrize("changes", [{"optimizer": "sam"}, {"xla": "on"}], ids=str)
def test_the_methods_with_state(changes):
    assert_both_guarantees(everything_with_state(**changes))
    if "xla" in changes:
        framework.train(everything_with_state(), "plain")
        assert_close("whole", "plain", 1e-4)


@pytest.mark.slow
def test_the_parts_of_the_fast_recipe():
    augmentation = {"name": "crop_flip", "padding": 1, "alternate": True}
    assert_both_guarantees(run(model={"name": "airbench", "widths": [4]}, optimizer="muon", augmentation=augmentation))


@pytest.mark.slow
def test_the_methods_with_state_in_float16():
    """float16 amplifies the rounding of a sum without a bound. Two micro-batches have one sum in either order."""
    assert_both_guarantees(everything_with_state(precision="float16", micro_batch_size=8), tolerance=0)
    assert 0 < sum(logged("whole", key="skipped")) < 6


@pytest.mark.slow
def test_the_first_update_in_float16_is_split_as_exactly_as_in_float32():
    config = everything_with_state(precision="float16")
    for workdir, replicas in (("one", 1), ("two", 2)):
        framework.train(config | {"replicas": replicas}, workdir, stop_at_step=2)
        assert logged(workdir, key="skipped") == [1, 0]
    assert_close("two", "one")


@pytest.mark.slow
def test_the_methods_with_state_on_two_workers():
    config = everything_with_state(evaluators=["calibration", "agreement"])
    flags = config_flag(config), "--workdir=run"
    for extra in (["--stop_at_step=2"], []):
        for process in [start(*flags, *extra, TF_CONFIG=each) for each in tf_configs(2)]:
            finish(process)
    framework.train(config, "alone")
    assert_close("run", "alone")
    for key in ("ece", "teacher_kl", "second.first.peer_loss"):
        assert logged("run", "eval", key) == pytest.approx(logged("alone", "eval", key), abs=1e-5)
