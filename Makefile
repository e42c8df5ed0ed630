PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
# A process for each core. The tests outside tests/cuda expect device="auto" to be the CPU.
PYTEST := CUDA_VISIBLE_DEVICES= OMP_NUM_THREADS=1 $(BIN)/pytest -q -rfE -n auto --maxprocesses 8 --dist loadfile --no-loadscope-reorder
# Those that use the dependencies most, and need no library that asks for newer ones.
AT_THE_FLOORS := $(addprefix tests/,adapters/test_peft.py checkpoint cli engine/test_transformers.py graphs platforms \
	recipes/finetune report training/test_callbacks.py)

.PHONY: demo test test-slow test-all test-gpu test-floors lint format

demo: .venv/.base
	$(BIN)/truefit demo

test: .venv/.dev
	$(PYTEST) -m "not slow"

test-slow: .venv/.dev
	$(PYTEST) -m slow

test-all: test test-slow

test-gpu: .venv/.dev
	$(BIN)/pytest -q -rfEs tests/cuda

# With the lowest release of each dependency that pyproject.toml admits, but for torch.
test-floors:
	$(PYTHON) -m venv --clear build/floors
	$(PYTHON) .ci/floors.py > build/floors/pins.txt
	build/floors/bin/pip install --quiet --constraint constraints.txt --editable . --requirement build/floors/pins.txt
	OMP_NUM_THREADS=1 build/floors/bin/pytest -q -rfE -m "not slow" $(AT_THE_FLOORS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy --platform win32 --cache-dir .mypy_cache/win32
	$(BIN)/lint-imports

format: .venv/.dev
	$(BIN)/ruff check --fix-only --quiet .
	$(BIN)/ruff format .

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.base: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable .
	@touch $@

.venv/.dev: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable ".[dev,graph,hf,tensorboard]"
	@touch $@ .venv/.base
