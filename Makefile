PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: help install demo test test-fast lint format docs bench chaos bytecode

help: ## List these targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / {printf "%-10s %s\n", $$1, $$2}' Makefile

install: $(VENV)/.installed ## Create .venv and install the toolkit in it

demo: install ## Train a small Gemma2 on two workers, in a few minutes
	$(BIN)/toolkit recipe gemma2-9b --profile local --precision fp32

test: lint $(VENV)/.installed-mindspore bytecode ## Lint, types, import rules and every test
	$(BIN)/pytest --numprocesses 2 --dist worksteal

test-fast: $(VENV)/.installed-dev ## The quick tests, in under a minute
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m "not slow"

lint: $(VENV)/.installed-dev ## Lint, types and import rules
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(VENV)/.installed-dev ## Fix what ruff can
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

docs: install ## Regenerate docs/reference-*.md from the code
	$(BIN)/python docs/reference.py

bench: $(VENV)/.installed-bench bytecode ## Speed and memory beside TRL and Trainer, in about 35 minutes
	$(BIN)/python -m benchmarks.speed $(ARGS)

chaos: $(VENV)/.installed-dev ## Break runs in 100 ways and resume each
	$(BIN)/python -m tests.chaos --faults 100 --seed 0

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

# Apart from the rest: the wheel is 800 MB, and there is none for Python 3.13 or later.
$(VENV)/.installed-mindspore: $(VENV)/.installed-dev
	$(INSTALL) --editable '.[mindspore]'
	@touch $@
