PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable
# On macOS, LightGBM and PyTorch each load an OpenMP runtime, and a process with both crashes.
ifeq ($(shell uname),Darwin)
APART := tests/audit/test_deployed_models.py tests/audit/test_influence_searches.py
endif
WITHOUT_APART := $(addprefix --ignore=,$(APART))

.PHONY: install demo test test-all lint bench

install: .venv/core

demo: .venv/core
	@$(BIN)/python examples/demo.py

test: .venv/dev
	$(BIN)/pytest -n 2 --dist loadfile -m "not extra" $(WITHOUT_APART)
	$(if $(APART),$(BIN)/pytest -m "not extra" $(APART))

test-all: .venv/extras
	$(BIN)/pytest -n 2 --dist loadfile $(PYTEST_FLAGS) $(WITHOUT_APART)
	$(if $(APART),$(BIN)/pytest $(APART))

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	PYTHONPATH=pipeline:serving $(BIN)/lint-imports

bench: .venv/extras
	$(BIN)/python benchmarks/speed/speed.py

.venv/core: setup.py constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(None if (3, 11) <= sys.version_info < (3, 14) else "iclaudit needs Python 3.11, 3.12 or 3.13: try make PYTHON=python3.12")'
	test -d .venv || $(PYTHON) -m venv .venv
	$(INSTALL) .
	@touch $@

.venv/dev: .venv/core
	$(INSTALL) ".[dev]"
	@touch $@

.venv/extras: .venv/dev
	$(INSTALL) ".[text,cluster,torch,language,tabular]"
	@touch $@
