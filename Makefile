PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest -q -n 2 --dist loadfile --no-loadscope-reorder

# Packages are installed without bytecode, so Python has to keep what it compiles on import.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-all test-oldest test-newest docs notebooks benchmarks gpu

demo: $(VENV)/.base
	$(BIN)/python -m jlogit

# Set JLOGIT_DATA to the folder of public data sets to include the tests that need them.
test: docs
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pyright --pythonpath $(BIN)/python
	$(PYTEST) -m "not slow"

# With the slow tests, and with the compiler's optimisations.
test-all: $(VENV)/.test
	$(PYTEST) --optimise

test-oldest:
	$(MAKE) test PYTHON=python3.11 VENV=.venv-oldest PINS="jax==0.10.* numpyro==0.21.*"

test-newest:
	$(MAKE) test PYTHON=python3.12 VENV=.venv-newest PINS="jax==0.11.*"

docs: $(VENV)/.test
	$(BIN)/mkdocs build --strict

notebooks: $(VENV)/.test
	PATH="$(abspath $(BIN)):$$PATH" jupyter-execute --inplace notebooks/*.ipynb

benchmarks: $(VENV)/.benchmarks
	$(BIN)/python -m benchmarks $(ARGS)

# Installs nothing, so it needs no network. PYTHON has jlogit's dependencies, pytest and its plugins.
gpu:
	$(PYTHON) -m benchmarks --tests --only chains large $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.base: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e .
	touch $@

$(VENV)/.test $(VENV)/.benchmarks: $(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q --no-compile -e ".[$*]" $(PINS)
	touch $@
