"""ONNX and LiteRT exports, in their real runtimes."""

import csv
import io
import os
import re
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
from PIL import Image

import framework
from framework import ArraySplit, Dataset, internal
from framework.pruning.cutting import with_channels
from framework.pruning.groups import Groups
from plugins.readers._runtimes import lite_rt, onnx_runtime, open_export
from tests.known_teachers import COLOURS, NAMES, arrays, draw, folders, nearest_colour, stored
from tests.plugins import test_graphs
from tests.support import ROOT, command, documented, put_file, refused, snapshot, spawned, tiny
from tools.exports.examples import Examples
from tools.exports.int8 import quantised
from tools.exports.networks import FORMATS, facts_of, in_float
from tools.reports.deployment import measure

both_formats = pytest.mark.parametrize("ending", FORMATS)
MODELS = {
    "linear": {},
    "resnet": {"depth": 8},
    "wide_resnet": {"depth": 10, "width": 1},
    "vgg": {"depth": 8},
    "mobilenet_v2": {},
    "airbench": {},
    "mlp": {"widths": [16], "dropout": 0.1, "max_norm": 1.0},
    "vit": {"depth": 1, "width": 16, "heads": 2, "distillation_token": True},
}


def exported(path, ending):
    stored = framework.load_stored(path)
    facts = facts_of(stored)
    return in_float(stored.model, facts, ending), facts


def assert_computes(network, model):
    run, generator = network.run(network.data), np.random.default_rng(0)
    for count in (1, 5):
        images = generator.uniform(0, 255, (count, *model.input_shape[1:])).astype(np.float32)
        np.testing.assert_allclose(run(images), model(images, training=False), rtol=1e-3, atol=1e-4)


def test_every_shipped_model_is_tried():
    assert set(MODELS) == documented("model") - {"pretrained", "keras", "in_memory"}


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_a_shipped_model_gives_the_logits_of_keras(name):
    generator = np.random.default_rng(0)
    split = ArraySplit(generator.integers(0, 256, (16, 32, 32, 3), np.uint8), np.arange(16) % 4)
    model = framework.Experiment(
        tiny(model={"name": name} | MODELS[name]), Dataset.from_arrays(split, split)
    ).student.model
    for variable in model.trainable_weights:  # A zero gamma would hide its whole block.
        variable.assign_add(generator.normal(0, 0.02, variable.shape))
    for ending in FORMATS:
        assert_computes(exported(stored(model), ending)[0], model)


@pytest.mark.slow
@both_formats
@pytest.mark.parametrize("name", ["oddities", "swin", "dinov2", "mobile"])
def test_a_converted_or_pruned_model_gives_them_too(name, ending):
    model = framework.load_network(test_graphs.stored(name))
    if name == "mobile":
        groups = Groups(model, (16, 16, 3))
        model = with_channels(groups, {key: np.arange(len(mask)) % 3 > 0 for key, mask in groups.whole().items()})
    assert_computes(exported(stored(model), ending)[0], model)


def operations(data, ending):
    if ending == ".onnx":
        return {node.op_type for node in onnx_runtime("onnx").load_from_string(data).graph.node}
    schema = lite_rt("schema_py_generated")
    names = {number: name for name, number in vars(schema.BuiltinOperator).items() if name.isupper()}
    return {names[code.builtinCode] for code in schema.ModelT.InitFromPackedBuf(data).operatorCodes}


@both_formats
def test_nothing_of_training_is_in_it(ending):
    layers = keras.layers
    noisy = [layers.RandomFlip(), layers.GaussianNoise(1), layers.Flatten(), layers.Dropout(0.5), layers.Dense(3)]
    network, _ = exported(stored(keras.Sequential([keras.Input((4, 4, 3)), *noisy])), ending)
    flattening = {"Reshape", "RESHAPE", "SHAPE", "STRIDED_SLICE", "PACK"}
    assert operations(network.data, ending) - flattening <= {"MatMul", "Gemm", "Add", "FULLY_CONNECTED"}


