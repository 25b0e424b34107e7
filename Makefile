PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
GPU_TOOLS := $(VENV)/gpu-tools
OLDEST := .venv-oldest
OLDEST_PYTHON ?= python3.12
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: help install demo test test-packages pytest test-all test-fast test-gpu test-oldest lint format docs bench bench-trace chaos families import-corpus bytecode

help: ## List these targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / {printf "%-14s %s\n", $$1, $$2}' Makefile

install: $(VENV)/.installed ## Create .venv and install the toolkit in it

demo: install ## Train a small Gemma2 on two workers, in a few minutes
	$(BIN)/toolkit recipe gemma2-9b --profile local

test: lint pytest ## Lint, types, import rules and the tests that CI runs

test-packages: $(VENV)/.installed-mindspore $(GPU_TOOLS)/.installed

pytest: test-packages bytecode
	$(BIN)/pytest --numprocesses 2 --dist worksteal $(ARGS)

test-all: ## The same, with the slow variants that CI leaves out
	$(MAKE) test ARGS="-m 'not patient' $(ARGS)"

test-fast: $(VENV)/.installed-dev ## The quick tests, in under a minute
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m "not slow and not patient and not thorough"

test-gpu: $(VENV)/.installed-dev ## The full-size jobs on one GPU
	@$(BIN)/python -c 'import sys, torch; torch.cuda.is_available() or sys.exit("There is no GPU here, so nothing was tested. `make test-all` runs these tests on the CPU, at a small size.")'
	$(INSTALL) --editable '.[gpu]'
	$(BIN)/pytest tests/gpu --gpu -m "" -rP

test-oldest: $(OLDEST)/.installed ## A subset of the tests, on the oldest supported libraries
	$(OLDEST)/bin/pytest --numprocesses 2 --dist worksteal -m "" @tests/oldest/subset.txt

lint: $(VENV)/.installed-dev ## Lint, types and import rules
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(VENV)/.installed-dev ## Fix what ruff can
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

docs: install ## Regenerate the references of settings, hooks and the API
	$(BIN)/python docs/reference/generate.py

bench: $(VENV)/.installed-bench bytecode ## Speed and memory beside TRL and Trainer, in over an hour
	$(BIN)/python -m benchmarks.speed $(ARGS)

bench-trace: $(GPU_TOOLS)/.installed ## Kernels, traffic and collectives of the GPU path, with no GPU
	PYTHONPATH=$(GPU_TOOLS) $(BIN)/python -m benchmarks.trace $(ARGS)

chaos: $(VENV)/.installed-dev ## Break runs in 100 ways and resume each
	$(BIN)/pytest -m patient
	$(BIN)/python -m tests.chaos --faults 100 --seed 0

families: $(VENV)/.installed-dev ## One LoRA step on each causal-LM family, against transformers and peft
	$(BIN)/python -m tests.families $(ARGS)

import-corpus: install ## Import the launchers in FOLDERS="a b", and count the outcomes
	$(BIN)/python -m tests.importing.corpus $(FOLDERS) $(ARGS)

# As pip does for a plain install. Where Python may not write any, each process would compile anew.
bytecode: install
	@$(BIN)/python -m compileall -q core plugins recipes

# torch goes first and alone, so that no other package's range picks a different build of it.
$(VENV)/.installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or later is needed: make PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(INSTALL) torch
	$(INSTALL) --editable .
	@touch $@

# References for the tests, which need none of their dependencies: trl has real chat templates.
$(VENV)/.installed-dev: $(VENV)/.installed
	$(INSTALL) --editable '.[dev]'
	$(INSTALL) --no-deps megatron-core trl
	@touch $@

$(VENV)/.installed-bench: $(VENV)/.installed
	$(INSTALL) --editable '.[bench]'
	@touch $@

# Off the path, since every process that imports torch would otherwise import Triton too.
$(GPU_TOOLS)/.installed: $(VENV)/.installed
	$(INSTALL) --no-deps --upgrade --target $(GPU_TOOLS) triton==3.7.1 fla-core einops
	@touch $@

# Without plotly and gguf, which training must not need. PyPI's torch brings 3 GB of CUDA.
$(OLDEST)/.installed: pyproject.toml tests/oldest/constraints.txt
	test -x $(OLDEST)/bin/pip || $(OLDEST_PYTHON) -m venv $(OLDEST)
	$(OLDEST)/bin/pip install --quiet --constraint tests/oldest/constraints.txt \
		--editable '.[gpu]' hypothesis pytest pytest-timeout pytest-xdist
	$(OLDEST)/bin/pip install --quiet --constraint tests/oldest/constraints.txt --no-deps trl
	$(OLDEST)/bin/pip uninstall --quiet --yes plotly gguf
	$(OLDEST)/bin/python -m compileall -q core plugins recipes
	@touch $@

# Apart from the rest: the wheel is 800 MB, and there is none for Python 3.13 or later.
$(VENV)/.installed-mindspore: $(VENV)/.installed-dev
	$(INSTALL) --editable '.[mindspore]'
	@touch $@
