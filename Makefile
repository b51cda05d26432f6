PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-all lint corpus web test-corpus test-cuda bench

# Each group of optional dependencies is installed on first use, and again if pyproject.toml changes.
.PRECIOUS: $(VENV)/.has-%
$(VENV)/.has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

demo: $(VENV)/.has-plot
	$(BIN)/python -m export.demo

test: $(VENV)/.has-test
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n auto -m "not slow" $(ARGS)

# Also the slow tests.
test-all: $(VENV)/.has-test
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n auto $(ARGS)

lint: $(VENV)/.has-test $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The six small real models. From then on, `make test` includes them.
corpus: $(VENV)/.has-peers
	$(BIN)/python -m tests.corpus.build

# From then on, `make test` also trains under onnxruntime-web. Needs Node.js.
web:
	npm install --ignore-scripts --no-package-lock --prefix examples/web

test-corpus: $(VENV)/.has-test $(VENV)/.has-corpus
	$(BIN)/python -m tests.corpus.build all
	$(BIN)/python -m pytest -q -s --full-corpus tests/corpus tests/validation

# Needs onnxruntime-gpu in place of onnxruntime: see docs/cuda.md.
test-cuda: $(VENV)/.has-test
	$(BIN)/python -m pytest -q -rs --provider cuda $(ARGS)

# Without these allocator settings, page faults on large tensors would slow PyTorch unfairly.
bench: $(VENV)/.has-bench
	$(BIN)/python -m tests.corpus.build all
	MALLOC_MMAP_MAX_=0 MALLOC_TRIM_THRESHOLD_=8000000000 $(BIN)/python -m benchmarks $(ARGS)