@both_formats
def test_an_operation_that_the_format_lacks_is_named(ending):
    pixels = keras.Input((4, 4, 3))
    outputs = keras.layers.Flatten()(keras.ops.erfinv(pixels / 300))
    with refused("has no operation", "Erfinv"):
        exported(stored(keras.Model(pixels, outputs)), ending)


@both_formats
def test_other_logits_than_those_of_keras_are_refused(ending, monkeypatch):
    runtime = FORMATS[ending].runtime
    monkeypatch.setattr(runtime, "__call__", lambda self, x, call=runtime.__call__: call(self, x) + (len(x) > 1))
    with refused("differ from Keras'"):
        exported(stored(nearest_colour()), ending)


@pytest.mark.parametrize(
    ("ending", "module"), [(".onnx", "tf2onnx.convert"), (".tflite", "ai_edge_litert.interpreter")]
)
def test_a_missing_extra_is_named(ending, module, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with refused(module.partition(".")[0], "pip install '.[export]'"):
        exported(stored(nearest_colour()), ending)


def test_onnx_runtime_reports_to_nobody(monkeypatch):
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "0")
    onnx_runtime()
    assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"


def examples_for(facts, **changes):
    experiment = framework.Experiment(tiny(dataset=arrays(), **changes))
    trained_on = experiment.dataset.train.checksums[experiment.rows.train]
    return Examples(experiment, framework.load_stored("teacher.keras").with_changes(trained_on=trained_on), facts)


@both_formats
def test_a_single_logit_becomes_two_and_mixed_precision_float32(ending):
    layers = [keras.layers.Flatten(), keras.layers.Dense(1, kernel_initializer="ones", dtype="mixed_bfloat16")]
    network, facts = exported(stored(keras.Sequential([keras.Input((1, 1, 3)), *layers]), names=["no", "yes"]), ending)
    assert network.run(network.data)(np.float32([[[[255, 1, 0.5]]]])).tolist() == [[0, 256.5]] and facts["outputs"] == 2


def test_frozen_weights_count_and_a_network_that_gives_no_logits_is_refused():
    model = nearest_colour()
    model.trainable = False
    assert exported(stored(model), ".onnx")[1]["parameters"] == 3 * 3 + 3 + 3 * 12 + 12
    with refused("12 outputs and 2 class names"):
        exported(stored(model, "named.keras", ["a", "b"]), ".onnx")
    network, facts = exported(stored(nearest_colour(scale=1 / 255)), ".onnx")
    with refused("near chance", "0 to 255"):
        quantised(network, examples_for(facts), max_drop=1)


@pytest.mark.slow
def test_the_table_matches_classes_and_refuses_a_network_that_has_seen_the_test_images():
    np.savez("data.npz", **dict(zip(("x_train", "y_train"), draw(192), strict=True)))
    for name, holdout in (("first", 64), ("second", 16)):
        framework.train(tiny(dataset={"name": "npz", "path": "data.npz"}, holdout=holdout, epochs=1), name)
    network, facts = exported("second", ".onnx")
    Path("second.onnx").write_bytes(network.with_facts(network.data, facts))
    for sources in (["first", "second.onnx"], ["first", "second/model.keras", "second.onnx"]):
        with refused(sources[1], "has trained on"):
            measure(sources, None, {}, 1)
    stored(nearest_colour(range(11, -1, -1), size=16), "other.keras", list(map(str, range(11, -1, -1))))
    run, file, other = measure(["second", "second.onnx", "other.keras"], None, {}, 1)
    assert run.accuracy == file.accuracy == framework.RunFolder(Path("second")).summary()["final"]["accuracy"]
    assert other.accuracy == 1


