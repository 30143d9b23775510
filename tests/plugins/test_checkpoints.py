"""Checkpoints as people save them. The files of torch.save are from tests/torch_models.py."""

import shutil
import subprocess
from pathlib import Path

import keras
import numpy as np
import pytest

import framework
from framework import InputError
from plugins.readers._checkpoints import read_checkpoint
from tests.plugins.test_pytorch_weights import OPTIONS, assert_is, state, written
from tests.support import REFERENCE, ROOT, command, environment, mutations, refused
from tests.torch_weights import images

FILES = REFERENCE / "pytorch"
RIGHT = state()
WRONG = {key: array + 1 for key, array in RIGHT.items()}
BODY = {key: array for key, array in RIGHT.items() if not key.startswith("fc.")}


def under(prefix, arrays):
    """A slash stands for the nesting of a pickled dict."""
    return {prefix + key: array for key, array in arrays.items()}


def loaded(arrays, **options):
    return framework.load_network(written(arrays), options=OPTIONS | options)


@pytest.mark.parametrize("file", ["training.pth", "training_old.pth"])
def test_tensors_are_read_and_nothing_beside_them_is_run(file):
    table = np.arange(24, dtype=np.float32).reshape(4, 6)
    expected = {"view": table[1:, ::2].T, "half": table[0], "brain": table[1], "count": np.array(7)}
    np.testing.assert_equal(read_checkpoint(FILES / file), under("net/", expected))
    assert b"touch" in (FILES / file).read_bytes() and not Path("ran").exists()


def test_a_pickled_module_gives_its_state_dict():
    arrays = read_checkpoint(FILES / "whole.pth")
    norm = ("weight", "bias", "running_mean", "running_var", "num_batches_tracked")
    assert list(arrays) == ["0.weight", "0.bias", *(f"2.{name}" for name in norm)]
    assert arrays["0.weight"].tolist() == [[3, 3]]


@pytest.mark.parametrize("file", ["training.pth", "training_old.pth", "whole.pth"])
def test_a_damaged_file_is_read_or_refused_but_never_crashes(file):
    refusals = 0
    for data in mutations((FILES / file).read_bytes(), seed=0, count=200):
        Path("damaged.pth").write_bytes(data)
        try:
            read_checkpoint(Path("damaged.pth"))
        except InputError:
            refusals += 1
    assert refusals > 80 and not Path("ran").exists()


@pytest.mark.parametrize("name", ["a.pt", "a.th", "best.pth.tar", "last.ckpt", "pytorch_model.bin", "A.PTH"])
def test_every_usual_ending_is_read(name):
    with refused("do not tell its network", "net/view", "--architecture"):
        framework.load_network(shutil.copy(FILES / "training.pth", name), options=OPTIONS)


@pytest.mark.parametrize("file", ["training.pth", "training_old.pth"])
@pytest.mark.parametrize("name", ["a.weights", "a.pkl"])
def test_another_ending_is_named_as_the_cause(file, name):
    with refused(name, ".pth"):
        framework.load_network(shutil.copy(FILES / file, name), options=OPTIONS)


@pytest.mark.parametrize("prefix", ["model_state_dict/", "net/module.", "_orig_mod.", "state_dict/model.backbone."])
def test_any_prefix_and_wrapping_key(prefix):
    scores = {"best_accuracy": np.ones((), np.float32), "losses": np.ones(3, np.float32)} if "/" in prefix else {}
    assert_is(loaded(under(prefix, RIGHT) | scores), "resnet14")


@pytest.mark.parametrize(
    ("raw", "averaged"),
    [("state_dict/", "state_dict_ema/"), ("model/", "ema/module."), ("", "model_ema."), ("net/", "swa_state/")],
)
def test_averaged_weights_are_taken_and_that_is_said(raw, averaged, notes):
    arrays = under(raw, WRONG) | under(averaged, RIGHT)
    assert_is(loaded(arrays), "resnet14")
    assert "The averaged ones" in notes()
    if raw:
        np.testing.assert_equal(loaded(arrays, prefix=raw[:-1]).get_layer("fc").bias.numpy(), WRONG["fc.bias"])


def test_mmengine_keeps_the_averaged_weights_where_others_keep_the_raw():
    swapped = under("state_dict/", RIGHT) | under("ema_state_dict/module.", WRONG)
    assert_is(loaded(swapped | {"ema_state_dict/steps": np.array(5)}), "resnet14")


def test_what_could_be_either_of_two_networks_is_never_guessed():
    small_stem = state("torchvision_basic") | {"conv1.weight": state("torchvision_basic")["conv1.weight"][..., :3, :3]}
    one = np.ones((5, 5), np.float32)
    cases = {
        "--prefix": under("student/", RIGHT) | under("teacher/", WRONG),
        "head.weight beside": under("backbone.", BODY) | {"head.weight": one},
        "may be its head": under("backbone/", BODY) | {"head/weight": one},
        "averaged weights": under("model/", RIGHT) | {"ema/shadow_params/0": one},
        "head of several layers": BODY | {"fc.0.weight": RIGHT["fc.weight"], "fc.2.weight": one},
        "max pool": {key: np.ascontiguousarray(array) for key, array in small_stem.items()},
    }
    for cause, arrays in cases.items():
        with refused(cause):
            loaded(arrays)


def test_a_head_behind_dropout_and_no_head():
    assert_is(loaded(BODY | {f"fc.1.{name}": RIGHT[f"fc.{name}"] for name in ("weight", "bias")}), "resnet14")
    headless = loaded(BODY)
    assert not framework.StoredNetwork.of(headless).has_head
    logits = headless(images(32)) @ RIGHT["fc.weight"].T + RIGHT["fc.bias"]
    np.testing.assert_allclose(logits, loaded(RIGHT)(images(32)), atol=1e-5)


