# `make demo` and `make test` set up everything that they need, in $(VENV).
PYTHON ?= python3
VENV ?= .venv
# The torch that the tests run on. ckptfix itself takes whichever is installed.
TORCH ?= torch==2.13.0
BIN := $(VENV)/bin
DEVICE ?= cuda
REPORT ?= gpu-check.md
DEMO := .demo/checkpoint-2
DEVICE_TESTS := tests/live/verify/test_devices.py tests/live/verify/test_families.py tests/live/guard/test_guard.py tests/live/data/test_continuing.py
OLDER := "diffusers==0.32.*" "transformers==4.54.*" "accelerate==1.6.*" "peft==0.15.*"

.PHONY: demo test test-older gpu-check docs models

demo: $(VENV)/installed
	rm -rf .demo && mkdir .demo && cp -R samples/cases/dblora-0.19.3-te/checkpoint-2 .demo
	$(BIN)/ckptfix inspect $(DEMO); test $$? = 1  # 1 means that it would not resume
	$(BIN)/ckptfix repair $(DEMO)
	$(BIN)/ckptfix verify $(DEMO) --base samples/bases/tiny-sd

test: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist worksteal -m "not gpu"
	OMP_NUM_THREADS=1 PYTHONPATH=$(CURDIR)/tests/stand_in $(BIN)/pytest -q -n 2 -m gpu --device standin $(DEVICE_TESTS)

test-older:
	$(MAKE) VENV=$(VENV)-older PINS='$(OLDER)' $(VENV)-older/installed
	OMP_NUM_THREADS=1 $(VENV)-older/bin/pytest -q -n 2

# This installs nothing. It runs in $(VENV) if that is there, and otherwise with $(PYTHON), as you train.
gpu-check:
	$(if $(wildcard $(VENV)/installed),$(BIN)/python,$(PYTHON)) -m scripts.gpu_check --device $(DEVICE) --report $(REPORT) --only '$(ONLY)'

docs: $(VENV)/installed
	$(BIN)/python docs/generate_findings.py
	$(BIN)/python docs/generate_errors.py
	$(BIN)/python docs/generate_models.py
	$(BIN)/python docs/generate_picture.py

# DIFFUSERS is a clone of huggingface/diffusers with its tags. Older releases of the libraries are installed from PyPI.
models: $(VENV)/installed
	$(BIN)/python -m scripts.catalog --diffusers $(or $(DIFFUSERS),$(error give DIFFUSERS=PATH)) --work $(VENV)/releases
	$(BIN)/python docs/generate_models.py

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet "$(TORCH)"
	$(BIN)/pip install --quiet --editable ".[dev]" $(PINS)
	touch $@