def with_an_outlier(padding):
    """One channel of the first layer is so large that in int8 the colours beside it round to nothing."""
    right, layers = nearest_colour().get_weights(), keras.layers
    body = [
        layers.Conv2D(4, 1),
        layers.ReLU(),
        layers.Conv2D(padding, 1),
        layers.ReLU(),
        layers.GlobalAveragePooling2D(),
    ]
    model = keras.Sequential([keras.Input((8, 8, 3)), *body, layers.Dense(12)])
    first, second = np.c_[np.eye(3), np.full(3, 1000)], np.eye(4, padding) * [[1], [1], [1], [0]]
    head = np.eye(padding, 3) @ right[2]
    model.set_weights([first[None, None], np.zeros(4), second[None, None], np.zeros(padding), head, right[3]])
    return model


@both_formats
def test_the_most_sensitive_layer_stays_in_float_and_no_test_image_is_read(ending, notes):
    network, facts = exported(stored(with_an_outlier(64)), ending)
    examples = examples_for(facts)
    test = np.load("data.npz")
    examples.dataset.test.read = None
    data, share = quantised(network, examples, max_drop=1)
    assert float(re.search(r"With 0 of 3 layers in float, .* error is ([\d.]+)%", notes())[1]) > 50
    assert 0 < share < 0.3 and operations(data, ending) & {"DequantizeLinear", "DEQUANTIZE"}
    logits = network.run(data)(test["x_test"].astype(np.float32))
    assert logits.dtype == np.float32 and (logits.argmax(1) == test["y_test"]).all()
    samples = examples.calibration, examples.choosing.images, examples.judging.images
    assert list(map(len, samples)) == [64] * 3 and len({each.tobytes() for own in samples for each in own}) == 192
    assert "Without unseen validation images" in notes()


@both_formats
def test_what_loses_too_much_is_refused_with_what_to_try(ending):
    model = keras.Sequential([keras.Input((8, 8, 3)), keras.layers.GlobalAveragePooling2D(), keras.layers.Dense(12)])
    kernel, bias = nearest_colour().get_weights()[2:]
    model.set_weights([kernel + 100, bias])  # The same for all classes, but it takes up all the bits.
    network, facts = exported(stored(model), ending)
    examples = examples_for(facts, holdout=48)
    with refused("on 48 validation images", "--max_drop is 1", "--int8_weights or in float"):
        quantised(network, examples, max_drop=1)
    assert quantised(network, examples, max_drop=100)[1] == 0


@pytest.mark.slow
def test_validation_images_that_the_network_has_trained_on_do_not_judge_it():
    framework.train(tiny(dataset=arrays(), epochs=1), "run")
    network = framework.load_stored("run")
    experiment = framework.Experiment(tiny(dataset=arrays(), holdout=48))
    assert not Examples(experiment, network, facts_of(network)).judging.are_unseen
    stored(nearest_colour())
    assert not Examples(experiment, framework.load_stored("teacher.keras"), facts_of(network)).judging.are_unseen
    framework.train(experiment, "other")
    assert Examples(experiment, framework.load_stored("other"), facts_of(network)).judging.are_unseen


def test_a_sample_that_is_too_small_to_decide_leaves_it_to_the_outputs(notes):
    network, facts = exported(stored(nearest_colour()), ".onnx")
    quantised(network, examples_for(facts, holdout=48), max_drop=1)
    assert "a drop of 0.00 ± 5.94 points" in notes() and "too few to decide" in notes()


@both_formats
def test_int8_weights_make_the_file_much_smaller_and_keep_the_classes(ending):
    small, wide = nearest_colour(features=256), keras.layers.Dense(256, kernel_initializer="identity")
    model = keras.Model(small.input, small.layers[-1](wide(small.get_layer("pool").output)))
    network, facts = exported(stored(model), ending)
    data, share = quantised(network, examples_for(facts), max_drop=1, weights_only=True)
    test = np.load("data.npz")
    assert share == 0 and len(data) < len(network.data) / 2.5
    assert (network.run(data)(test["x_test"].astype(np.float32)).argmax(1) == test["y_test"]).all()


def test_a_kernel_that_a_layer_captures_as_a_constant_reaches_onnx():
    layers = [keras.layers.Normalization(mean=[1, 2, 3], variance=[4, 5, 6]), keras.layers.Flatten()]
    model = keras.Sequential(
        [keras.Input((4, 4, 3)), keras.layers.Rescaling([1, 2, 3]), *layers, keras.layers.Dense(3)]
    )
    assert_computes(exported(stored(model), ".onnx")[0], model)


