PYTHON ?= python3
VENV ?= .venv
# The release that development uses; the package itself takes any from 2.6. Another: make test TORCH=torch==2.6.0
TORCH ?= torch==2.13.0
DEEPSPEED ?= deepspeed==0.20.4

# Tests that need no extra, and take a few minutes in all.
CORE_TESTS ?= tests/frozen tests/manifest tests/tensors tests/cli tests/check \
	$(addprefix tests/catalog/test_, retention.py rewind.py one_writer.py links.py) \
	$(addprefix tests/checkpoint/test_, damage.py round_trips.py single_path.py switching.py tensors.py) \
	$(addprefix tests/distributed/test_, differences.py rank_indexes.py replicated.py) \
	$(addprefix tests/foreign/test_, dcp.py npz.py pickles.py safetensors.py torch_files.py) \
	$(addprefix tests/loader/test_, epochs.py exactness.py interface.py loops.py) \
	$(addprefix tests/state/test_, modules.py optimizers.py schedulers.py unsaved.py values.py) \
	$(addprefix tests/tools/test_, convert.py diff.py inspect.py verify.py) \
	$(addprefix tests/training/test_, cadence.py resuming.py saving.py signals.py) \
	tests/storage/test_paths.py tests/weights/test_matching.py

BIN := $(VENV)/bin
# Compiling every module of every package would take longer than the rest of the installation.
INSTALL := -m pip install --quiet --disable-pip-version-check --no-compile
PIP := $(BIN)/python $(INSTALL)

.PHONY: demo test quick lint docs installs oldest newest core-tests bench gpu fuzz torture
.PHONY: s3-server deepspeed oldest-transformers always

demo: $(VENV)/.core
	$(BIN)/python demo/kill_and_resume.py $(ARGS)

# The tests start thousands of processes, and each would compile torchkeep again if it could not keep bytecode.
unexport PYTHONDONTWRITEBYTECODE

# What comes before the tests runs side by side, since each step alone keeps at most one core busy.
test:
	$(MAKE) -j3 lint docs s3-server deepspeed oldest-transformers
	$(BIN)/pytest -n 2 --dist worksteal $(ARGS)

quick:
	$(MAKE) -j2 lint s3-server
	$(BIN)/pytest -n 2 --dist worksteal -m "not slow" $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Any warning fails the build, and a link to a page or a heading that does not exist is one.
docs: $(VENV)/.dev
	$(BIN)/sphinx-build --quiet --fail-on-warning --fresh-env --doctree-dir build/doctrees docs build/site
	@echo "The site is in build/site/index.html"

# A wheel, and a git URL, each go into a clean environment that then follows the README and the tutorial.
# The URL gives what is committed.
installs: | $(BIN)/python
	rm -rf build/installs
	$(BIN)/python -m pip wheel --quiet --disable-pip-version-check --no-deps --wheel-dir build/installs .
	set -e; for source in build/installs/*.whl "git+file://$(CURDIR)"; do \
		echo "Installing $$source"; \
		$(PYTHON) -m venv --clear build/installs/env; \
		build/installs/env/bin/python $(INSTALL) "$(TORCH)" "$$source"; \
		env -u PYTHONPATH build/installs/env/bin/python tests/transcripts.py README.md docs/tutorial.md; \
	done
	rm -rf build/installs/env

# The core tests at each end of what the package takes, in environments of their own. The oldest also has the oldest
# release of each dependency that pyproject.toml allows. On Linux, each downloads several gigabytes with its torch.
oldest: $(VENV)/python-3.10
	$(MAKE) core-tests PYTHON=$</bin/python VENV=$(VENV)/$@ TORCH=torch==2.6.0 \
		PINS="$$(sed -n 's/^dependencies = \[\(.*\)\]/\1/p' pyproject.toml | sed 's/>=/==/g; s/[",]//g')"

newest: $(VENV)/python-3.15
	$(MAKE) core-tests PYTHON=$</bin/python VENV=$(VENV)/$@ TORCH=torch==2.16.0

$(VENV)/python-%:
	micromamba create -q -y -p $(abspath $@) -c conda-forge python=$*

core-tests: $(VENV)/.core
	$(PIP) "pytest>=8.4" pytest-timeout hypothesis omegaconf safetensors $(PINS)
	$(BIN)/pytest -q -m "not slow" $(CORE_TESTS) $(ARGS)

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
