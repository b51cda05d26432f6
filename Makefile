PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
CXX_FILES := $(shell find onnx_ops/native/src tests/native -name '*.cpp' -o -name '*.h')
# Installing builds the native kernels. This builds them again if their sources have changed, and
# may fail: without a compiler, plain graphs run.
NATIVE := -$(BIN)/python -m onnx_ops.native > /dev/null

.PHONY: demo test test-all test-native lint corpus web test-corpus test-cuda bench

# Each group of optional dependencies is installed on first use, and again if pyproject.toml changes.
.PRECIOUS: $(VENV)/.has-%
$(VENV)/.has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

demo: $(VENV)/.has-plot
	$(NATIVE)
	$(BIN)/python -m export.demo

test: $(VENV)/.has-test
	$(NATIVE)
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n auto -m "not slow" $(ARGS)

# Also the slow tests.
test-all: $(VENV)/.has-test
	$(NATIVE)
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n auto $(ARGS)

# Holds our declarations against onnxruntime's header, which ORT_INCLUDE may name a folder for. Then
# tests a build with warnings as errors under AddressSanitizer and UBSan. Needs GCC on Linux.
ORT_INCLUDE ?= build/onnxruntime-cpp/include/onnxruntime/core/session
SANITIZE := -O1 -g1 -Wall -Wextra -Werror -fsanitize=address,undefined -fno-sanitize-recover=all
test-native: export ONNX_OPS_NATIVE_FOLDER := build/sanitized
test-native: $(VENV)/.has-test | $(ORT_INCLUDE)
	$(CXX) -std=c++17 -fsyntax-only -w -I $(ORT_INCLUDE) tests/native/real_header.cpp
	$(BIN)/python -m onnx_ops.native $(SANITIZE)
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 OMP_NUM_THREADS=1 \
	$(BIN)/python -m pytest -q -n auto --capture=sys --no-skips $(ARGS) \
		tests/native/test_operators.py tests/native/test_fused.py tests/native/test_packed_product.py

# The wheel of onnxruntime has no headers.
build/onnxruntime-cpp/%:
	micromamba create --quiet --yes --no-deps --prefix "$(CURDIR)/build/onnxruntime-cpp" \
		--channel conda-forge onnxruntime-cpp

lint: $(VENV)/.has-test $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)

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
bench: $(VENV)/.has-bench | build/paddle/.installed
	$(NATIVE)
	$(BIN)/python -m tests.corpus.build all
	MALLOC_MMAP_MAX_=0 MALLOC_TRIM_THRESHOLD_=8000000000 $(BIN)/python -m benchmarks $(ARGS)

# Paddle 2.6 needs NumPy 1, and has no wheel for newer Pythons. The benchmarks do without it there.
build/paddle/.installed:
	$(PYTHON) -m venv build/paddle
	-build/paddle/bin/pip install --quiet paddlepaddle==2.6.2 'numpy<2' setuptools && touch $@
