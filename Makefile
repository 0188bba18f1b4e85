PYTHON ?= python3
# Relative, so that a path with spaces in it needs no quoting.
BIN := .venv/bin
ACTIVE := PATH="$$PWD/$(BIN):$$PATH"

.PHONY: repro test lint bench install

repro: install  ## Run the study in params.yaml
	@test -e .git || git init --quiet  # DVC needs a repository, and a ZIP download is none
	$(ACTIVE) dvc repro

test: install
	$(ACTIVE) pytest --numprocesses 2 --dist loadfile

lint: install
	$(ACTIVE) ruff check .
	$(ACTIVE) ruff format --check .
	$(ACTIVE) mypy
	$(ACTIVE) lint-imports

bench: install
	$(ACTIVE) ensemblab doctor $(ARGS)

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Needs Python 3.11 or later: make PYTHON=...")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --constraint constraints.txt --editable ".[dev]"
	touch $@
