"""Suites that compare rates."""

import dataclasses
from pathlib import Path
from typing import Any

import framework
from framework import load_tensorflow

from ..records import make_record, write_shards
from . import inputs
from .options import Options
from .races import ours, pytorch, race, stock_keras
from .turns import WARM_UP_TURNS, Contender, in_own_process

FAST_RECIPE = Path(__file__).parents[2] / "experiments" / "cifar_fast.py"
# run_torch.py builds the same ones under these names.
NETWORKS = {
    "resnet20": {"name": "resnet"},
    "resnet56": {"name": "resnet", "depth": 56},
    "resnet8x4": {"name": "resnet", "depth": 8, "width": 4, "stem_width": 32},
    "resnet32x4": {"name": "resnet", "depth": 32, "width": 4, "stem_width": 32},
    "wrn_16_4": {"name": "wide_resnet", "depth": 16, "width": 4},
    "vgg13": {"name": "vgg", "depth": 13},
    "vit": {"name": "vit"},
}


def headline(options: Options) -> None:
    """Each race is short, and the whole stays under ten minutes on two CPUs."""
    config = inputs.cifar_config(inputs.random_cifar(options.scratch / "cifar", test_examples=10))
    contenders = {"Keras loop": stock_keras(config, "loop", xla=False), "ours": ours(options, config)}
    contenders["Keras fit"] = stock_keras(config, "fit", xla=False, grouped=True)
    ratios = [(f"ResNet-20 / {rival}", "ours", rival, "1.25 or more") for rival in ("Keras loop", "Keras fit")]
    race(options, contenders, ratios)
    fast_recipe(options)
    if options.torch_python:
        training(dataclasses.replace(options, models=options.models or ["resnet20"]))


def training(options: Options) -> None:
    for name in options.models or [each for each in NETWORKS if each not in ("resnet56", "resnet32x4")]:
        _beside_pytorch(options, name, inference=False)


def bank(options: Options) -> None:
    for name in options.models or ["resnet32x4"]:
        _beside_pytorch(options, name, inference=True)


def _beside_pytorch(options: Options, name: str, inference: bool) -> None:
    if name in NETWORKS:
        size = 250 if inference else 128
        config = inputs.cifar_config(inputs.random_cifar(options.scratch / "cifar", 10), model=NETWORKS[name])
        spec = {"network": name, "size": 32}
    else:
        size, side = 16 if inference else 32, in_own_process(_side_of, name)
        examples = size * options.steps * (1 if inference else options.rounds + WARM_UP_TURNS + 1)
        dataset = inputs.random_npz(options.scratch / "images.npz", examples, (side, side, 3))
        config = inputs.cifar_config("", dataset=dataset, augmentation="none", model="pretrained", new_head=True)
        config, spec = config | {"init_from": f"hf://{name}"}, {"hub": name, "size": side}
    config |= {"batch_size": size, "eval_batch_size": size, "precision": "float32" if inference else options.precision}
    spec |= {"batch_size": size, "inference": inference, "precision": config["precision"]}
    contenders = {
        "PyTorch eager": pytorch(options, spec, compiled=False),
        "ours": ours(options, config, "bank" if inference else "run"),
        "PyTorch compiled": pytorch(options, spec, compiled=True),
        "PyTorch eager, channels first": pytorch(options, spec | {"channels_first": True}, compiled=False),
    }
    title = f"{'a bank from' if inference else 'training'} {name} in {config['precision']}"
    ratios = [(f"{title} / PyTorch eager", "ours", "PyTorch eager*", "")]
    race(options, contenders, [*ratios, (f"{title} / the faster PyTorch", "ours", "PyTorch*", "")])


def _side_of(name: str) -> int:
    return framework.load_stored(f"hf://{name}").model.input_shape[1]