def in_torch(script):
    if subprocess.run([framework.torch_python(), "-c", "import timm, transformers"], capture_output=True).returncode:
        pytest.skip("it needs `make setup-torch`")
    subprocess.run([framework.torch_python(), "-c", script], check=True, env=environment())


SAVING = """
import numpy, timm, torch, torchvision, transformers
from tests.torch_models import *
pixels = numpy.random.RandomState(0).randint(0, 256, (2, 32, 32, 3))
images, outputs = torch.tensor((pixels / 255 - MEAN) / DEVIATION).float().permute(0, 3, 1, 2), {}
models = {
    "own": seeded(lambda: Mobile(7)),
    "timm": seeded(lambda: timm.create_model("test_efficientnet", num_classes=7)),
    "torchvision": torchvision.models.mobilenet_v3_small(),
}
models["torchvision"].classifier = nn.Linear(576, 7)
models["torchvision"].eval()
for name, model in models.items():
    raw = {key: value * 0 for key, value in model.state_dict().items()}
    torch.save({"model": raw, "model_ema": torch.nn.DataParallel(model).state_dict()}, f"{name}.pth.tar")
    outputs[name] = model(images).detach().numpy()
torch.save(models["own"], "whole_old.pth", _use_new_zipfile_serialization=False)
torch.save(models["own"].state_dict(), "bare.pth")
config = transformers.ViTConfig(hidden_size=8, num_hidden_layers=1, num_attention_heads=2, intermediate_size=8,
    image_size=32, patch_size=8, id2label={0: "cat", 1: "dog"})
model = seeded(lambda: transformers.ViTForImageClassification(config))
model.save_pretrained("vit")
transformers.ViTImageProcessor(size=32, image_mean=MEAN, image_std=DEVIATION).save_pretrained("vit")
numpy.savez("expected.npz", pixels=pixels, vit=model(images).logits.detach().numpy(), **outputs)
"""


@pytest.mark.slow
def test_conversions_by_graph_with_pytorch():
    in_torch(SAVING)
    np.testing.assert_equal(read_checkpoint(Path("whole_old.pth")), read_checkpoint(Path("bare.pth")))
    expected, own = np.load("expected.npz"), f"{ROOT}/tests/torch_models.py:Mobile"
    flags = ["--mean=0.5,0.4,0.3", "--deviation=0.2,0.25,0.3", "--image_size=32", f"--architecture={own}"]
    assert "The averaged ones" in command("own.pth.tar", "--output=own.keras", *flags, module="tools.convert").stderr
    models = {"own": keras.saving.load_model("own.keras"), "vit": framework.load_network("vit/config.json")}
    for library, name in (("timm", "test_efficientnet"), ("torchvision", "mobilenet_v3_small")):
        options = OPTIONS | {"image_size": 32, "architecture": f"{library}:{name}"}
        models[library] = framework.load_network(f"{library}.pth.tar", options=options)
    for name, model in models.items():
        np.testing.assert_allclose(model(expected["pixels"]), expected[name], rtol=1e-3, atol=1e-4)
    assert models["vit"].class_names == ("cat", "dog") and models["vit"].reading["crop"] == "whole"
    with refused("does not fit timm:resnet18"):
        framework.load_network("own.pth.tar", options=OPTIONS | {"architecture": "timm:resnet18", "prefix": "model/"})


CHOICES = """
import sys, timm, torch, torchvision, transformers
from tests.torch_models import *
sys.path.append(f"{FOLDER.parents[2]}/plugins/readers")
from _in_torch import definitions, hub
from _in_torch.errors import RefusalError

def loaded(model, architecture):
    state = {key: value.numpy() for key, value in model.state_dict().items()}
    network = definitions.from_checkpoint(state, architecture, None, MEAN, DEVIATION, 0, None)
    images = torch.randn(2, 3, 64, 64)
    assert torch.equal(network.module.eval()(images), model.eval()(images))
    return network

for name, head in [("mobilenet_v2", nn.Sequential(nn.Linear(1280, 3))), ("efficientnet_b1", nn.Identity())]:
    model = torchvision.models.get_model(name)
    model.classifier = head
    network = loaded(model, f"torchvision:{name}")
assert network.is_headless and network.size == (240, 240)
Path("mine.py").write_text('''
import argparse, timm, torch
argparse.ArgumentParser().parse_args()
def body(): return timm.create_model("mobilenetv3_small_050", num_classes=0)
def normed(): return torch.nn.Sequential(body(), torch.nn.utils.weight_norm(torch.nn.Linear(1024, 3)))
''')
import mine
assert loaded(mine.body(), "mine.py:body").is_headless and not loaded(mine.normed(), "mine.py:normed").is_headless

shape = dict(hidden_size=8, num_hidden_layers=1, num_attention_heads=2, intermediate_size=8, image_size=32)
model, images = transformers.IJepaModel(transformers.IJepaConfig(**shape)).eval(), torch.randn(2, 3, 32, 32)
vector = hub._OneOutput(model, False, False, [0, 1, 2], False)(images)
assert torch.equal(vector, model(images).last_hidden_state.mean(1))
Path("config.json").write_text(json.dumps({"model_type": "vit", "architectures": ["MyClassifier"]}))
try:
    hub.from_folder(".", [], [], [])
    sys.exit("a class from a repository was taken for a ViT")
except RefusalError as error:
    assert "MyClassifier" in str(error)
"""


@pytest.mark.slow
def test_heads_as_users_change_them_and_models_without_a_class_token():
    in_torch(CHOICES)
