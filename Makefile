PYTHON ?= python3
VERSIONS := 3.11 3.12 3.13 3.14
VENV := .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/pip install -q --disable-pip-version-check
PYTEST := $(BIN)/pytest -q -n auto

.PHONY: demo test pytest test-pythons install clean

demo: install
	$(BIN)/lanewise demo

test: $(VENV)/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p lanewise
	$(PYTEST)

pytest: $(VENV)/dev
	$(PYTEST)

# Each CPython has its own bytecode, which lang/front/bytecode reads. One version's failure does not stop the others.
test-pythons:
	@for version in $(VERSIONS); do \
		python$$version --version || { echo "test-pythons needs python$$version on PATH" >&2; exit 1; }; \
	done
	@failed=; for version in $(VERSIONS); do \
		$(MAKE) pytest PYTHON=python$$version VENV=.venvs/$$version || failed="$$failed $$version"; \
	done; \
	test -z "$$failed" || { echo "the tests failed on Python$$failed" >&2; exit 1; }

install: $(VENV)/installed

$(VENV)/installed: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(INSTALL) -e .
	touch $@

$(VENV)/dev: $(VENV)/installed
	$(INSTALL) -e '.[dev]'
	touch $@

clean:
	rm -rf $(VENV) .venvs dist
