PYTHON ?= python3
BIN := .venv/bin

.PHONY: run install test test-slow test-cluster toolchains real-servers faults check docs bench eval fuzz pins

run: .venv/runnable
	HARNESS_DEFAULT_WORKSPACE="$(CURDIR)/workspace" exec $(BIN)/harness serve

install: .venv/installed

# To run it takes none of the test tools, which are a third of the install.
.venv/runnable: EXTRAS = uvicorn
.venv/installed: EXTRAS = dev,uvicorn
.venv/runnable .venv/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Harness needs Python 3.11 or newer: make PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	@echo "Installing into .venv. The first time, this takes a minute or so."
	$(BIN)/pip install --quiet --disable-pip-version-check --prefer-binary --constraint constraints.txt --editable '.[$(EXTRAS)]'
	@touch .venv/runnable $@

PYTEST = $(BIN)/pytest --numprocesses 3 --dist loadscope

test: install
	$(PYTEST) -m "not slow"

test-slow: install
	$(PYTEST) -m slow

# All of those, scaled out. Needs PostgreSQL's and Redis's programs, and starts servers of its own.
test-cluster: install
	$(BIN)/python -m tests.support.servers $(PYTEST)

# Builds a project with each toolchain in the sandbox. Needs those toolchains and the package registries.
toolchains: install
	$(BIN)/python -m tests.toolchains $(TESTS)

# Compares the calls of real MCP servers, direct and relayed. Needs root, Node, Chromium and the package registries.
real-servers: install
	$(BIN)/python -m tests.real_servers $(TESTS)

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
	$(BIN)/python docs/reference.py --check
	$(BIN)/python -m tests.pins

docs: export HARNESS_HOME = $(CURDIR)/.venv/check-home
docs: install
	$(BIN)/python docs/reference.py

bench: install
	$(BIN)/python -m tests.benchmarks $(ROWS)

# Needs a model, node and the package registries. See docs/eval.md.
eval: install
	$(BIN)/python -m tests.eval $(EVAL)

fuzz: install
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[fuzz]'
	$(BIN)/python -m tests.fuzz $(FUZZ)

pins:
	$(BIN)/python -m tests.pins write
