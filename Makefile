# Each target sets up the environment that it needs, in a folder named after the Python version.
PYTHON ?= python3
VENV ?= .venv-$(shell $(PYTHON) -c 'import sys; print("%d.%d" % sys.version_info[:2])')
DEVICE ?= cpu
BIN = $(VENV)/bin
comma = ,
ACCELERATOR_gpu = $(comma)cuda$(comma)torch
ACCELERATOR_tpu = $(comma)tpu

.PHONY: test lint demo notebooks api bench

test: $(VENV)/installed-dev
	$(BIN)/python -m pytest -n auto --maxprocesses 4 --dist loadgroup -q $(ARGS)

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

demo: $(VENV)/installed-plot,sklearn
	$(BIN)/python notebooks/quickstart.py

notebooks: $(VENV)/installed-notebooks
	$(BIN)/python notebooks/run.py $(ARGS)

api: $(VENV)/installed-dev
	$(BIN)/python -m docs.reference

bench: $(VENV)/installed-bench$(ACCELERATOR_$(DEVICE))
	$(BIN)/python -m benchmarks $(WORKLOAD) --device $(DEVICE) $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@

.PRECIOUS: $(BIN)/python
