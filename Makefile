# Each target sets up the environment that it needs, in a folder named after the Python version.
PYTHON ?= python3
VENV ?= .venv-$(shell $(PYTHON) -c 'import sys; print("%d.%d" % sys.version_info[:2])')$(if $(LOWEST),-lowest)
DEVICE ?= cpu
BIN = $(VENV)/bin
comma = ,
ACCELERATOR_gpu = $(comma)cuda
ACCELERATOR_tpu = $(comma)tpu
# With LOWEST=1, what users install is held to the oldest versions that pyproject.toml allows.
PINS = $(if $(LOWEST),$(shell $(PYTHON) -c 'import tomllib; p = tomllib.load(open("pyproject.toml", "rb"))["project"]; \
	e = p["optional-dependencies"]; print(*(d.replace(">=", "==") for d in p["dependencies"] + e["plot"] + e["sklearn"]))'))

.PHONY: test lint demo notebooks docs examples bench bench-short gpu-check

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

docs: $(VENV)/installed-docs
	$(BIN)/python -m docs.build

examples: $(VENV)/installed-dev
	$(BIN)/python -m docs.examples $(ARGS)

bench: $(VENV)/installed-bench$(ACCELERATOR_$(DEVICE))
	$(BIN)/python -m benchmarks $(WORKLOAD) --device $(DEVICE) $(ARGS)

bench-short: $(VENV)/installed-bench$(ACCELERATOR_$(DEVICE))
	$(BIN)/python -m benchmarks --short --device $(DEVICE)

# On a GPU it installs nothing, and uses the packages of $(PYTHON).
gpu-check: CHECKED = $(if $(filter file,$(origin DEVICE)),gpu,$(DEVICE))
gpu-check: $(if $(filter file,$(origin DEVICE))$(filter gpu,$(DEVICE)),,$(VENV)/installed-dev)
	$(if $(filter gpu,$(CHECKED)),$(PYTHON),$(BIN)/python) -m benchmarks.gpu_check --device $(CHECKED)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]" $(PINS)
	touch $@

.PRECIOUS: $(BIN)/python