def overheads(options: Options) -> None:
    config = inputs.cifar_config(inputs.random_cifar(options.scratch / "cifar", test_examples=10))
    distil = inputs.sparse_bank(options.scratch / "bank.npy", inputs.CIFAR_EXAMPLES, 10)
    accumulated = {"batch_size": 512, "micro_batch_size": 128}
    # Separate heats, so that all of a heat's processes fit in memory together.
    race(
        options,
        {
            "Keras loop, XLA": stock_keras(config, "loop", xla=True),
            "ours, xla=on": ours(options, config | {"xla": "on"}),
            "ours, xla=on, 4 x 128": ours(options, config | accumulated | {"xla": "on"}),
            "Keras loop, no oneDNN": stock_keras(config, "loop", onednn=False, xla=False),
            "Keras loop, oneDNN": stock_keras(config, "loop", xla=False),
            "ours": ours(options, config),
            "Keras fit": stock_keras(config, "fit", xla=False, grouped=False),
            "Keras fit, steps grouped": stock_keras(config, "fit", xla=False, grouped=True),
            "Keras fit, XLA": stock_keras(config, "fit", xla=True, grouped=False),
        },
        [
            ("ours / a stock Keras loop under XLA", "ours", "Keras loop, XLA", "2.0 or more"),
            ("ours / that loop without XLA or oneDNN", "ours", "Keras loop, no oneDNN", ""),
            ("ours / that loop with oneDNN", "ours", "Keras loop, oneDNN", "1.3 or more"),
            ("ours / Model.fit at its fastest", "ours", "Keras fit*", "1.25 or more"),
            ("time of xla=on / the Keras loop under XLA", "Keras loop, XLA", "ours, xla=on", "1.0 or less"),
            ("time of xla=on, four micro-batches / one", "ours, xla=on", "ours, xla=on, 4 x 128", "1.2 or less"),
        ],
    )
    race(
        options,
        {
            "ours, bare step": ours(options, config, "step"),
            "ours, 4 x 128": ours(options, config | accumulated),
            "ours": ours(options, config),
            "ours, two-view KD": ours(options, config | distil),
            "ours, SAM": ours(options, config | {"optimizer": "sam"}),
            "ours, 4 x 32": ours(options, config | {"micro_batch_size": 32}),
        },
        [
            ("ours / our bare step", "ours", "ours, bare step", "0.95 or more"),
            ("batch 512 as four micro-batches / batch 128", "ours, 4 x 128", "ours", "0.95 or more"),
            ("batch 128 as four micro-batches / as one", "ours, 4 x 32", "ours", ""),
            ("time of two-view KD / a plain step", "ours", "ours, two-view KD", "2.05 or less"),
            ("time of SAM / a plain step", "ours", "ours, SAM", "2.05 or less"),
        ],
    )


def methods(options: Options) -> None:
    config = inputs.cifar_config(inputs.random_cifar(options.scratch / "cifar", test_examples=10))
    contenders = {"plain": ours(options, config), "look_sam": ours(options, config | {"optimizer": "look_sam"})}
    ratios = [("time of look_sam at k = 5 / a plain step", "plain", "look_sam", "1.3 or less")]
    race(options, contenders, ratios, steps=5 * options.steps)

    distil = (
        config
        | inputs.sparse_bank(options.scratch / "bank.npy", inputs.CIFAR_EXAMPLES, 10)
        | {"views": 1, "loss": "kd"}
    )
    contenders = {name: ours(options, distil | {"optimizer": name}) for name in ("sgd", "dot")}
    race(options, contenders, [("time of dot / a plain step, both with kd", "sgd", "dot", "1.7 or less")])

    # With small images and a small network, the memory is most of the step.
    crd = {"batch_size": 64, "teacher": "ema", "model": {"name": "resnet", "depth": 8}}
    datasets = {rows: inputs.random_npz(options.scratch / f"{rows}.npz", rows) for rows in (50_000, 1_280_000)}
    # Many negatives miss the processor's cache more often in a long memory. Few show what else follows its length.
    for negatives in (64, 16_384):
        own = config | crd | {"loss": {"name": "crd", "negatives": negatives}}
        contenders = {
            f"crd, {n:,} rows": ours(options, own | {"dataset": each}, "step") for n, each in datasets.items()
        }
        few, many = contenders
        race(options, contenders, [(f"time at 1,280,000 rows / at 50,000, {negatives:,} negatives", few, many, "1.0")])


