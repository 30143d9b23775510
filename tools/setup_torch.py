"""Installs PyTorch, timm and transformers in an environment of their own, where conversions find them.

python -m tools.setup_torch [ARGUMENTS OF PIP ...]

The arguments may pin a version, as torch==2.13.0 does, or name the index of a build without CUDA.
"""

import subprocess
import sys
import venv

from framework.internal import torch_environment

# timm imports torchvision, which must be chosen together with its torch. SigLIP's tokenizer needs the last two.
PACKAGES = ("torch>=2.6", "torchvision", "timm", "transformers>=5", "numpy", "sentencepiece", "protobuf")


def main(arguments: list[str]) -> int:
    if {"-h", "--help"} & set(arguments):
        print(__doc__)
        return 0
    folder = torch_environment()
    print(f"Installing {', '.join(PACKAGES)} in {folder}.", flush=True)
    try:
        venv.create(folder, symlinks=True, with_pip=True)
    except (OSError, subprocess.CalledProcessError) as error:
        print(f"error: cannot make {folder} ({error}).", file=sys.stderr)
        return 2
    return subprocess.call([folder / "bin" / "python", "-I", "-m", "pip", "install", *PACKAGES, *arguments])


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
