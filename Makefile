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

# The tests that need CUDA, on devices that are only host memory: see tests/null_gpu/README.md.
NULL_GPU := $(BIN)/python tests/null_gpu/run.py --values
test-gpu: install
	$(NULL_GPU) $(BIN)/pytest --quiet --numprocesses 2 --dist worksteal -m 'gpu and not two_gpus'
	$(NULL_GPU) --count 2 --races $(BIN)/pytest --quiet -m two_gpus

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
