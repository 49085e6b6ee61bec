PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: install demo test test-gpu lint

install: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml setup.py
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/python examples/demo.py

test: install
	$(BIN)/pytest --quiet --numprocesses auto --maxprocesses 4 --dist worksteal

# The compiled kernels, on devices that are only host memory: see tests/null_gpu/README.md.
NULL_GPU := $(BIN)/python tests/null_gpu/run.py --values
PYTEST := $(BIN)/pytest --quiet --numprocesses 2 --dist worksteal
KERNELS := tests/kernels --ignore tests/kernels/test_compiling.py
test-gpu: install
	$(NULL_GPU) $(PYTEST) -m 'not two_gpus' $(KERNELS) tests/model
	$(NULL_GPU) $(PYTEST) -m 'gpu and not two_gpus' --ignore tests/kernels --ignore tests/model
	$(NULL_GPU) --card a100 $(PYTEST) -m 'not two_gpus' $(KERNELS)
	$(NULL_GPU) --count 2 --races $(PYTEST) -m two_gpus

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
