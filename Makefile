# Each target does its own set-up. Needs Python 3.11 or later.
PYTHON ?= python3
BIN := .venv/bin
# Newer interpreters for `make packaging`, such as python3.15.
PYTHONS ?=

.PHONY: demo test packaging reference schema

demo: .venv/.base
	@$(BIN)/caba demo

test: .venv/.dev
	@.ci/install-programs
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest --numprocesses auto --maxprocesses 4

packaging: .venv/.base
	$(BIN)/python -m pip install --quiet --group packaging
	PATH="$(CURDIR)/$(BIN):$$PATH" .ci/check-packaging "$(CURDIR)/$(BIN)/python" $(PYTHONS)

reference: .venv/.dev
	$(BIN)/python docs/reference.py

schema: .venv/.base
	$(BIN)/python -c "import json; from caba._receipts.statement import json_schema; \
	print(json.dumps(json_schema(), indent=2))" > docs/receipt.schema.json
	$(BIN)/python -c "import json; from caba._receipts.entries import entry_schema; \
	print(json.dumps(entry_schema(), indent=2))" > docs/entry.schema.json

.venv/.base: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --upgrade "pip>=25.1"
	$(BIN)/python -m pip install --quiet --editable .
	@touch $@

.venv/.dev: .venv/.base
	$(BIN)/python -m pip install --quiet --group dev --editable ".[all]"
	@touch $@
