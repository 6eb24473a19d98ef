PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt --editable
TASK ?= Within how many days can I return a kettle?
DOCS ?= examples/documents/policies

# The tests start hundreds of processes, and each would compile what it imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo desk test live lint docs studio pins

# A folder of your own may hold PDF and Office files.
demo: .venv/has-local $(if $(filter file,$(origin DOCS)),,.venv/has-documents)
	$(BIN)/checkrein run "$(TASK)" --docs "$(DOCS)"

desk: .venv/has-local .venv/has-server
	$(BIN)/python -m examples.desk

test: .venv/has-test
	$(BIN)/pytest --quiet --numprocesses auto --maxprocesses 8 --dist loadfile

# Asks the model that CHECKREIN_LIVE names.
live: .venv/has-test
	@test -n "$$CHECKREIN_LIVE" || { echo "Name a model: CHECKREIN_LIVE=provider:name make live"; exit 2; }
	$(BIN)/pytest tests/models/test_conformance.py

# Builds the manual into site/.
docs: .venv/has-dev
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --strict

lint: .venv/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo

studio: .venv/has-local .venv/has-studio
	LANGGRAPH_CLI_NO_ANALYTICS=1 $(BIN)/langgraph dev

# Needs uv.
pins:
	uv pip compile --quiet --universal --python-version 3.11 --extra dev --no-header \
		--no-annotate --output-file constraints.txt pyproject.toml

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("checkrein needs Python 3.11 or newer. Try: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

.venv/has-%: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) ".[$*]"
	@touch $@ $(if $(filter dev,$*),$(addprefix .venv/has-,test local studio server documents))
