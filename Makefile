PYTHON ?= python3
VENV ?= .venv
# The release that development uses; the package itself takes any from 2.6. Another: make test TORCH=torch==2.6.0
TORCH ?= torch==2.13.0

BIN := $(VENV)/bin
# Compiling every module of every package would take longer than the rest of the installation.
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check --no-compile

.PHONY: demo test quick lint bench gpu fuzz torture s3-server always

demo: $(VENV)/.core
	$(BIN)/python demo/kill_and_resume.py $(ARGS)

# The tests start thousands of processes, and each would compile torchkeep again if it could not keep bytecode.
unexport PYTHONDONTWRITEBYTECODE

test: lint s3-server
	$(BIN)/pytest -n 2 --dist worksteal $(ARGS)

quick: lint s3-server
	$(BIN)/pytest -n 2 --dist worksteal -m "not slow" $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.dev s3-server
	$(BIN)/python -m benchmarks $(ARGS)

# It needs nothing of the development set-up but pytest, and safetensors as a peer.
gpu: $(VENV)/.core
	$(PIP) pytest safetensors
	$(BIN)/python -m tests.gpu
	$(BIN)/python -m benchmarks gpu --rounds 7

fuzz: $(VENV)/.dev
	$(BIN)/python -m tests.fuzzing $(ARGS)

torture: $(VENV)/.dev
	$(BIN)/python -m tests.torture --histories 10000 --kills 1000 $(ARGS)

# Without it, the S3 tests and benchmark use moto's imitation.
s3-server: | $(BIN)/python
	@if [ -x $(VENV)/s3/bin/weed ]; then :; \
	elif command -v micromamba >/dev/null; then \
		echo "Installing SeaweedFS" && micromamba create -q -y -p $(abspath $(VENV))/s3 -c conda-forge seaweedfs; \
	else echo "No micromamba to install SeaweedFS with: moto's server stands in for S3."; fi

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# This file holds the requirement last installed, so that a different TORCH installs again.
$(VENV)/.torch: always | $(BIN)/python
	@if [ "$$(cat $@ 2>/dev/null)" != "$(TORCH)" ]; then \
		echo "Installing $(TORCH)" && $(PIP) "$(TORCH)" && echo "$(TORCH)" > $@; \
	fi

$(VENV)/.core: pyproject.toml $(VENV)/.torch
	$(PIP) -e .
	@touch $@

$(VENV)/.dev: pyproject.toml $(VENV)/.torch
	$(PIP) -e ".[dev]"
	@touch $(VENV)/.core $@
