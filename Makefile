PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint check-packaging

demo: $(VENV)/.installed
	$(BIN)/fedcip demo

test: $(VENV)/.installed-dev
	$(BIN)/pytest -n auto --maxprocesses 4

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

check-packaging: $(VENV)/.installed-dev
	bash .ci/check-packaging $(BIN)/python

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/.installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@ $(VENV)/.installed

.PHONY: e2e
e2e: $(VENV)/.installed-dev
	$(BIN)/pytest -v -m 'e2e or not e2e' tests/deployment/test_compose_up.py tests/deployment/test_faults.py

.PHONY: bench
bench: $(VENV)/.installed .venv-flare/.installed
	$(BIN)/python -m benchmarks.speed $(BENCH)

.venv-flare/.installed:
	$(PYTHON) -m venv .venv-flare
	.venv-flare/bin/python -m pip install --quiet nvflare==2.9.0 tenseal==0.3.18
	touch $@
