PYTHON ?= python3
PORT ?= 8000
EVENTS ?= 5000
SEED ?= 1
VENV ?= .venv
BIN = $(VENV)/bin
export WEBHOOKS_TEST_TOOLS ?= $(CURDIR)/.tools
TOOLS = $(WEBHOOKS_TEST_TOOLS)
CONDA_INSTALL = micromamba create --quiet --yes --override-channels --channel conda-forge --prefix
URL = http://127.0.0.1:$(PORT)
SEND = $(BIN)/flask webhooks send stripe samples/events/stripe.json --to $(URL)/webhooks/stripe
COUNTERS = instance/metrics-$(PORT)
ifndef DASHBOARD_PASSWORD
export DASHBOARD_PASSWORD := $(shell $(PYTHON) -c 'import secrets; print(secrets.token_hex(8))')
endif

.PHONY: run tools test test-promise test-newest test-oldest lint docs chaos bench
.PRECIOUS: $(VENV)/.has-%

run: $(VENV)/.has-shop
	@echo
	@echo "The shop is starting. In another terminal, deliver one payment twice and see one credit:"
	@echo
	@echo "  $(SEND)"
	@echo "  $(SEND)"
	@echo "  curl $(URL)/ledger"
	@echo "  $(BIN)/flask webhooks list"
	@echo
	@echo "Dashboard: $(URL)/dashboard/  user: admin  password: $$DASHBOARD_PASSWORD"
	@echo
	@rm -rf $(COUNTERS) && mkdir -p $(COUNTERS)
	@PROMETHEUS_MULTIPROC_DIR=$(COUNTERS) \
		exec $(BIN)/gunicorn --preload --workers 2 --threads 4 --bind 127.0.0.1:$(PORT) wsgi:app

test: $(VENV)/.has-test
	$(BIN)/pytest -n 3
ifeq ($(wildcard $(TOOLS)/python/bin/python)$(findstring newest-python,$(WEBHOOKS_TEST_REQUIRE)),)
	@echo 'SKIPPED the run on the newest Python, which is not installed (`make tools` installs it)'
else
	$(MAKE) test-newest
endif

test-promise: $(VENV)/.has-test-promise
	$(BIN)/pytest -n 3 tests/promise tests/store/test_session.py

test-newest: $(TOOLS)/python/bin/python
	$(MAKE) test-promise PYTHON=$< VENV=$(TOOLS)/python-venv

# The parts of the test matrix that few machines have.
tools: $(TOOLS)/mysql84/bin/mysqld $(TOOLS)/mysql9/bin/mysqld $(TOOLS)/python/bin/python

$(TOOLS)/mysql84/bin/mysqld:
	$(CONDA_INSTALL) $(TOOLS)/mysql84 mysql-server=8.4

$(TOOLS)/mysql9/bin/mysqld:
	$(CONDA_INSTALL) $(TOOLS)/mysql9 mysql-server=9

$(TOOLS)/python/bin/python:
	$(CONDA_INSTALL) $(TOOLS)/python python

lint: $(VENV)/.has-test $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(VENV)/.has-docs
	$(BIN)/sphinx-build --quiet --fail-on-warning --fresh-env docs docs/_build

# The core tests again, on the lowest Flask, SQLAlchemy and Alembic that setup.cfg allows.
test-oldest: $(VENV)/.has-test
	rm -rf $(VENV)/oldest
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --no-deps --target $(VENV)/oldest \
		$$(sed -nE 's/^ +(Flask|SQLAlchemy|alembic)>=/\1==/p' setup.cfg)
	PYTHONPATH=$(abspath $(VENV)/oldest) $(BIN)/pytest -n 3 --ignore tests/providers --ignore tests/test_chaos.py

chaos: $(VENV)/.has-test
	$(BIN)/python -m benchmarks.chaos --events $(EVENTS) --seed $(SEED) $(ARGS)

bench: $(VENV)/.has-bench
	$(BIN)/python -m benchmarks.speed $(ARGS)
	$(BIN)/python -m benchmarks.drain $(DRAIN_ARGS)
	$(BIN)/python -m benchmarks.flood $(FLOOD_ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-%: setup.cfg | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable '.[$*]'
	@touch $@
