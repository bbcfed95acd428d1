PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt --editable
PYTEST := $(BIN)/pytest --numprocesses=$(or $(JOBS),auto) --maxprocesses=4 --dist=loadgroup

.PHONY: setup train test test-slow test-gpu lint format bench chaos pins

setup: .venv/.dev

# Each target installs what it needs, once: training starts without the test tools.
.venv/.core: pyproject.toml constraints.txt
	test -d .venv || $(PYTHON) -m venv .venv
	$(INSTALL) .
	@touch $@

.venv/.dev .venv/.bench: .venv/.%: .venv/.core
	$(INSTALL) ".[$*]"
	@touch $@

train: .venv/.core
	$(BIN)/python train.py $(ARGS)

test: setup
	$(PYTEST) -m "not slow and not gpu" $(ARGS)

test-slow: setup
	$(PYTEST) -m "slow and not gpu" $(ARGS)

test-gpu: setup
	$(PYTEST) -m gpu $(ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: setup
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

bench: .venv/.dev .venv/.bench
	$(BIN)/python benchmarks/run.py $(ARGS)

chaos: setup
	$(BIN)/python tests/chaos.py $(ARGS)

pins:
	{ head -n 1 constraints.txt; $(BIN)/pip freeze --exclude-editable | sed 's/+cpu$$//'; } > .pins
	mv .pins constraints.txt
