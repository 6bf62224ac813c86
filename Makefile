# Every target first installs what it needs into .venv, at the versions in requirements.lock.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/uv pip install --python $(BIN)/python --constraints requirements.lock

# uv installs no bytecode. If Python may not write it either, each import of torch takes ten seconds.
unexport PYTHONDONTWRITEBYTECODE

# torch is several gigabytes, so `make run` installs it only where there is a GPU to use it.
RUN_NEEDS = $(shell nvidia-smi -L >/dev/null 2>&1 && echo gpu || echo core)

# The newest supported Triton. It is installed beside the oldest, which requirements.lock pins.
NEWEST_TRITON := 3.9.0
NEWEST_TRITON_DIR := $(abspath $(VENV))/triton-$(NEWEST_TRITON)

ENGINES := vllm==0.35.0 sglang==1.0.1
ENGINE_SOURCES_DIR := $(abspath $(VENV))/engines

# One thread to each of two workers. A file's tests stay together, since they share fixtures.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadfile

.PHONY: run test engine-sources test-slow test-newest-triton lint lock clean

run: $(VENV)/.$(RUN_NEEDS)
	$(BIN)/python examples/tour.py out/tour

test: $(VENV)/.dev
	$(PYTEST) -m "not slow" $(ARGS)

test-slow: $(VENV)/.dev
	$(PYTEST) -m slow $(ARGS)

# The kernels' tests and the tuner's compilation. It cross-compiles for Hopper alone.
test-newest-triton: $(VENV)/.dev $(NEWEST_TRITON_DIR)
	PYTHONPATH=$(NEWEST_TRITON_DIR) $(PYTEST) tests/kernels tests/tuner/test_compiling.py \
		tests/training/test_backward.py tests/training/test_cross_compile.py \
		-k "not (sm_80 or sm_100 or gfx942)" $(ARGS)

# The engines' Python sources and tables, which some tests read: ENGINE_SOURCES names the folder.
engine-sources: $(ENGINE_SOURCES_DIR)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/hadolint docker/*.Dockerfile

# The pins of torch and Triton are the oldest supported, so that the tests cover them.
lock: $(BIN)/uv
	printf 'torch==2.11.0\ntriton==3.6.0\nfastapi<0.137\n' | $(BIN)/uv pip compile pyproject.toml \
		--all-extras --universal --python-version 3.11 --constraints - $(ARGS) \
		--no-header --no-annotate --quiet --output-file requirements.lock

clean:
	rm -rf $(VENV) out

$(BIN)/uv:
	@$(PYTHON) -c 'import sys; sys.exit("moetune needs Python 3.11 or newer: make PYTHON=python3.11" if sys.version_info < (3, 11) else 0)'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet "$$(grep '^uv==' requirements.lock)"

$(NEWEST_TRITON_DIR): | $(BIN)/uv
	$(BIN)/uv pip install --python $(BIN)/python --no-deps --target $@.partial triton==$(NEWEST_TRITON)
	mv $@.partial $@

$(ENGINE_SOURCES_DIR): | $(BIN)/uv
	$(BIN)/python -m pip download --quiet --no-deps --only-binary=:all: --python-version 3.12 \
		--platform manylinux_2_28_x86_64 --platform manylinux_2_34_x86_64 --dest $@.partial $(ENGINES)
	for wheel in $@.partial/*.whl; do unzip -qo $$wheel '*.py' '*.json' -d $@.partial && rm $$wheel; done
	$(BIN)/uv pip install --python $(BIN)/python --no-deps --target $@.partial/imports \
		-r tests/integrations/vllm/vllm-imports.txt
	mv $@.partial $@

$(VENV)/.core: pyproject.toml requirements.lock | $(BIN)/uv
	$(INSTALL) --editable .
	@touch $@

$(VENV)/.gpu $(VENV)/.dev: $(VENV)/.%: pyproject.toml requirements.lock | $(BIN)/uv
	$(INSTALL) --editable '.[$*]'
	@touch $@
