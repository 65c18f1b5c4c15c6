PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Few of the installed modules are ever imported, so each is compiled on first use, and kept.
unexport PYTHONDONTWRITEBYTECODE
PIP := $(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt
# The tests run side by side, so each keeps its numerical libraries to one thread.
PYTEST := OPENBLAS_NUM_THREADS=1 OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --dist worksteal

.PHONY: demo docs test test-slow test-gpu test-install lint bench-tools bench-gpu

demo: $(VENV)/.base
	$(BIN)/python examples/tabular-model/prepare.py
	$(BIN)/seatrial check examples/tabular-model/suite.toml --out seatrial-report

docs: $(VENV)/.test
	$(BIN)/python scripts/site/build.py

test: lint docs
	$(PYTEST)

test-slow: lint docs
	$(PYTEST) -m "slow or not slow"

# One process, since the large model needs the whole GPU.
test-gpu: $(VENV)/.test
	$(BIN)/pytest -m gpu --device cuda --size 8b --durations 30

test-install:
	.ci/install

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench-tools: $(VENV)/.test
	$(PIP) --group bench

# It installs nothing, so that it runs on a machine with no network.
bench-gpu:
	HF_HUB_OFFLINE=1 PYTHONPATH=src $(firstword $(wildcard $(BIN)/python) $(PYTHON)) benchmarks/bench_gpu.py

# Dependency groups need pip 25.1.
$(VENV)/.pip:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet "pip>=25.1"
	touch $@

$(VENV)/.base: pyproject.toml constraints.txt | $(VENV)/.pip
	$(PIP) --editable .
	touch $@

$(VENV)/.test: pyproject.toml constraints.txt | $(VENV)/.pip
	$(PIP) --editable ".[all]" --group test
	touch $@
