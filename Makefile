PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/pytest --numprocesses=$(or $(JOBS),auto) --maxprocesses=4 --dist=loadgroup

.PHONY: setup train test test-slow zoo test-cuda test-gpu wheels lint format bench chaos pins

setup: .venv/.dev

# Install again if .venv no longer works, or if TORCH_INDEX is not the one that it remembers.
ifneq ($(shell $(BIN)/muster --help >/dev/null 2>&1 && echo works),works)
.PHONY: .venv/.core
endif
ifneq ($(filter-out $(shell cat .venv/.torch-index 2>/dev/null),$(TORCH_INDEX)),)
.PHONY: .venv/.core
endif

# Each target installs what it needs, once: training starts without the test tools.
.venv/.core: pyproject.toml constraints.txt
	@command -v "$(PYTHON)" >/dev/null || { echo "Error: there is no $(PYTHON). Add PYTHON=PATH \
	to the make command, with Python 3.11 or later; see docs/install.md." >&2; exit 1; }
	@"$(PYTHON)" tools/install.py
	@touch $@

.venv/.dev .venv/.bench: .venv/.%: .venv/.core
	@$(BIN)/python tools/install.py $*
	@touch $@

train: .venv/.core
	$(BIN)/python train.py $(ARGS)

test: setup
	$(PYTEST) -m "not slow" $(ARGS)

test-slow: setup
	$(PYTEST) -m slow $(ARGS)

zoo: setup
	$(BIN)/python tests/zoo/compare.py $(ARGS)

# torch's CUDA build, in an environment of its own, over libraries that do nothing.
.venv-cuda/.ready: pyproject.toml constraints.txt tests/cuda/null/rt.c tests/cuda/null/build.sh
	"$(PYTHON)" -m venv .venv-cuda
	grep -viE '^(torch==|triton|nvidia|cuda)' constraints.txt >.venv-cuda/pins
	.venv-cuda/bin/pip install --quiet --constraint .venv-cuda/pins torch==2.14.1 hypothesis psutil \
	  pytest pytest-xdist --editable ".[coco,lora]"
	tests/cuda/null/build.sh .venv-cuda/bin/python .venv-cuda/null >.venv-cuda/null.sh
	@touch $@

test-cuda: .venv-cuda/.ready
	. .venv-cuda/null.sh && $(subst .venv,.venv-cuda,$(PYTEST)) tests/cuda $(ARGS)

wheels: .venv/.core
	$(BIN)/python tools/wheels.py $(ARGS)

# It installs nothing, so that it runs on a node with no internet. PYTHON= comes before .venv.
READY_PYTHON := $(if $(filter file,$(origin PYTHON)),$(wildcard $(BIN)/python))
test-gpu:
	"$(or $(READY_PYTHON),$(PYTHON))" tests/gpu/run.py $(ARGS)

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