@pytest.fixture
def run():
    schedule = {"name": "constant", "learning_rate": 0}
    config = tiny(dataset=folders(size=16), model="pretrained", schedule=schedule, epochs=1)
    return framework.train(config | {"init_from": stored(nearest_colour(size=16, features=256), names=NAMES)}, "run")


@pytest.mark.slow
@both_formats
def test_the_manuals_path_from_a_run_to_a_classified_photo(run, ending):
    file = f"student{ending}"
    command("--workdir=run", f"--output={file}", "--int8", module="tools.export")
    # Its borders, which the crop leaves out, have another class's colour.
    photo = np.full((90, 300, 3), COLOURS[0], np.uint8)
    photo[5:-5, 110:190] = COLOURS[7]
    Image.fromarray(photo).save("photo.jpg")
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "export.md").read_text(), re.DOTALL)
    lines = (
        blocks[0] if ending == ".onnx" else re.sub(r"(?s)session = .*?argmax\(\)\]\n", lambda _: blocks[2], blocks[0])
    )
    script = "import sys; sys.modules.update(framework=None, tensorflow=None)\n" + lines
    variables = os.environ | {"ORT_DISABLE_TELEMETRY": "1"}
    assert subprocess.check_output([sys.executable, "-c", script], env=variables, text=True) == f"{NAMES[7]}\n"

    ((_, chances),) = framework.Predictor(file).probabilities([Path("photo.jpg")])
    ((_, in_keras),) = framework.Predictor("run").probabilities([Path("photo.jpg")])
    np.testing.assert_allclose(chances, in_keras, atol=0.1)
    scored = {"dataset": {"name": "image_folder", "data_dir": "images"}, "model": "pretrained", "init_from": file}
    assert framework.evaluate(scored)["accuracy"] == run["final"]["accuracy"] == 1

    stored(nearest_colour(range(1, 13), size=8), "wrong.keras", sorted(NAMES))
    rows = command("run", "wrong.keras", file, "--format=csv", module="tools.report").stdout
    whole, wrong, small = csv.DictReader(io.StringIO(rows))
    assert [each["Accuracy"] for each in (whole, small)] == ["100.00"] * 2 and float(wrong["Accuracy"]) < 30
    assert int(small["MACs"]) == run["macs"] and int(small["Parameters"]) == run["parameters"]
    assert float(small["Size, MB"]) == pytest.approx(Path(file).stat().st_size / 1e6, rel=0.01)
    assert (whole["Precision"], small["Precision"][:4]) == ("float32", "int8")
    assert small["Threads"] == "1" and float(small["Latency, ms"]) > 0
    page = Path("student.html").read_text()
    assert open_export(Path(file)).name in page and internal.describe_processor()["name"] in page
    assert "1 thread" in page and page.count("<circle") == 3


@pytest.mark.slow
def test_a_failed_export_says_why_in_one_line_and_leaves_the_earlier_one(run):
    command("--workdir=run", "--output=out/a.onnx", module="tools.export")
    before, again = snapshot("out"), ("--output=out/a.onnx", "--overwrite")
    put_file("hidden/onnxruntime/__init__.py", "raise ImportError('gone')")
    full = {"status": 1, "prefix": ["prlimit", "--fsize=3000"], "PYTHONDONTWRITEBYTECODE": "1"}
    for flags, options, cause in [
        (["--int8", *again], full, "cannot write"),
        (again, {"status": 2, "PYTHONPATH": f"hidden:{ROOT}"}, "'.[export]'"),
        (["--output=out/a.h5"], {"status": 2}, ".tflite"),
        (["--output=out/b", "--int8"], {"status": 2}, ".tflite"),
    ]:
        said = spawned("--workdir=run", *flags, module="tools.export", **options).stderr
        assert cause in said.splitlines()[-1] and "Traceback" not in said and snapshot("out") == before
