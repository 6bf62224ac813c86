# Every target first installs what it needs into .venv, at the versions in requirements.lock.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/uv pip install --python $(BIN)/python --constraints requirements.lock

# torch is several gigabytes, so `make run` installs it only where there is a GPU to use it.
RUN_NEEDS = $(shell nvidia-smi -L >/dev/null 2>&1 && echo gpu || echo core)

.PHONY: run test lint lock clean

run: $(VENV)/.$(RUN_NEEDS)
	$(BIN)/python examples/tour.py out/tour

test: $(VENV)/.dev
	$(BIN)/pytest $(ARGS)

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

$(VENV)/.core: pyproject.toml requirements.lock | $(BIN)/uv
	$(INSTALL) --editable .
	@touch $@

$(VENV)/.gpu $(VENV)/.dev: $(VENV)/.%: pyproject.toml requirements.lock | $(BIN)/uv
	$(INSTALL) --editable '.[$*]'
	@touch $@
