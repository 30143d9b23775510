"""experiments/cifar100_benchmark.py"""

import numpy as np
import pytest

import framework
from framework import ArraySplit, Dataset
from framework.internal import config_from_flags
from tests.support import refused
from tools.sweeps.arms import list_arms

FILE = "experiments/cifar100_benchmark.py"


def arms(pair):
    return {
        name: config_from_flags(f"{FILE}:{pair}", flags)
        for name, flags in list_arms(f"{FILE}:{pair}", [], [], {}).items()
    }


def test_an_arm_has_its_pairs_settings_and_none_of_another_losss():
    small, mobile = arms("resnet56,resnet20"), arms("vgg13,mobilenet_v2")
    assert {name: config["loss"].get("ce_weight", 1) for name, config in small.items()} == dict.fromkeys(small, 1) | {
        "kd": 0.1
    }
    assert [each["dkd"]["loss"]["beta"] for each in (small, mobile)] == [2, 6]
    assert [each["kd"]["schedule"]["learning_rate"] for each in (small, mobile)] == [0.05, 0.01]
    assert mobile["review_kd"] == config_from_flags(f"{FILE}:vgg13,mobilenet_v2,review_kd", {})
    assert small["cross_entropy"] == config_from_flags(f"{FILE}:resnet20", {})
    for variant, cause in (("resnet57", "resnet56"), ("resnet20,resnet56", "no pair"), ("vgg13,vgg8,ofd", "no loss")):
        with refused(cause):
            framework.load_config(f"{FILE}:{variant}")


@pytest.mark.slow
@pytest.mark.parametrize("pair", ["wrn_40_2,wrn_16_2", "vgg13,mobilenet_v2"])
def test_the_losses_find_their_features(pair):
    split = ArraySplit(np.zeros((64, 32, 32, 3), np.uint8), np.arange(64) % 2)
    dataset, teacher = Dataset.from_arrays(split, split), pair.partition(",")[0]
    framework.Experiment(framework.load_config(f"{FILE}:{teacher}"), dataset).student.model.save("teacher.keras")
    configs = arms(pair)
    first = framework.Experiment(configs["kd"] | {"teacher": {"name": "online", "sources": "teacher.keras"}}, dataset)
    for name in ("fitnet", "attention_transfer", "similarity", "review_kd"):
        experiment = first.replace(loss=configs[name]["loss"])
        experiment._student, experiment._ordered_teacher = first._student, first._ordered_teacher
        assert experiment.method.objective.loss.teacher_features
