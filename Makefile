# Each target makes the environment it needs, in $(VENV). PYTHON must be 3.11 or later.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# The extra that goes with the NVIDIA driver, if there is one. Override it with CUDA=cu12 or CUDA=.
CUDA ?= $(shell nvidia-smi 2>/dev/null | sed -n \
	-e 's/.*CUDA[A-Z ]* Version: *12\..*/cu12/p' -e 's/.*CUDA[A-Z ]* Version: *1[3-9]\..*/cu13/p')
TESTING = $(or $(CUDA:%=tools,%),test)

.PHONY: demo doctor test lint lab bench

demo: $(VENV)/.plain
	$(BIN)/python -m flashkm_numba demo

doctor: $(VENV)/.plain
	$(BIN)/python -m flashkm_numba doctor

test: $(VENV)/.test
	$(BIN)/python -m pytest -n auto --maxprocesses 8 --dist worksteal $(ARGS)

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Jupyter refuses to start as root unless told to, and GPU containers seldom have another user.
lab: $(VENV)/.lab
	$(BIN)/jupyter lab notebooks/index.ipynb $(if $(filter 0,$(shell id -u)),--allow-root) $(ARGS)

bench: $(VENV)/.bench
	$(BIN)/python -m benchmarks $(ARGS)

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.plain: EXTRAS = $(CUDA)
$(VENV)/.test: EXTRAS = $(TESTING)
$(VENV)/.lab: EXTRAS = lab,$(TESTING)
$(VENV)/.bench: EXTRAS = bench$(CUDA:%=,%)
$(addprefix $(VENV)/.,plain test lab bench): pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable ".$(EXTRAS:%=[%])"
	touch $@
