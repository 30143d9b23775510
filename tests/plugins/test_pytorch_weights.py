"""Reading PyTorch's weights, and building its students. No test here needs PyTorch."""

import hashlib
import http.server
import json
import subprocess
import sys
import threading
from pathlib import Path

import keras
import numpy as np
import pytest
import safetensors.numpy
import tensorflow as tf

import framework
from framework import ArraySplit, Dataset
from tests.support import REFERENCE, command, environment, put_file, refused, tiny
from tests.torch_weights import DEVIATION, MEAN, families, images, state_dict

FAMILIES = families()
OPTIONS = {"mean": MEAN, "deviation": DEVIATION}
FLAGS = ["--mean=0.5,0.4,0.3", "--deviation=0.2,0.25,0.3"]


def state(family="resnet14"):
    return state_dict(FAMILIES[family]["modules"])


def written(arrays, path="net.safetensors"):
    safetensors.numpy.save_file(arrays, path)
    return path


def blank(size=32, classes=5):
    split = ArraySplit(np.zeros((1, size, size, 3), np.uint8), [0])
    return Dataset.from_arrays(split, split, [str(label) for label in range(classes)])


def assert_is(model, family):
    np.testing.assert_allclose(model(images(FAMILIES[family]["size"])), FAMILIES[family]["logits"], atol=1e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_computes_what_pytorch_does(family):
    expected = FAMILIES[family]
    model = framework.load_network(written(state(family)), options=OPTIONS | {"image_size": expected["size"]})
    network = framework.Network(model)
    arrays = [tf.constant(array) for array in network.arrays().values()]
    forward = network(arrays, tf.constant(images(expected["size"])), features=list(expected["features"]))
    np.testing.assert_allclose(forward.logits, expected["logits"], atol=1e-4)
    means = {name: float(np.mean(feature)) for name, feature in forward.features.items()}
    assert means == pytest.approx(expected["features"], abs=1e-4)
    assert network.parameters == expected["parameters"]
    assert all(getattr(keras.layers, type(layer).__name__) is type(layer) for layer in model.layers)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "model"),
    [
        ("resnet14", {"name": "resnet", "depth": 14}),
        ("resnet8x4", {"name": "resnet", "depth": 8, "width": 4, "stem_width": 32, "style": "pytorch"}),
        ("akamaster", {"name": "resnet", "depth": 14}),
        ("wrn_16_2", {"name": "wide_resnet", "depth": 16, "width": 2}),
        ("vgg11_bn", {"name": "vgg", "depth": 11}),
        ("mobilenet_v2", {"name": "mobilenet_v2"}),
        ("cifar_bottleneck", {"name": "pretrained"}),
    ],
)
def test_our_students_can_be_the_pytorch_ones(family, model):
    framework.load_network(written(state(family)), options=OPTIONS).save("net.keras")
    student = framework.Experiment(tiny(model=model, init_from="net.keras"), blank()).student
    assert_is(student.model, family)
    assert student.parameters == FAMILIES[family]["parameters"]


def test_weights_never_go_into_a_network_that_pads_otherwise():
    framework.load_network(written(state()), options=OPTIONS).save("net.keras")
    with refused("pads", "model.style"):
        model = {"name": "resnet", "depth": 14, "style": "ekg"}
        _ = framework.Experiment(tiny(model=model, init_from="net.keras"), blank()).student


def test_students_start_as_pytorchs_do():
    def weights(**model):
        return framework.Experiment(tiny(model=model), blank(classes=100)).student.weights()

    resnet = weights(name="resnet", depth=8, style="pytorch")
    wide = weights(name="wide_resnet", depth=10, width=1, style="pytorch")
    for uniform in (resnet["fc/kernel"], resnet["fc/bias"], wide["fc/kernel"]):
        assert 0.11 < np.abs(uniform).max() <= 64**-0.5 and uniform.std() == pytest.approx(192**-0.5, rel=0.15)
    assert not wide["fc/bias"].any()
    assert all((array == 1).all() for name, array in resnet.items() if name.endswith("gamma"))
    depthwise = weights(name="mobilenet_v2")["block6.0_depthwise_conv/kernel"]
    assert depthwise.std() == pytest.approx((2 / 9 / 480) ** 0.5, rel=0.05)


def test_the_normalisation_is_never_guessed():
    with refused("net.safetensors", "tools.convert", "--mean"):
        framework.load_network(written(state()))
    with refused("scale of 0 to 1"):
        framework.load_network("net.safetensors", options={"mean": (125, 123, 114), "deviation": (63, 62, 67)})
    with refused("3 channel(s)", "1 value(s)"):
        framework.load_network("net.safetensors", options={"mean": [0.5], "deviation": [0.5]})


def test_what_is_not_exactly_a_known_family_is_refused():
    whole, one = state(), np.ones(4, np.float32)
    cases = {
        "cls_token": {"cls_token": one},
        "layer1.0.se.fc1.weight": whole | {"layer1.0.se.fc1.weight": one},
        "layer2.0.bn1.running_var": {key: value for key, value in whole.items() if key != "layer2.0.bn1.running_var"},
        "layer1.0.conv2.weight has the shape": whole | {"layer1.0.conv2.weight": np.ones((16, 4, 3, 3), np.float32)},
        "shortcuts have no weights": {key: value for key, value in whole.items() if "downsample" not in key},
        "quantised": whole | {"fc.weight": whole["fc.weight"].astype(np.int8)},
    }
    for cause, arrays in cases.items():
        with refused(cause, "first keys", "--architecture"):
            framework.load_network(written(arrays), options=OPTIONS)
    Path("cut.safetensors").write_bytes(Path("net.safetensors").read_bytes()[:-9])
    with refused("truncated"):
        framework.load_network("cut.safetensors", options=OPTIONS)