def fast_recipe(options: Options) -> None:
    config = framework.load_config(FAST_RECIPE).to_dict() | {"epochs": 1000, "replicas": 1}
    config["dataset"]["data_dir"] = inputs.random_cifar(options.scratch / "cifar", test_examples=10)
    direct = dataclasses.replace(ours(options, config), environment={"STILLHOUSE_WINOGRAD": "0"})
    contenders = {"direct convolutions": direct, "ours": ours(options, config)}
    ratio = ("experiments/cifar_fast.py / with direct convolutions", "ours", "direct convolutions", "1.7 or more")
    race(options, contenders, [ratio], steps=max(options.steps // 4, 1))


def replay(options: Options) -> None:
    config = inputs.cifar_config(inputs.random_cifar(options.scratch / "cifar", test_examples=10))
    # No epoch ends within a turn, and the store is small.
    config["train_examples"] = 128 * options.steps * (options.rounds + WARM_UP_TURNS + 1)
    in_own_process(save_model, config | {"model": {"name": "resnet", "depth": 56}}, options.scratch / "teacher.keras")
    teacher = {"sources": str(options.scratch / "teacher.keras"), "scan": False}
    contenders = {
        "replay": ours(options, config | {"loss": "kd", "teacher": teacher | {"name": "replay", "count": 1}}),
        "plain": ours(options, config),
        "online": ours(options, config | {"loss": "kd", "teacher": teacher | {"name": "online"}}),
    }
    ratios = [
        ("time of kd with ResNet-56 replayed / a plain step", "plain", "replay", "1.1 or less"),
        ("time of kd with ResNet-56 online / a plain step", "plain", "online", ""),
    ]
    race(options, contenders, ratios)


def save_model(config: dict[str, Any], path: Path) -> None:
    framework.Experiment(config).student.model.save(path)


def resnet18(options: Options) -> None:
    records = inputs.noise_records(256)
    write_shards(options.scratch / "shards", "train", [records] * 4)
    write_shards(options.scratch / "shards", "validation", [records[:1]])
    config = inputs.shards_config(options.scratch / "shards", 224, batch_size=32, model={"name": "resnet", "depth": 18})
    contenders = {"Keras loop": stock_keras(config, "loop", xla=False), "ours": ours(options, config)}
    ratios = [("ours / a stock Keras loop without XLA", "ours", "Keras loop", "")]
    if options.torch_python:
        spec = {"network": "resnet18", "size": 224, "batch_size": 32}
        contenders["PyTorch eager"] = pytorch(options, spec, compiled=False)
        ratios.append(("ours / PyTorch eager", "ours", "PyTorch eager", ""))
    race(options, contenders, ratios, steps=max(options.steps // 4, 1))


def jpeg(options: Options) -> None:
    images = inputs.jpegs_in(options.images or "")
    load_tensorflow()
    records = [make_record(images[number % len(images)], number % 10) for number in range(2000)]
    folder = options.scratch / "shards"
    write_shards(folder, "train", [records[:1000], records[1000:]])
    write_shards(folder, "validation", [records[:1]])
    spec = {"what": "records", "shards": sorted(map(str, folder.glob("train-*"))), "batch_size": 32}
    contenders = {
        "TFRecordDataset": Contender("run_keras", spec, 32),
        "ours": ours(options, inputs.shards_config(folder, 224, batch_size=32), "input"),
    }
    # Both fill their few batches of prefetch while they wait, so a turn must be many batches long.
    race(
        options, contenders, [("ours / TFRecordDataset", "ours", "TFRecordDataset", "0.9 or more")], 16 * options.steps
    )
