PYTHON ?= python3
VENV ?= .venv
# The release that development uses; the package itself takes any from 2.6. Another: make test TORCH=torch==2.6.0
TORCH ?= torch==2.13.0
DEEPSPEED ?= deepspeed==0.20.4

BIN := $(VENV)/bin
# Compiling every module of every package would take longer than the rest of the installation.
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check --no-compile

.PHONY: demo test quick lint bench gpu fuzz torture s3-server deepspeed oldest-transformers always

demo: $(VENV)/.core
	$(BIN)/python demo/kill_and_resume.py $(ARGS)

# The tests start thousands of processes, and each would compile torchkeep again if it could not keep bytecode.
unexport PYTHONDONTWRITEBYTECODE

test: lint s3-server deepspeed oldest-transformers
	$(BIN)/pytest -n 2 --dist worksteal $(ARGS)

quick: lint s3-server
	$(BIN)/pytest -n 2 --dist worksteal -m "not slow" $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.dev s3-server deepspeed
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

# It has a folder of its own, since Accelerate and Lightning would import it in every test if they could see it.
# Its other requirements come with the development set-up. Without it, its tests and its benchmark are skipped.
deepspeed: $(VENV)/.dev
	@if [ "$$(cat $(VENV)/deepspeed/.installed 2>/dev/null)" != "$(DEEPSPEED)" ]; then \
		echo "Installing $(DEEPSPEED)" && rm -rf $(VENV)/deepspeed && DS_ACCELERATOR=cpu DS_BUILD_OPS=0 \
		$(PIP) --no-deps --target $(VENV)/deepspeed "$(DEEPSPEED)" einops hjson msgpack ninja py-cpuinfo \
		&& DS_ACCELERATOR=cpu PYTHONPATH=$(VENV)/deepspeed $(BIN)/python -c "import deepspeed" \
		&& echo "$(DEEPSPEED)" > $(VENV)/deepspeed/.installed \
		|| { rm -rf $(VENV)/deepspeed; echo "DeepSpeed does not install here: its tests will be skipped."; }; \
	fi

# One test runs others again with this folder first on the path.
oldest-transformers: $(VENV)/.dev
	@[ -d $(VENV)/$@ ] || $(PIP) --no-deps --target $(VENV)/$@ \
		transformers==5.3.0 "huggingface_hub<2" "kernels<0.11" "tokenizers<=0.23.0" httpcore httpx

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
