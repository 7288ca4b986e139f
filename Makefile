PYTHON ?= python3
BIN := .venv/bin

.PHONY: run install test test-cluster faults check docs bench fuzz pins

run: install
	HARNESS_DEFAULT_WORKSPACE="$(CURDIR)/workspace" exec $(BIN)/harness serve

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Harness needs Python 3.11 or newer: make PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev,uvicorn]'
	touch $@

test: install
	$(BIN)/pytest --numprocesses 3 --dist loadscope

# The same tests, scaled out. Needs PostgreSQL's and Redis's programs, and starts servers of its own.
test-cluster: install
	$(BIN)/python -m tests.support.servers $(MAKE) test

faults: install
	TEST_KILLS=200 $(BIN)/python -m tests.support.servers $(BIN)/pytest --capture=no tests/faults

# mypy and Django load the settings, which would otherwise make the real home folder.
check: export HARNESS_HOME = $(CURDIR)/.venv/check-home
check: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python manage.py makemigrations --check --dry-run

docs: export HARNESS_HOME = $(CURDIR)/.venv/check-home
docs: install
	$(BIN)/python docs/reference.py

bench: install
	$(BIN)/python -m tests.benchmarks $(ROWS)

fuzz: install
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[fuzz]'
	$(BIN)/python -m tests.fuzz $(FUZZ)

# No one release of these three has wheels for every Python that Harness runs on.
pins:
	$(BIN)/pip freeze --exclude-editable --exclude autobahn --exclude numpy --exclude soupsieve > constraints.txt