@pytest.mark.parametrize("dtype", [np.float16, tf.bfloat16.as_numpy_dtype])
def test_sixteen_bit_weights(dtype):
    arrays = {f"module.{key}": value.astype(dtype) for key, value in state().items()}
    model = framework.load_network(written(arrays), options=OPTIONS)
    np.testing.assert_equal(model.get_layer("fc").kernel.numpy(), arrays["module.fc.weight"].astype(np.float32).T)


def test_what_is_missing_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "safetensors", None)
    Path("a.safetensors").touch()
    with refused("safetensors", "pip install '.[hub]'"):
        framework.load_network("a.safetensors", options=OPTIONS)
    put_file("hidden/torch.py", "raise ModuleNotFoundError('No module named torch')")
    monkeypatch.setenv("PYTHONPATH", "hidden", prepend=":")
    for python in (sys.executable, "absent/python"):
        monkeypatch.setenv("STILLHOUSE_TORCH_PYTHON", python)
        with refused(python, "tools.setup_torch"):
            framework.load_network(REFERENCE / "pytorch" / "whole.pth", options=OPTIONS | {"architecture": "timm:a"})


@pytest.mark.slow
def test_the_command_writes_a_file_that_needs_only_keras():
    Path("names.txt").write_text("a\nb\nc\nd\ne\n")
    arguments = [written(state("akamaster")), "--output=t.keras", *FLAGS, "--class_names=names.txt"]
    command(*arguments, module="tools.convert")
    assert_is(keras.saving.load_model("t.keras"), "akamaster")
    assert framework.load_network("t.keras").class_names == tuple("abcde")
    assert "--overwrite" in command(*arguments, module="tools.convert", status=2).stderr


@pytest.fixture
def hub():
    """A server of timm/plain and timm/blurred. It yields the variables that point a process to it."""
    own = {"mean": MEAN, "std": DEVIATION, "input_size": [3, 48, 48], "test_input_size": [3, 80, 80]}
    config = {"architecture": "resnet12", "pretrained_cfg": own, "label_names": list("edcba")}
    files = {
        "/timm/plain/resolve/main/config.json": json.dumps(config).encode(),
        "/timm/plain/resolve/main/model.safetensors": safetensors.numpy.save(state("torchvision_basic")),
        "/timm/blurred/resolve/main/config.json": json.dumps(config | {"architecture": "resnetblur18"}).encode(),
    }
    files["/timm/blurred/resolve/main/model.safetensors"] = files["/timm/plain/resolve/main/model.safetensors"]

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.body = files.get(self.path.replace("a" * 40, "main"), b"")
            self.send_response(200 if self.body else 404)
            self.send_header("X-Repo-Commit", "a" * 40)
            self.send_header("ETag", hashlib.sha256(self.body).hexdigest())
            self.send_header("Content-Length", str(len(self.body)))
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(self.body)

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(Path("hub").absolute()),
            "HF_HUB_OFFLINE": "0",
            "STILLHOUSE_TORCH_PYTHON": "absent/python",
            "no_proxy": "127.0.0.1",
        }
        server.shutdown()


HUB_USER = """
import json, sys
sys.modules["torch"] = None
import numpy as np, framework
from tests.torch_weights import images

split = framework.ArraySplit(images(64), [0, 1])
dataset = framework.Dataset.from_arrays(split, split, list("abcde"))
config = {"dataset": "digits", "model": "pretrained", "init_from": "hf://timm/plain", "batch_size": 2, "loss": "kd"}
config = framework.resolve_config(config, {"teacher.name": "online", "teacher.sources": "hf://timm/plain"})
errors = []
try:
    framework.check(framework.Experiment(config, dataset))
except framework.InputError as error:
    errors.append(str(error))
experiment = framework.Experiment(json.loads(json.dumps(config, default=str)), dataset)
taught = experiment.teacher.predict(experiment.teacher.weights, images(64)[:, None], None, ()).logits
for name in ("hf://timm/blurred", "hf://timm/absent", "hf://timm"):
    try:
        framework.load_network(name)
    except framework.InputError as error:
        errors.append(str(error))
started = experiment.student.model(images(64))
sizes = [framework.load_network("hf://timm/plain", options={"nearest_to": n}).input_shape[1] for n in (0, 32, 64, 96)]
assert sizes == [80, 48, 64, 80], sizes
print(json.dumps([started.numpy().tolist(), taught.numpy()[:, 0, :, 0].tolist(), errors]))
"""


@pytest.mark.slow
def test_a_hub_model_brings_its_normalisation_and_names_and_needs_no_pytorch(hub):
    done = subprocess.run([sys.executable, "-c", HUB_USER], env=environment(**hub), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    student, teacher, (checked, blurred, absent, malformed) = json.loads(done.stdout)
    for logits in (student, teacher):
        np.testing.assert_allclose(logits, np.array(FAMILIES["torchvision_basic"]["logits"])[:, ::-1], atol=1e-4)
    assert "a check downloads nothing" in checked
    assert "tools.setup_torch" in blurred, "its names fit a plain ResNet too, so only its graph can tell"
    assert "Check the name" in absent and "Write it like" in malformed
