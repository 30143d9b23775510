PYTHON ?= python3
BIN := .venv/bin

# CUDA's libraries are installed where there is an NVIDIA driver. GPU=yes or GPU=no overrules that.
GPU := $(if $(wildcard /proc/driver/nvidia/version)$(shell command -v nvidia-smi),yes,no)
ifeq ($(GPU),yes)
EXTRAS := dev,gpu
INSTALLED := .venv/installed-gpu
else ifeq ($(GPU),no)
EXTRAS := dev
INSTALLED := .venv/installed
else
$(error GPU is '$(GPU)', but must be yes or no)
endif

.PHONY: setup run test test-slow test-gpu lint docs

setup: $(INSTALLED)

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable '.[$(EXTRAS)]'
	touch $@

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
