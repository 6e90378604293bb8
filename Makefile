PYTHON ?= python$(file < .python-version)
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint check-packaging

demo: $(VENV)/.installed
	$(BIN)/fedcip demo

test: $(VENV)/.installed-dev
	$(BIN)/pytest -n 3 --dist worksteal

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

.PHONY: e2e smoke test-newest-flower
# A worker for each file, since the longest test mostly waits for a cut link.
e2e: $(VENV)/.installed-dev
	$(BIN)/pytest -n 4 --dist loadfile -m e2e tests/deployment

smoke: $(VENV)/.installed-dev
	$(BIN)/pytest -n 2 --dist worksteal -m smoke tests/benchmarks

# The newest Flower and its dependencies go in front of the pinned ones, for this run alone.
test-newest-flower: $(VENV)/.installed-dev
	rm -rf .flower-newest
	$(BIN)/python -m pip install --quiet --target .flower-newest 'flwr[simulation]'
	ls -d .flower-newest/flwr-*
	PYTHONPATH=$(CURDIR)/.flower-newest $(BIN)/pytest -n 2 -m '' tests/cli/test_simulate.py \
		$(addprefix tests/deployment/test_,link.py launchers.py compose_up.py)

.PHONY: test-newest test-lowest
RESOLUTION_newest := highest
RESOLUTION_lowest := lowest-direct
test-newest test-lowest: test-%: $(VENV)/.installed-dev
	$(BIN)/python -m pip install --quiet uv
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python .venv-$*
	$(BIN)/uv pip install --quiet --python .venv-$* --only-binary :all: --resolution $(RESOLUTION_$*) -r pyproject.toml
	$(BIN)/uv pip install --quiet --python .venv-$* --editable '.[dev]'
	.venv-$*/bin/pytest -n 3 --dist worksteal $(TESTS)

.PHONY: bench
bench: $(VENV)/.installed .venv-flare/.installed
	$(BIN)/python -m benchmarks.speed $(BENCH)

.venv-flare/.installed:
	$(PYTHON) -m venv .venv-flare
	.venv-flare/bin/python -m pip install --quiet nvflare==2.9.0 tenseal==0.3.18
	touch $@
