PYTHON ?= python3
BIN := .venv/bin

.PHONY: setup run test lint sums

setup: .venv/installed

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@

run: setup
	$(BIN)/python -m framework.main --config=experiments/quickstart.py

test: setup
	$(BIN)/python -m pytest -q -n 2 --dist worksteal

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	sha256sum --quiet --check plugins/SHA256SUMS

# Declares the plugins as they stand to be the shipped ones, whose source is no part of a run's identity.
sums:
	find plugins -name '*.py' | LC_ALL=C sort | xargs sha256sum > plugins/SHA256SUMS
