"""Converts hub models, and holds each against its own library on photos. It needs the network and PyTorch.

    python -m tests.hub_models PHOTOS [OWNER/NAME ...]

PyTorch's side shares no code with the conversion. It crops and normalises the photos as the library does, and our model
gets the same crops as plain pixels, so the normalisation is compared too.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import framework
from framework import internal

MODELS = (
    "timm/resnet18.a1_in1k",
    "timm/resnet50.a1_in1k",
    "timm/mobilenetv2_100.ra_in1k",
    "timm/mobilenetv3_small_100.lamb_in1k",
    "timm/efficientnet_b0.ra_in1k",
    "timm/regnety_002.pycls_in1k",
    "timm/convnext_atto.d2_in1k",
    "timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k",
    "timm/deit_tiny_patch16_224.fb_in1k",
    "timm/swin_tiny_patch4_window7_224.ms_in1k",
    "microsoft/resnet-50",
    "microsoft/swin-tiny-patch4-window7-224",
    "google/vit-base-patch16-224",
    "facebook/dinov2-small",
)
LIMIT = 1e-3

IN_TORCH = """
import sys, numpy, torch
from PIL import Image
name, output, *files = sys.argv[1:]
photos = [Image.open(file).convert("RGB") for file in files]
torch.set_grad_enabled(False)
if name.startswith("timm/"):
    import timm
    model = timm.create_model(f"hf-hub:{name}", pretrained=True).eval()
    config = timm.data.resolve_model_data_config(model, use_test_size=True)
    pixels, images = (
        torch.stack(list(map(timm.data.create_transform(**config, normalize=each), photos))) for each in (False, True)
    )
    outputs = model(images)
else:
    import transformers
    processor = transformers.AutoImageProcessor.from_pretrained(name)
    pixels = processor(photos, do_rescale=False, do_normalize=False, return_tensors="pt").pixel_values
    images = processor(photos, return_tensors="pt").pixel_values
    if "dinov2" in name:
        outputs = transformers.AutoModel.from_pretrained(name)(images).pooler_output
    else:
        outputs = transformers.AutoModelForImageClassification.from_pretrained(name)(images).logits
numpy.savez(output, pixels=pixels.permute(0, 2, 3, 1).float().numpy(), outputs=outputs.numpy())
"""


def main(photos, *names):
    files, worst = sorted(map(str, internal.list_images(Path(photos)).images())), 0.0
    print(f"On {len(files)} photos:\n| model | size | crop | largest difference |\n|---|--:|--:|--:|")
    for name in names or MODELS:
        model = framework.load_network(f"hf://{name}")
        with tempfile.TemporaryDirectory() as scratch:
            words = [framework.torch_python(), "-c", IN_TORCH, name, f"{scratch}/theirs.npz", *files]
            subprocess.run(words, check=True, capture_output=True)
            theirs = dict(np.load(f"{scratch}/theirs.npz"))
        # No batch has one image, for which stock Keras is very slow with AVX2 only.
        found = [model.predict_on_batch(each) for each in np.array_split(theirs["pixels"], max(len(files) // 4, 1))]
        difference = np.abs(np.concatenate(found) - theirs["outputs"]).max()
        worst = max(worst, np.nan_to_num(difference, nan=np.inf))
        print(f"| `{name}` | {model.input_shape[1]} | {model.reading['crop']} | {difference:.1e} |", flush=True)
    return int(worst > LIMIT)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
