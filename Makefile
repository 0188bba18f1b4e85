PYTHON ?= python3
# Relative, so that a path with spaces in it needs no quoting.
BIN := .venv/bin
ACTIVE := PATH="$$PWD/$(BIN):$$PATH"

.PHONY: repro test test-lowest lint bench install

repro: install  ## Run the study in params.yaml
	@test -e .git || git init --quiet  # DVC needs a repository, and a ZIP download is none
	$(ACTIVE) dvc repro

test: install
	$(ACTIVE) pytest --numprocesses 2 --dist loadfile

test-lowest:  ## The tests, with the oldest versions that pyproject.toml allows
	$(PYTHON) -m venv .venv/lowest
	.venv/lowest/bin/python -m pip install uv
	.venv/lowest/bin/uv pip compile --quiet --resolution lowest-direct --output-file .venv/lowest/oldest.txt pyproject.toml
	.venv/lowest/bin/uv pip install --python .venv/lowest --constraint .venv/lowest/oldest.txt --editable ".[dev]"
	.venv/lowest/bin/pytest --numprocesses 2 --dist loadfile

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
