PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest -q -n 2 --dist loadfile --no-loadscope-reorder
QUICK := jlogit tests/test_interface.py tests/regression/test_fit.py tests/crf/test_cases.py \
	tests/online/test_filter.py
# Each release of JAX soon drops an old Python, so the newest needs a recent one.
NEWEST_PYTHON ?= python3.13
# The minimums in pyproject.toml, and a pyparsing that has not deprecated that Matplotlib's calls.
OLDEST := jax==0.10.0 jaxlib==0.10.0 jaxtyping==0.3.0 numpy==2.0.* numpyro==0.21.0 optax==0.2.5 \
	safetensors==0.8.0 scipy==1.15.* arviz==0.22.0 matplotlib==3.9.* narwhals==2.0.1 \
	scikit-learn==1.9.0 tqdm==4.66.0 formulaic==1.2.0 pandas==2.2.2 pyparsing==3.2.*

# Packages are installed without bytecode, so Python has to keep what it compiles on import.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo lint test test-quick test-all test-oldest test-newest docs notebooks benchmarks gpu census

demo: $(VENV)/.base
	$(BIN)/python -m jlogit

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pyright --pythonpath $(BIN)/python

# Set JLOGIT_DATA to the folder of public data sets to include the tests that need them.
test: docs lint
	$(PYTEST) -m "not slow and not optimised"
	$(PYTEST) -m "not slow and optimised" --optimise

# The docstring examples, the interface, and the core values of fits, chains and filters.
test-quick: lint
	$(PYTEST) $(QUICK) -m "not slow"

# With the slow tests, and with the compiler's optimisations.
test-all: $(VENV)/.test
	$(PYTEST) --optimise

# Old NumPy and SciPy have poorer annotations, which says nothing about how jlogit runs on them.
test-oldest:
	$(MAKE) -o lint test PYTHON=python3.11 VENV=.venv-oldest PINS="$(OLDEST)"

test-newest:
	rm -rf .venv-newest
	$(MAKE) test PYTHON=$(NEWEST_PYTHON) VENV=.venv-newest

docs: $(VENV)/.test
	$(BIN)/mkdocs build --strict

notebooks: $(VENV)/.test
	PATH="$(abspath $(BIN)):$$PATH" jupyter-execute --inplace notebooks/*.ipynb

# adelie imports IPython, and its own requirements would bring NumPy 1. Without it a row has no peer.
benchmarks: $(VENV)/.benchmarks
	-$(BIN)/python -m pip install -q --no-deps --only-binary adelie adelie
	-$(BIN)/python -m pip install -q ipython
	$(BIN)/python -m benchmarks $(ARGS)

# Installs nothing, so it needs no network. PYTHON has jlogit's dependencies, pytest and its plugins.
gpu:
	$(PYTHON) -m benchmarks --tests --only chains segments large filters devices $(ARGS)

# Compiles for a GPU without one. The CUDA compiler stays out of the other environments.
census:
	$(MAKE) .venv-census/.base VENV=.venv-census
	.venv-census/bin/python -m pip install -q jax-cuda13-plugin jax-cuda13-pjrt nvidia-cuda-nvcc
	.venv-census/bin/python -m benchmarks.census $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.base: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e .
	touch $@

$(VENV)/.test $(VENV)/.benchmarks: $(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q --no-compile -e ".[$*]" $(PINS)
	touch $@
