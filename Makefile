VENV ?= .venv
BIN := $(VENV)/bin
# For gpu-check: the images, and a profile that needs no TensorRT.
DATA ?= sample
GPU_PROFILE ?= cuda-torch
DEMO_RUN := runs/demo-$(shell date +%Y%m%d-%H%M%S)

JETSON ?= $(wildcard /etc/nv_tegra_release)$(findstring tegra,$(shell uname -r))

ifeq ($(JETSON),)
# The newest Python that ONNX Runtime has a build for, if it is installed.
PYTHON ?= $(or $(shell command -v python$$(cat .python-version)),python3)
DEMO_SEARCH := --profile cpu --latency-budget 0.25
else
PYTHON ?= python3
DEMO_SEARCH := --latency-budget 1
DEMO_EXPORT := --trt
# The venv must use the board's torch and TensorRT, and pip must not replace them.
VENV_OPTIONS := --system-site-packages
CONSTRAINTS := $(VENV)/constraints.txt
endif
PIP_INSTALL := $(BIN)/pip install --quiet $(addprefix --constraint ,$(CONSTRAINTS))

.PHONY: demo install test test-fast lint gpu-check jetson-check
.DELETE_ON_ERROR:

demo: install
	$(BIN)/edgenas search $(DEMO_SEARCH) --out $(DEMO_RUN)
	$(BIN)/edgenas export $(DEMO_RUN) $(DEMO_EXPORT)
	$(BIN)/edgenas predict $(DEMO_RUN)/bundle examples/images

install: $(VENV)/.installed

test: $(VENV)/.installed-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist worksteal $(PYTEST_OPTIONS)

test-fast: PYTEST_OPTIONS := -m "not slow"
test-fast: test

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/hadolint Dockerfile.jetson

gpu-check: $(VENV)/.installed-dev
	$(BIN)/python -c "import torch; assert torch.cuda.is_available(), 'torch sees no GPU'"
	$(BIN)/pytest -m cuda
	$(BIN)/python benchmarks/gpu_job.py "$(DATA)" --profile $(GPU_PROFILE) $(GPU_JOB_OPTIONS)
	$(BIN)/python benchmarks/steps.py --profile $(GPU_PROFILE)
	$(BIN)/python benchmarks/supernet.py --profile $(GPU_PROFILE)

jetson-check: $(VENV)/.installed-dev
	$(BIN)/pytest -m jetson -s

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV_OPTIONS) $(VENV)

$(VENV)/constraints.txt: | $(BIN)/pip
	@$(BIN)/python deploy/constraints.py > $@

$(VENV)/.installed: pyproject.toml $(CONSTRAINTS) | $(BIN)/pip
	$(PIP_INSTALL) -e .
	touch $@

$(VENV)/.installed-dev: pyproject.toml $(CONSTRAINTS) | $(BIN)/pip
	$(PIP_INSTALL) -e ".[dev]"
	touch $@ $(VENV)/.installed
