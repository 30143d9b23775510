PYTHON ?= python3
TORCH ?= torch
BIN := .venv/bin

# CUDA's libraries are installed where there is an NVIDIA driver. A card below compute capability 7.5, such as a V100
# or a P100, is "old", and needs an earlier cuDNN. GPU=yes, GPU=old or GPU=no overrules what is found.
OLD_CARDS := $(filter 5.% 6.% 7.0 7.2,$(shell nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null))
GPU := $(if $(OLD_CARDS),old,$(if $(wildcard /proc/driver/nvidia/version)$(shell command -v nvidia-smi),yes,no))
ifeq ($(GPU),yes)
EXTRAS := dev,gpu
INSTALLED := .venv/installed-gpu
else ifeq ($(GPU),old)
EXTRAS := dev,old-gpu
INSTALLED := .venv/installed-old-gpu
else ifeq ($(GPU),no)
EXTRAS := dev
INSTALLED := .venv/installed
else
$(error GPU is '$(GPU)', but must be yes, old or no)
endif

.PHONY: setup setup-torch run test test-slow test-gpu lint docs

setup: $(INSTALLED)

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable '.[$(EXTRAS)]'
	touch $@

# PyPI's torch would write its own cuDNN and NCCL over TensorFlow's, so it gets another environment.
setup-torch: setup
	$(BIN)/python -m tools.setup_torch --quiet '$(TORCH)'

run: setup
	$(BIN)/python -m framework.main --config=experiments/quickstart.py

test: setup
	$(BIN)/python -m pytest -q -n 2 --dist worksteal -m "not slow"

test-slow: setup
	$(BIN)/python -m pytest -q -n 2 --dist worksteal -m slow

test-gpu: setup
	$(BIN)/python -m tests.gpu

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: setup
	$(BIN)/python -m docs.generate
